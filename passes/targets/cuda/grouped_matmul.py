"""CUDA's `grouped_product` strategy: the `product` strategy, whose blocks find their group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ....dialects.base import require
from ....dialects.index import ZERO, Index, unflatten
from ....dialects.target import Target
from ....dialects.types import BOOL, I64
from ...lowering.points import Point
from ...nests import Form, Nest, extent_of, volume
from ...nests.ragged import Grouped, RaggedDot
from ...rounding import ceil_div
from ..groups import enter, rows_of
from ..matrices import Matrices
from ..ordering import spread
from ..strategy import Choice, checked_form
from .matmul import Matmul
from .matmul.choice import Problem, epilogue_lanes
from .matmul.engines import Engine
from .matmul.lowering import epilogue, main_loop
from .sizing import BLOCK
from .threads import Threads

FEWEST_ROWS = 16
"""Tiles are chosen for a group of the mean size, or of the smallest tile's if that is more."""


@dataclass(frozen=True)
class GroupedMatmul(Matmul):
    """A grouped GEMM in one launch, whose grid suits any sizes of the groups.

    Each group starts a new strip of tiles, so there are at most as many more strips as groups. A
    block walks the groups to find its strip, and leaves at once if there is none.
    """

    name = "grouped_product"
    example = "bl.ragged_dot(bf16[8192, 1024], bf16[8, 1024, 2048], i32[8])"

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For every `kern.ragged_dot`."""
        if not isinstance(nest.composite, RaggedDot):
            return None
        grouped = Grouped.of(nest)
        rows = max(volume([grouped.m]) // volume([grouped.g]), FEWEST_ROWS)
        even = grouped.with_equal_groups(rows)
        product = checked_form(even).product
        assert product is not None
        whole = {"shares": 1, "count": volume(product.batch), "length": volume(even.axes[-1:])}
        problem = replace(Problem.of(product, False, target), **whole)
        return Choice([cls._tiled(problem, epilogue_lanes(even, product), target).apply(nest)])

    def verify(self, nest: Nest, target: Target) -> None:
        require(not self.swap, "swap must be 0: the stores decide which operand gives the columns")
        super().verify(Grouped.of(nest).one_group(), target)

    def _shape(self, grouped: Grouped) -> tuple[int, int, int]:
        """Of the grid: the batch, the strips of all groups, and the tiles of a strip."""
        (rows, columns, _), groups = grouped.nest.axes[-3:], grouped.g.extent
        strips = ceil_div(rows.extent, self.rows)
        strips = strips * groups if grouped.is_outer else strips + groups
        return extent_of(grouped.batch), strips, ceil_div(columns.extent, self.columns)

    def grid(self, nest: Nest) -> int:
        examples, strips, across = self._shape(Grouped.of(nest))
        return examples * strips * across

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        grouped = Grouped.of(nest)
        example, strip, column = unflatten(block, shape := self._shape(grouped))
        point, rows = start.at(spread(grouped.batch, example)), grouped.nest.axes[-3]
        if grouped.is_outer:
            group, strip = unflatten(strip, (grouped.g.extent, ceil_div(rows.extent, self.rows)))
        else:
            group, strip = self._find(point, grouped, strip)
        first, count = rows_of(point, grouped, group)

        def multiply() -> None:
            enter(point, grouped, group, first, count)
            tile = strip * shape[2] + column
            Matmul.lower(self, code, Point(code, start.memory), grouped.one_group(), tile)

        if grouped.is_outer:
            return multiply()
        corner = strip * self.rows, column * self.columns
        with code.when(code.below(corner[0], count)):
            zeros = partial(self._zeros, point, grouped, first + corner[0], corner[1])
            code.choose(code.below(group, grouped.g.extent), multiply, zeros)

    def _find(self, point: Point, grouped: Grouped, strip: Index) -> tuple[Index, Index]:
        """The group that has a strip, and the strip's number in it."""
        code, groups = point.code, grouped.g.extent
        with code.loop(groups, [code.constant(0, I64), code.index(strip, I64)]) as loop:
            (group, rest), count = loop.values, rows_of(point, grouped, loop.index)[1]
            own = code.index((count + (self.rows - 1)) // self.rows, I64)
            is_open = code.compare("eq", group, code.index(loop.index, I64))
            is_past = code.apply("and", BOOL, is_open, code.compare("ge", rest, own))
            loop.values = [
                code.select(is_past, code.index(loop.index + 1, I64), group),
                code.select(is_past, code.apply("sub", I64, rest, own), rest),
            ]
        group, rest = loop.values
        return code.variable(group, groups + 1), code.variable(rest, strip.high + 1)

    def _lower(
        self, engine: Engine, start: Point, matrices: Matrices, block: Index, lag: int | None = None
    ) -> None:
        """A group's tiles are numbered row by row, so that a short group needs few blocks."""
        across = ceil_div(matrices.real.width, self.columns)
        corner = block // across * self.rows, block % across * self.columns
        sums = main_loop(engine, start, matrices, corner, ZERO, self.depth, self.stages, lag)
        epilogue(engine, start, matrices, corner, sums, self.lanes)

    def _zeros(self, point: Point, grouped: Grouped, top: Index, left: Index) -> None:
        """The epilogue of a tile of the rows that no group takes."""
        code, columns = point.code, grouped.nest.axes[-2]
        assert isinstance(code, Threads)
        zero = code.constant(0, grouped.dot.dtype)
        with code.loop(self.rows * self.columns, step=BLOCK, unroll=1) as loop:
            cell = loop.index + code.thread
            row, column = top + cell // self.columns, left + cell % self.columns
            inside = code.both(
                code.below(row, grouped.m.extent), code.below(column, columns.extent)
            )
            place = {grouped.m: row, columns: column, grouped.g: ZERO}
            point.at(place, inside, {grouped.dot: zero}).store(grouped.nest.stores)
