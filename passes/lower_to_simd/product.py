"""The `product` strategy: register tiles over packed panels, with the epilogue on each tile.

    for each block of the task, and each step along K:
        pack the right operand into panels, and the left one if need be
        for each row of tiles, for each panel:
            multiply, and add the tile to the block's partial sums
            in the last step, apply the epilogue to the tile and store it

A row of tiles keeps its strip of the left operand in L1, while the panels stream from L2.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from ...dialects import simd
from ...dialects.index import ZERO, Guard, Index, unflatten
from ..lowering import Code
from ..lowering.points import Point
from ..nests import Nest, Node, ancestors, form_of, volume
from ..nests.matrices import Matrices, Tiling, spread
from .lookahead import Lookahead, Side, loads_of, lookaheads
from .loops import ceil_div, dealt
from .tiles import Packer, Span, multiply_tile, runs_along


def lower_product(start: Point, nest: Nest, task: Index) -> None:
    form = form_of(nest)
    assert nest.schedule is not None and not isinstance(form, str) and form.product is not None
    code, tiling = start.code, Tiling(**nest.schedule.numbers)
    matrices = Matrices.of(nest, form.product, bool(tiling.swap))
    down, across = ceil_div(matrices.height, tiling.rows), ceil_div(matrices.width, tiling.columns)
    base, size = ZERO, tiling.scratch_layout(matrices)[-1]
    if nest.scratch is not None:
        base = code.identifier(simd.WorkerOp, nest.scratch.count // size) * size
    steps = ceil_div(matrices.length, tiling.depth)

    def step_at(block: Index, step: Index) -> _Step:
        # Blocks next to each other in a thread share their rows, or else their panels.
        if down >= across:
            number, row, column = unflatten(block, (matrices.count, down, across))
        else:
            number, column, row = unflatten(block, (matrices.count, across, down))
        point = start.at(spread([*matrices.batch, *([nest.share] if nest.share else [])], number))
        first_row, first_column = row * tiling.rows, column * tiling.columns
        height = code.minimum(tiling.rows, matrices.height - first_row)
        width = code.minimum(tiling.columns, matrices.width - first_column)
        first, done = number % matrices.shares * matrices.length, step * tiling.depth
        length = code.minimum(matrices.length, volume(matrices.summed) - first)
        spans = (
            Span(matrices.rows, first_row, height),
            Span(matrices.columns, first_column, width),
            Span(matrices.summed, first + done, code.minimum(tiling.depth, length - done)),
        )
        return _Step(code, point, matrices, tiling, base, *spans, done)

    start.hoist(nest.stores)
    with (
        dealt(code, matrices.count * down * across, task, tiling.tasks) as block,
        code.loop(steps) as step,
    ):
        following = block * steps + step.index + 1
        step_at(block, step.index).run(step_at(following // steps, following % steps))


@dataclass(frozen=True)
class _Step:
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
        """The columns of a tile."""
        return self.tiling.tile_vectors // len(self.matrices.dots) * self.tiling.lanes

    def run(self, following: _Step) -> None:
        code, tiling, lanes = self.code, self.tiling, self.tiling.lanes
        self.point.hoist(self.matrices.nest.stores)
        if tiling.packs_right:
            self._pack_right()
        left = self._pack_left() if tiling.packs_left else self._left_in_place
        tile = code.local(tiling.tile_rows * tiling.tile_vectors * lanes, self.matrices.dtype)
        whole, rest = self.panel // lanes, ceil_div(self.matrices.width % self.panel, lanes)
        with (
            code.loop(self.rows.count, step=tiling.tile_rows) as row,
            code.loop(self.columns.count, step=self.panel) as column,
        ):
            ahead = self._lookaheads(following, row.index, column.index)
            multiply = partial(self._multiply, left, tile, row.index, column.index, ahead)
            if rest in (0, whole):
                multiply(whole)
            else:
                is_whole = code.below(column.index + rest * lanes, self.columns.count)
                code.choose(is_whole, partial(multiply, whole), partial(multiply, rest))
            last = (self.matrices.length - 1) // tiling.depth * tiling.depth
            with code.when(code.holds([Guard(last, self.done, last + 1)])):
                self._finish(tile, row.index, column.index)

    def _lookaheads(self, following: _Step, row: Index, column: Index) -> list[Lookahead]:
        """What to prefetch during one tile: for its epilogue, its next strip and the next step."""
        tiling, matrices = self.tiling, self.matrices
        strips, panels = tiling.rows // tiling.tile_rows, tiling.columns // self.panel
        turn = row // tiling.tile_rows * panels + column // self.panel
        block = (
            Side(matrices.rows, following.rows.start, tiling.rows),
            Side(matrices.columns, following.columns.start, tiling.columns),
        )
        summed = Side(matrices.summed, following.summed.start, tiling.depth)
        left, rights, found = (
            loads_of([matrices.left]),
            loads_of(matrices.rights),
            list[Lookahead](),
        )
        if tiling.packs_right:
            found += lookaheads(following.point, rights, summed, block[1], turn, strips * panels)
        if tiling.packs_left:
            found += lookaheads(following.point, left, summed, block[0], turn, strips * panels)
        else:
            strip = Side(matrices.rows, self.rows.start + row + tiling.tile_rows, tiling.tile_rows)
            summed = Side(matrices.summed, self.summed.start, tiling.depth)
            found += lookaheads(self.point, left, summed, strip, column // self.panel, panels)
        # The last step is turn 0, and the others are past the end.
        after = ancestors(matrices.nest.stores, matrices.dots)
        rows = Side(matrices.rows, self.rows.start + row, tiling.tile_rows)
        columns = Side(matrices.columns, self.columns.start + column, self.panel)
        last = (matrices.length - 1) // tiling.depth
        found += lookaheads(self.point, after, rows, columns, last - self.done // tiling.depth, 1)
        return found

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

    def _pack_left(self) -> Callable[[Index, Index], SSAValue]:
        """Packs the left operand the way round that it is in memory, and tells how to read it."""
        code, tiling, left = self.code, self.tiling, self.matrices.left
        start = self.base + tiling.scratch_layout(self.matrices)[0]
        packer = Packer(self.point, left, tiling.lanes)
        if runs_along(left, self.rows.axes) > runs_along(left, self.summed.axes):
            down, along = 1, tiling.padded(tiling.rows)
            packer.copy(
                self.summed,
                self.rows,
                lambda k, row, vector: code.store(vector, self.scratch, start + k * along + row),
            )
        else:
            down, along = tiling.padded(tiling.depth), 1
            packer.copy(
                self.rows,
                self.summed,
                lambda row, k, vector: code.store(vector, self.scratch, start + row * down + k),
            )
        return lambda row, k: code.load(self.scratch, start + row * down + k * along)

    def _left_in_place(self, row: Index, k: Index) -> SSAValue:
        indices = spread(self.rows.axes, self.rows.start + row)
        indices |= spread(self.summed.axes, self.summed.start + k)
        return self.point.at(indices).value(self.matrices.left)

    def _multiply(
        self,
        left: Callable[[Index, Index], SSAValue],
        tile: SSAValue,
        row: Index,
        column: Index,
        ahead: Sequence[Lookahead],
        vectors: int,
    ) -> None:
        """Leaves the sums so far in `tile`. Each dot takes `vectors` vectors of the panel."""
        code, tiling, matrices, lanes = self.code, self.tiling, self.matrices, self.tiling.lanes
        # A row past the end repeats the last one, and is not stored.
        last = self.rows.count - 1 if matrices.height % tiling.tile_rows else None
        rows = [
            row + n if last is None else code.minimum(row + n, last)
            for n in range(tiling.tile_rows)
        ]
        parts = [(dot, n * lanes) for dot in range(len(matrices.dots)) for n in range(vectors)]
        sums = multiply_tile(
            code,
            matrices.dtype,
            lanes,
            self.summed.count,
            [partial(left, each) for each in rows],
            [partial(self._right, dot, column + offset) for dot, offset in parts],
            ahead=ahead,
        )
        width = tiling.tile_vectors * lanes
        places = [n * width + dot * self.panel + at for n in range(len(rows)) for dot, at in parts]
        if tiling.depth < matrices.length:
            start = self.base + tiling.scratch_layout(matrices)[1]
            start += (row * tiling.columns + column * tiling.tile_rows) * len(matrices.dots)
            with code.when(code.below(0, self.done), sums) as later:
                later.values = [
                    code.combine(
                        "add", matrices.dtype, code.load(self.scratch, start + at, lanes), x
                    )
                    for at, x in zip(places, sums, strict=True)
                ]
            sums = later.values

            def keep(memory: SSAValue, start: Index) -> None:
                for at, value in zip(places, sums, strict=True):
                    code.store(value, memory, start + at)

            goes_on = code.below(self.done + tiling.depth, matrices.length)
            code.choose(goes_on, partial(keep, self.scratch, start), partial(keep, tile, ZERO))
        else:
            for at, value in zip(places, sums, strict=True):
                code.store(value, tile, at)

    def _finish(self, tile: SSAValue, row: Index, column: Index) -> None:
        """The epilogue of one tile."""
        code, tiling, matrices, lanes = self.code, self.tiling, self.matrices, self.tiling.lanes
        whole = matrices.height % tiling.tile_rows == 0, matrices.width % self.panel == 0
        height = (
            tiling.tile_rows if whole[0] else code.minimum(tiling.tile_rows, self.rows.count - row)
        )
        width = self.panel if whole[1] else code.minimum(self.panel, self.columns.count - column)
        with code.loop(height) as down:
            point = self.point.at(spread(matrices.rows, self.rows.start + row + down.index))
            point.hoist(matrices.nest.stores)
            with code.loop(width, step=lanes) as along:
                position = self.columns.start + column + along.index + code.lane(lanes)
                inside = [Guard(0, position, matrices.width)] if matrices.width % lanes else []
                at = down.index * (tiling.tile_vectors * lanes) + along.index
                sums: dict[Node, SSAValue] = {
                    dot: code.load(tile, at + number * self.panel, lanes)
                    for number, dot in enumerate(matrices.dots)
                }
                inner = point.at(spread(matrices.columns, position), code.holds(inside), sums)
                inner.store(matrices.nest.stores)
