"""The loops around the microkernel, with the epilogue on each register tile.

    for each block of the task, and each step along K:
        pack the right operand into panels
        for each strip of rows: pack it if need be; for each of its tiles:
            multiply, and add the tile to the block's partial sums
            in the last step, apply the epilogue to the tile and store it

The panels and the partial sums stay in L2, while the left operand passes through once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Guard, Index, unflatten
from .....dialects.registers import lanes_of
from .....dialects.sizes import bound, maximum, minimum, varies
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Apply, Load, Nest, Node, Store, ancestors, extent_of
from ....rounding import ceil_div
from ...matrices import Matrices
from ...ordering import spread
from ..engines import engine_of
from ..loops import task_loop
from ..packing import Packer, Span
from ..sizing import epilogue_lanes
from .left import Left, Readers
from .microkernel import multiply_tile
from .operands import is_shallow
from .prefetch import Prefetch, loads_of, prefetches
from .tiling import Tiling

LATE_TILES = 96
"""The last tiles of a step, during which the next step's panels are prefetched."""
SMALL_BLOCK = 4096
"""Results of a block whose epilogue's operands fit into L2 beside the panels."""
SMALL_OPERAND = 8 << 10
"""Bytes of an epilogue's operand, such as a bias, that stays in L1 without prefetching."""
GUARD_COST, CONVERSION_COST = 2, 4
"""Instructions that a guard, and a change of type, add to a load or store in an epilogue."""
SHORT_EPILOGUE = 6
"""Instructions for each vector, up to which an epilogue is written out for a whole tile."""


def lower_matmul(tiling: Tiling, start: Point, nest: Nest, task: Index, tasks: int) -> None:
    code, matrices = start.code, Matrices.of(nest, tiling.swap)
    real = matrices.real
    down, across = ceil_div(real.height, tiling.rows), ceil_div(real.width, tiling.columns)
    block_rows = tiling.block_rows(real.height)
    base, size = ZERO, tiling.scratch_layout(matrices)[-1]
    if nest.scratch is not None:
        base = code.identifier(simd.WorkerOp, nest.scratch.count // size) * size
    steps = maximum(ceil_div(real.length, tiling.depth), 1)  # an empty sum is stored too

    def step_at(block: Index, step: Index) -> _Step:
        if tiling.by_rows:
            number, row, column = unflatten(block, (real.count, down, across))
        else:
            number, column, row = unflatten(block, (real.count, across, down))
        point = start.at(spread([*matrices.batch, *([nest.share] if nest.share else [])], number))
        first_row, first_column = row * block_rows, column * tiling.columns
        height = code.minimum(block_rows, real.height - first_row)
        width = code.minimum(tiling.columns, real.width - first_column)
        first, done = number % matrices.shares * real.length, step * tiling.depth
        length = code.minimum(real.length, extent_of(matrices.summed) - first)
        spans = (
            Span(matrices.rows, first_row, height),
            Span(matrices.columns, first_column, width),
            Span(matrices.summed, first + done, code.minimum(tiling.depth, length - done)),
        )
        return _Step(code, point, matrices, tiling, base, *spans, done)

    start.hoist(nest.stores)
    with (
        task_loop(code, real.count * down * across, task, tasks) as block,
        code.loop(steps) as step,
    ):
        now = block * steps + step.index
        step_at(block, step.index).run(lambda n: step_at((now + n) // steps, (now + n) % steps))


class _Step(NamedTuple):
    """One step along K of one block."""

    code: Code
    point: Point
    matrices: Matrices
    tiling: Tiling
    base: Index
    """Where this thread's scratch starts."""
    rows: Span
    columns: Span
    summed: Span
    done: Index
    """How much of K the earlier steps took."""

    @property
    def scratch(self) -> SSAValue:
        assert self.matrices.nest.scratch is not None
        return self.point.memory[self.matrices.nest.scratch]

    @property
    def panel(self) -> int:
        return self.tiling.panel(self.matrices)

    def run(self, later: Callable[[Index], _Step]) -> None:
        """`later` gives the step that is so many after this one."""
        code, tiling, lanes = self.code, self.tiling, self.tiling.lanes
        self.point.hoist(self.matrices.nest.stores)
        if tiling.packs_right:
            self._pack_right()
        tile = None
        is_narrower = epilogue_lanes(self.matrices, lanes) < lanes
        if tiling.rounds > 1 or is_narrower or not _has_short_epilogue(self.matrices):
            tile = code.local(tiling.tile_rows * tiling.tile_vectors * lanes, self.matrices.dtype)
        real, whole = self.matrices.real, self.panel // lanes
        rest = 0 if varies(real.width) else ceil_div(real.width % self.panel, lanes)
        left = Left(self.point, self.matrices, tiling, self.base, self.summed)
        with code.loop(self.rows.count, step=tiling.strip) as loop:
            first = loop.index
            height = code.minimum(tiling.strip, self.rows.count - first)
            strip = Span(self.rows.axes, self.rows.start + first, height)
            readers = left.readers(strip)
            with (
                code.loop(height, step=tiling.tile_rows) as row,
                code.loop(self.columns.count, step=self.panel) as column,
            ):
                lefts = readers(row.index)
                top = first + row.index
                ahead = self._prefetches(later, first, row.index, column.index)
                multiply = partial(self._multiply, lefts, tile, top, column.index, ahead)
                if rest in (0, whole):
                    multiply(whole)
                else:
                    is_whole = code.below(column.index + rest * lanes, self.columns.count)
                    code.choose(is_whole, partial(multiply, whole), partial(multiply, rest))
                if tile is not None:
                    with code.when(code.below(real.length - 1, self.done + tiling.depth)):
                        self._finish(tile, top, column.index)

    def _prefetches(
        self, later: Callable[[Index], _Step], strip: Index, row: Index, column: Index
    ) -> list[Prefetch]:
        """For one tile to fetch: the next strip, the next panels, and the epilogue's operands."""
        tiling, matrices = self.tiling, self.matrices
        block_rows = tiling.block_rows(matrices.real.height)
        panels, strips = tiling.columns // self.panel, ceil_div(block_rows, tiling.strip)
        turn = row // tiling.tile_rows * panels + column // self.panel
        turns = tiling.strip // tiling.tile_rows * panels

        number = strip // tiling.strip
        step = later((number + 1) // strips)
        summed = Span(matrices.summed, step.summed.start, tiling.depth)
        top = step.rows.start + (number + 1) % strips * tiling.strip
        rows = Span(matrices.rows, top, tiling.strip)
        found = prefetches(step.point, loads_of([matrices.left]), summed, rows, turn, turns)

        if tiling.packs_right:
            step = later(Index.of(1))
            summed = Span(matrices.summed, step.summed.start, tiling.depth)
            columns = Span(matrices.columns, step.columns.start, tiling.columns)
            # Late in the block, so that they are still in the cache when they are packed.
            every = block_rows // tiling.tile_rows * panels
            turn, turns = every - 1 - (number * turns + turn), min(bound(every), LATE_TILES)
            found += prefetches(step.point, loads_of(matrices.rights), summed, columns, turn, turns)

        if is_shallow(matrices) and tiling.columns >= matrices.width:
            return found  # whole rows in order, which the hardware foresees

        # The epilogue's operands: in the last step, or over all steps if L2 can hold them so long.
        steps = maximum(ceil_div(matrices.real.length, tiling.depth), 1)
        turn = steps - 1 - self.done // tiling.depth
        turns = bound(steps) if tiling.rows * tiling.columns <= SMALL_BLOCK else 1
        rows = Span(matrices.rows, self.rows.start + strip + row, tiling.tile_rows)
        columns = Span(matrices.columns, self.columns.start + column, self.panel)
        after = ancestors(matrices.nest.stores, matrices.dots)
        return found + prefetches(self.point, after, rows, columns, turn, turns, SMALL_OPERAND)

    def _packed_right(self, dot: int, k: Index, column: Index) -> Index:
        width = self.tiling.tile_vectors * self.tiling.lanes
        panel = column // self.panel * self.tiling.padded(self.tiling.depth)
        return self.base + (panel + k) * width + dot * self.panel + column % self.panel

    def _pack_right(self) -> None:
        for dot, right in enumerate(self.matrices.rights):

            def put(k: Index, column: Index, vector: SSAValue, dot: int = dot) -> None:
                self.code.store(vector, self.scratch, self._packed_right(dot, k, column))

            Packer(self.point, right, self.tiling.lanes).copy(self.summed, self.columns, put)

    def _right(self, dot: int, column: Index, k: Index) -> SSAValue:
        code, lanes = self.code, self.tiling.lanes
        if self.tiling.packs_right:
            return code.load(self.scratch, self._packed_right(dot, k, column), lanes)
        indices = spread(self.columns.axes, self.columns.start + column + code.lane(lanes))
        indices |= spread(self.summed.axes, self.summed.start + k)
        return self.point.at(indices).value(self.matrices.rights[dot])

    def _multiply(
        self,
        lefts: Readers,
        tile: SSAValue | None,
        row: Index,
        column: Index,
        ahead: Sequence[Prefetch],
        vectors: int,
    ) -> None:
        """Each dot takes `vectors` vectors of the panel.

        The last step leaves the sums in `tile`, or if there is none, applies the epilogue itself.
        """
        code, tiling, matrices, lanes = self.code, self.tiling, self.matrices, self.tiling.lanes
        parts = [(dot, n * lanes) for dot in range(len(matrices.dots)) for n in range(vectors)]
        width, size = tiling.tile_vectors * lanes, ceil_div(len(parts), tiling.rounds)
        rows = range(tiling.tile_rows)
        for first in range(0, len(parts), size):
            some = parts[first : first + size]
            rights = [partial(self._right, dot, column + offset) for dot, offset in some]
            fetches = ahead[first // size :: ceil_div(len(parts), size)]
            places = [n * width + d * self.panel + at for n in rows for d, at in some]
            if tile is None:
                deliver = partial(self._finish_in_registers, row, column, vectors)
            else:
                deliver = partial(self._put, tile, ZERO, places)
            if tiling.terms >= matrices.length:
                deliver(self._sum(lefts, rights, fetches, ZERO))
                continue
            kept = self._partial_sums(row, column)
            depth = minimum(tiling.depth, maximum(matrices.real.length, 1))
            with code.loop(depth, step=tiling.terms) as run:
                sums = self._sum(lefts, rights, fetches, run.index)
                self._accumulate(sums, *kept, places, self.done + run.index, deliver)

    def _partial_sums(self, row: Index, column: Index) -> tuple[SSAValue, Index]:
        """Where a tile's sums wait for their later terms: on the stack, if K takes one step."""
        tiling, matrices = self.tiling, self.matrices
        if tiling.depth >= matrices.length:
            size = tiling.tile_rows * tiling.tile_vectors * tiling.lanes
            return self.code.local(size, matrices.dtype), ZERO
        start = (row * tiling.columns + column * tiling.tile_rows) * len(matrices.dots)
        return self.scratch, self.base + tiling.scratch_layout(matrices)[1] + start

    def _sum(
        self,
        lefts: Readers,
        rights: Readers,
        ahead: Sequence[Prefetch],
        first: Index,
    ) -> Sequence[SSAValue]:
        """A tile's sums of the `terms` products from `first`."""
        code, tiling = self.code, self.tiling
        runs = ceil_div(tiling.depth, tiling.terms)
        count = code.minimum(tiling.terms, self.summed.count - first)
        ahead = [
            replace(each, turn=each.turn * runs + first // tiling.terms, turns=each.turns * runs)
            for each in ahead
        ]
        dtype, engine = self.matrices.dtype, engine_of(self.matrices.dots[0])
        return multiply_tile(code, dtype, tiling.lanes, count, lefts, rights, ahead, first, engine)

    def _put(
        self, memory: SSAValue, start: Index, places: Sequence[int], sums: Sequence[SSAValue]
    ) -> None:
        for at, value in zip(places, sums, strict=True):
            self.code.store(value, memory, start + at)

    def _accumulate(
        self,
        sums: Sequence[SSAValue],
        memory: SSAValue,
        start: Index,
        places: Sequence[int],
        done: Index,
        deliver: Callable[[Sequence[SSAValue]], None],
    ) -> None:
        """Adds the sums of the `done` earlier terms, and keeps the result or delivers it."""
        code, tiling, matrices, lanes = self.code, self.tiling, self.matrices, self.tiling.lanes
        with code.when(code.below(0, done), sums) as later:
            later.values = [
                code.combine("add", matrices.dtype, code.load(memory, start + at, lanes), x)
                for at, x in zip(places, sums, strict=True)
            ]
        code.choose(
            code.below(done + tiling.terms, matrices.real.length),
            partial(self._put, memory, start, places, later.values),
            partial(deliver, later.values),
        )

    def _finish_in_registers(
        self, row: Index, column: Index, vectors: int, sums: Sequence[SSAValue]
    ) -> None:
        """The epilogue, written out for each vector, so that its stores overlap the next tile."""
        code, tiling, matrices, lanes = self.code, self.tiling, self.matrices, self.tiling.lanes
        is_ragged = matrices.real.height % tiling.tile_rows
        for down in range(tiling.tile_rows):
            with code.when(code.below(row + down, self.rows.count) if down and is_ragged else None):
                point = self._row(row + down)
                for along in range(vectors):
                    own = [sums[down * vectors + along]]
                    self._store(point, column + along * lanes, own, along == vectors - 1)

    def _finish(self, tile: SSAValue, row: Index, column: Index) -> None:
        """The epilogue, as a loop over the sums in `tile`."""
        code, tiling, matrices = self.code, self.tiling, self.matrices
        lanes = epilogue_lanes(matrices, tiling.lanes)
        whole = matrices.real.height % tiling.tile_rows == 0, matrices.real.width % self.panel == 0
        height = (
            tiling.tile_rows if whole[0] else code.minimum(tiling.tile_rows, self.rows.count - row)
        )
        width = self.panel if whole[1] else code.minimum(self.panel, self.columns.count - column)
        with code.loop(height) as down:
            point = self._row(row + down.index)
            with code.loop(width, step=lanes) as along:
                at = down.index * (tiling.tile_vectors * tiling.lanes) + along.index
                dots = range(len(matrices.dots))
                sums = [code.load(tile, at + dot * self.panel, lanes) for dot in dots]
                self._store(point, column + along.index, sums, may_overhang=True)

    def _row(self, row: Index) -> Point:
        point = self.point.at(spread(self.matrices.rows, self.rows.start + row))
        point.hoist(self.matrices.nest.stores)
        return point

    def _store(
        self, row: Point, column: Index, sums: Sequence[SSAValue], may_overhang: bool
    ) -> None:
        """The epilogue of one vector of each dot."""
        code, matrices, lanes = self.code, self.matrices, lanes_of(sums[0])
        position = self.columns.start + column + code.lane(lanes)
        is_masked = may_overhang and matrices.real.width % lanes
        mask = code.holds([Guard(0, position, matrices.real.width)] if is_masked else [])
        known = dict[Node, SSAValue](zip(matrices.dots, sums, strict=True))
        at, stores = spread(matrices.columns, position), matrices.nest.stores
        # A masked store is slow on some CPUs, so only the end of a row gets one.
        is_whole = code.below(self.columns.start + column + lanes, matrices.real.width + 1)
        code.choose(
            is_whole if mask is not None else None,
            lambda: row.at(at, None, known).store(stores),
            lambda: row.at(at, mask, known).store(stores),
        )


def _has_short_epilogue(matrices: Matrices) -> bool:
    """Whether the epilogue is a few plain instructions, such as a bias and a residual."""
    if len(matrices.dots) > 1 or len(matrices.columns) != 1 or varies(matrices.real.width):
        return False
    (column,), cost = matrices.columns, 0
    for node in ancestors(matrices.nest.stores, matrices.dots):
        if column not in node.axes:
            continue
        if isinstance(node, Apply):
            cost += node.op.COST
        elif isinstance(node, Load | Store) and node.offset.stride(column) == 1:
            cost += 1 + GUARD_COST * len(node.access.guards)
            cost += CONVERSION_COST * (node.dtype is not matrices.dtype)
        else:
            return False
    return cost <= SHORT_EPILOGUE
