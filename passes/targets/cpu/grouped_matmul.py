"""The CPU's `grouped_product` strategy: the `product` strategy, once for each group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from ....dialects.base import require
from ....dialects.index import ZERO, Index, unflatten
from ....dialects.target import Target
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Buffer, Form, Nest, Store, extent_of, volume
from ...nests.ragged import Grouped, RaggedDot
from ...rounding import ceil_div
from ..groups import enter, rows_of
from ..matrices import Matrices
from ..ordering import spread
from ..strategy import Choice
from .engines import in_pairs, pairs_pay
from .loops import task_loop
from .matmul import Matmul
from .matmul.choice import TASK_WORK, choose_tiling

HEADROOM = 2
"""Blocks are sized for a group of so many times the mean, so that most groups are packed once."""
FEWEST_ROWS = 256
"""And for at least so many rows, which pay for the packing if one group gets nearly all."""
TASKS_PER_THREAD = 16
"""Groups differ in size, so threads finish together only if tasks are small."""


@dataclass(frozen=True)
class GroupedMatmul(Matmul):
    """A grouped GEMM. A task reads where its group starts and ends, and runs `product` on that.

    So the work is that of the routed rows, and the matrix of an empty group is never read.
    """

    name = "grouped_product"
    example = "bl.ragged_dot(f32[2048, 384], f32[8, 384, 1024], i32[8])"

    per_group: int
    """Runs of blocks into which each group's product is cut. A task takes one or more."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For every `kern.ragged_dot`."""
        if not isinstance(nest.composite, RaggedDot):
            return None
        grouped = Grouped.of(nest)
        rows, groups = volume([grouped.m]), volume([grouped.g])
        likely = min(rows, max(HEADROOM * rows // groups, FEWEST_ROWS))
        pairs = pairs_pay(grouped.one_group(), target)
        typical, matrices = (
            Matrices.of(in_pairs(each) if pairs else each, False)
            for each in (grouped.with_equal_groups(likely), grouped.one_group())
        )
        tiling, _ = choose_tiling(typical, target)
        if grouped.is_outer:  # a group may be longer than one step
            tiling = replace(tiling, depth=tiling.terms)
        size = tiling.scratch_layout(matrices)[-1]
        scratch = Buffer(size * target.threads, matrices.dtype) if size else None

        count, per_group, tasks = volume(grouped.batch) * groups, 1, 1
        if target.threads > 1 and (worth := volume(nest.axes) // groups // TASK_WORK) > 1:
            per_group = max(target.threads, ceil_div(TASKS_PER_THREAD * target.threads, count))
            tasks = min(volume(grouped.batch) * _runs(grouped, per_group, groups), worth)
        strategy = cls(**vars(tiling), per_group=per_group, pairs=pairs, tasks=tasks)
        return Choice([strategy.apply(replace(nest, scratch=scratch))])

    def verify(self, nest: Nest, target: Target) -> None:
        require(not self.swap, "swap must be 0: the stores decide which operand gives the columns")
        super().verify(Grouped.of(nest).one_group(), target)

    def writes_whole_lines(self, nest: Nest, store: Store) -> bool:
        return False

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        grouped = Grouped.of(nest)
        batch, groups = extent_of(grouped.batch), grouped.g.extent
        runs = _runs(grouped, self.per_group, groups)
        with task_loop(code, batch * runs, task, self.tasks) as number:
            example, run = unflatten(number, (batch, runs))
            point, group = start.at(spread(grouped.batch, example)), run // self.per_group
            first, count = rows_of(point, grouped, group)

            def multiply() -> None:
                enter(point, grouped, group, first, count)
                each = replace(self, tasks=self.per_group)
                with code.when(None if grouped.is_outer else code.below(0, count)):
                    fresh = Point(code, start.memory)
                    Matmul.lower(each, code, fresh, grouped.one_group(), run % self.per_group)

            is_group = code.below(group, groups)
            code.choose(is_group, multiply, partial(self._zeros, point, grouped, first, count))

    def _zeros(self, point: Point, grouped: Grouped, first: Index, count: Index) -> None:
        """The epilogue of the rows that no group takes."""
        code, columns = point.code, grouped.nest.axes[-2]
        zero = code.constant(0, grouped.dot.dtype, self.lanes)
        with code.loop(count) as row, code.loop(columns.extent, step=self.lanes) as column:
            at = column.index + code.lane(self.lanes)
            place = {grouped.m: first + row.index, columns: at, grouped.g: ZERO}
            cell = point.at(place, code.below(at, columns.extent), {grouped.dot: zero})
            cell.store(grouped.nest.stores)


def _runs(grouped: Grouped, per_group: int, groups: int) -> int:
    """Those of all groups, and one for the rows left over if the result has such rows."""
    return groups * per_group + (not grouped.is_outer)
