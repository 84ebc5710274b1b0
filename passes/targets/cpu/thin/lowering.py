"""The loops of a thin product.

for each block of columns of the task:
    pack the few rows
    with vectors along K, for each tile: its dot products over all of K
    or else, for each few steps along K, and each tile: add those steps to its sums
    apply the epilogue to the block's sums

The parts of the matrix that a tile reads side by side lie far apart, and each goes on where it left
off. The hardware prefetches such long streams a third faster than neighbouring rows, and software
prefetches only slow it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Guard, Index
from .....dialects.registers import lanes_of
from .....dialects.sizes import maximum, minimum, varies
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Node, extent_of
from ....rounding import ceil_div
from ...matrices import Matrices
from ...ordering import spread
from ..engines import multiply_add
from ..loops import SUM_BLOCK, task_loop
from ..matmul.microkernel import hold
from ..packing import Span
from ..sizing import epilogue_lanes
from .blocking import LONGEST_RUN, Blocking

DEPTH = 8
"""Rows of the matrix that are read side by side. If they share a set of L1, they just fill it."""


def lower_thin(
    blocking: Blocking, start: Point, matrices: Matrices, task: Index, tasks: int
) -> None:
    code, scratch, real = start.code, matrices.nest.scratch, matrices.real
    assert scratch is not None
    size, blocks = blocking.scratch_size(matrices), ceil_div(real.width, blocking.columns)
    base = code.identifier(simd.WorkerOp, scratch.count // size) * size
    start.hoist(matrices.nest.stores)
    with task_loop(code, real.count * blocks, task, tasks) as unit:
        number, first, share = unit // blocks, unit % blocks * blocking.columns, matrices.nest.share
        point = start.at(spread([*matrices.batch, *([share] if share else [])], number))
        point.hoist(matrices.nest.stores)
        done = number % matrices.shares * real.length
        length = code.minimum(real.length, extent_of(matrices.summed) - done)
        summed = Span(matrices.summed, done, length)
        columns = Span(matrices.columns, first, code.minimum(blocking.columns, real.width - first))
        _Block(code, point, matrices, blocking, start.memory[scratch], base, columns, summed).run()


@dataclass(frozen=True)
class _Block:
    code: Code
    point: Point
    matrices: Matrices
    blocking: Blocking
    scratch: SSAValue
    base: Index
    """Where this thread's scratch starts."""
    columns: Span
    summed: Span

    def run(self) -> None:
        self._pack_rows()
        multiply = self._along_k if self.blocking.along_k else self._along_columns
        for area, right in enumerate(self.matrices.rights):
            multiply(right, area)
        self._finish()

    @property
    def height(self) -> Index:
        return self.code.minimum(self.matrices.real.height, self.blocking.rows)

    def _sums(self, area: int, row: Index, column: Index) -> Index:
        blocking = self.blocking
        return (
            self.base + area * blocking.sums_size + row * blocking.line(blocking.columns) + column
        )

    def _packed(self, row: Index, k: Index) -> Index:
        start = self._sums(len(self.matrices.dots) + 1, ZERO, ZERO)
        return start + row * self.blocking.line(self.matrices.length) + k

    def _tile_rows(self, first: Index) -> list[Index]:
        """A row past the end repeats the last one, and is not stored."""
        rows = [first + n for n in range(self.blocking.tile_rows)]
        return [rows[0], *(self.code.minimum(row, self.height - 1) for row in rows[1:])]

    def _zero(self) -> SSAValue:
        return self.code.constant(0, self.matrices.dtype, self.blocking.lanes)

    def _add(self, first: SSAValue, second: SSAValue) -> SSAValue:
        return self.code.combine("add", self.matrices.dtype, first, second)

    def _vector(self, point: Point, node: Node) -> SSAValue:
        """An operand, with 0 in the lanes that are masked off."""
        code = self.code
        value = code.select(point.mask, point.value(node), self._zero())
        return code.splat(value, self.blocking.lanes)

    def _pack_rows(self) -> None:
        code, matrices, lanes = self.code, self.matrices, self.blocking.lanes
        length = extent_of(matrices.summed)
        with code.loop(self.height) as row, code.loop(self.summed.count, step=lanes) as k:
            at = self.summed.start + k.index + code.lane(lanes)
            indices = spread(matrices.rows, row.index) | spread(matrices.summed, at)
            point = self.point.at(indices, code.holds([Guard(0, at, length)]))
            vector = self._vector(point, matrices.left)
            code.store(vector, self.scratch, self._packed(row.index, k.index))

    def _matrix_at(self, k: Index, column: Index, mask: SSAValue | None = None) -> Point:
        indices = spread(self.columns.axes, self.columns.start + column)
        return self.point.at(indices | spread(self.summed.axes, self.summed.start + k), mask)

    def _along_k(self, right: Node, area: int) -> None:
        code, blocking, lanes = self.code, self.blocking, self.blocking.lanes
        length, count = self.matrices.real.length, blocking.tile_vectors
        width = minimum(blocking.columns, self.matrices.real.width)
        apart, last = ceil_div(width, count), Index.of(self.columns.count) - 1
        with (
            code.loop(code.minimum(apart, last + 1)) as column,
            code.loop(self.height, step=blocking.tile_rows) as row,
        ):
            rows = self._tile_rows(row.index)
            columns = [code.minimum(column.index + n * apart, last) for n in range(count)]

            def step(k: Index, sums: Sequence[SSAValue], mask: SSAValue | None) -> list[SSAValue]:
                lefts = [code.load(self.scratch, self._packed(each, k), lanes) for each in rows]
                olds, news = iter(sums), list[SSAValue]()
                for each in columns:
                    point = self._matrix_at(k + code.lane(lanes), each, mask)
                    vector = hold(code, self._vector(point, right))
                    news += [multiply_add(code, left, vector, next(olds)) for left in lefts]
                return news

            code.effect(simd.EvictOp)
            sums = self._summed(length // lanes, lambda n, sums: step(n * lanes, sums, None))
            if rest := length % lanes:
                with code.when(code.below(0, rest), sums) as tail:
                    mask = code.below(code.lane(lanes), rest)
                    tail.values = step(Index.of(length - rest), sums, mask)
                sums = tail.values
            for n in range(len(rows)):
                totals = self._totals(sums[n :: len(rows)])
                for lane, each in enumerate(columns):
                    at = self._sums(area, row.index + n, each)
                    code.store(code.extract(totals, lane), self.scratch, at)

    def _summed(
        self, count: int, step: Callable[[Index, Sequence[SSAValue]], Sequence[SSAValue]]
    ) -> Sequence[SSAValue]:
        """A tile's sums after `count` steps. Many are summed in blocks, as in `fold`."""
        code, blocking = self.code, self.blocking
        zeros, most = [self._zero()] * blocking.tile_rows * blocking.tile_vectors, 2 * SUM_BLOCK

        def run(first: Index, steps: Index | int) -> Sequence[SSAValue]:
            with code.loop(steps, zeros) as loop:
                loop.values = step(first + loop.index, loop.values)
            return loop.values

        if Index.of(count).high <= most:
            return run(ZERO, count)
        with code.loop(count, zeros, step=most) as loop:
            sums = run(loop.index, code.minimum(most, count - loop.index))
            loop.values = list(map(self._add, loop.values, sums))
        return loop.values

    def _totals(self, vectors: Sequence[SSAValue]) -> SSAValue:
        """The sum of each vector's lanes, as the lanes of one vector."""
        code, lanes, count = self.code, self.blocking.lanes, len(vectors)
        if count == 1:
            return code.combine_lanes("add", self.matrices.dtype, vectors[0])
        apart = 1
        while len(vectors) > 1:  # each pair becomes one, in which they take turns by `apart` lanes
            own = [n + lanes if n & apart else n for n in range(lanes)]
            crossed = [(n ^ apart) + lanes if n & apart else n ^ apart for n in range(lanes)]
            pairs, apart = zip(vectors[::2], vectors[1::2], strict=True), 2 * apart
            vectors = [self._add(code.shuffle(*x, own), code.shuffle(*x, crossed)) for x in pairs]
        (total,) = vectors
        while lanes_of(total) > count:
            total = self._add(*code.halves(total, lanes_of(total)))
        return total

    def _along_columns(self, right: Node, area: int) -> None:
        code, length, bound = self.code, Index.of(self.summed.count), self.matrices.length
        if bound <= LONGEST_RUN:
            return self._run(right, area, ZERO, length, bound)
        spare, most = len(self.matrices.dots), ceil_div(bound, ceil_div(bound, LONGEST_RUN))
        self._update(area, lambda _: self._zero())
        with code.loop(length, step=most) as k:
            self._run(right, spare, k.index, code.minimum(most, length - k.index), most)
            apart = (spare - area) * self.blocking.sums_size
            load = partial(code.load, self.scratch, lanes=self.blocking.lanes)
            self._update(area, lambda at: self._add(load(at), load(at + apart)))

    def _update(self, area: int, value: Callable[[Index], SSAValue]) -> None:
        """Stores `value(address)` all over an area of sums."""
        with self.code.loop(self.blocking.sums_size, step=self.blocking.lanes) as loop:
            at = self._sums(area, ZERO, loop.index)
            self.code.store(value(at), self.scratch, at)

    def _run(self, right: Node, area: int, first: Index, length: Index, most: int) -> None:
        """Leaves the sums of `length` terms from `first` in an area. `most` bounds their number."""
        code, panel, count = self.code, self.blocking.panel, Index.of(self.columns.count)
        apart = ceil_div(maximum(minimum(self.matrices.real.length, most), 1), DEPTH)
        apart += not varies(apart) and apart > DEPTH and apart % 2 == 0  # against set conflicts
        self._update(area, lambda _: self._zero())
        with code.loop(code.minimum(apart, length)) as k:
            depth = code.minimum(DEPTH, (length - k.index + (apart - 1)) // apart)
            tile = partial(self._add_steps, right, area, first + k.index, apart, depth)
            with code.loop(count // panel) as column:
                tile(column.index * panel, is_whole=True)
            if self.matrices.real.width % panel:
                with code.when(code.below(0, count % panel)):
                    tile(count // panel * panel, is_whole=False)

    def _add_steps(
        self,
        right: Node,
        area: int,
        first: Index,
        apart: int,
        depth: Index,
        column: Index,
        is_whole: bool,
    ) -> None:
        code, blocking, lanes = self.code, self.blocking, self.blocking.lanes
        offsets = range(0, blocking.panel, lanes)

        def vector(k: Index, at: Index) -> SSAValue:
            at += code.lane(lanes)
            mask = None if is_whole else code.below(at, self.columns.count)
            return hold(code, self._vector(self._matrix_at(k, at, mask), right))

        with code.loop(self.height, step=blocking.tile_rows) as row:
            rows, zeros = self._tile_rows(row.index), [self._zero()] * len(offsets)
            with code.loop(depth, zeros * len(rows)) as loop:
                k, olds, news = first + loop.index * apart, iter(loop.values), list[SSAValue]()
                vectors = [vector(k, column + offset) for offset in offsets]
                for each in rows:
                    left = code.load(self.scratch, self._packed(each, k))
                    news += [multiply_add(code, left, x, next(olds)) for x in vectors]
                loop.values = news
            places = ((n, offset) for n in range(len(rows)) for offset in offsets)
            for (n, offset), value in zip(places, loop.values, strict=True):
                at = self._sums(area, row.index + n, column + offset)
                code.store(self._add(code.load(self.scratch, at, lanes), value), self.scratch, at)

    def _finish(self) -> None:
        code, matrices = self.code, self.matrices
        lanes, width = epilogue_lanes(matrices, self.blocking.lanes), matrices.real.width
        with code.loop(self.height) as row:
            point = self.point.at(spread(matrices.rows, row.index))
            point.hoist(matrices.nest.stores)
            with code.loop(self.columns.count, step=lanes) as column:
                position = self.columns.start + column.index + code.lane(lanes)
                mask = code.holds([Guard(0, position, width)] if width % lanes else [])
                known: dict[Node, SSAValue] = {
                    dot: code.load(self.scratch, self._sums(area, row.index, column.index), lanes)
                    for area, dot in enumerate(matrices.dots)
                }
                point.at(spread(matrices.columns, position), mask, known).store(
                    matrices.nest.stores
                )
