"""The `skipping` strategy: a reduction that is done only where its result is asked for."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import Guard, Index
from ....dialects.target import Target
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Form, Nest, Node, Reduce, extent_of, volume
from ..ordering import by_stride, spread
from ..strategy import Choice
from .base import CpuStrategy, Lanes
from .loops import fold, task_loop
from .sizing import lanes_for, most_tasks
from .stencil.window import selected


@dataclass(frozen=True)
class Skipping(CpuStrategy):
    """Elementwise work, around a reduction all of whose terms stand under one condition.

    A vector in which no lane meets the condition skips the reduction. So the direct sums that mend
    Winograd's results cost one test for each vector, until a value is not finite.
    """

    name = "skipping"
    example = "bl.nn.conv2d(f32[2, 64, 16, 16], f32[64, 64, 3, 3], padding=1)"
    takes_varying_sizes = True

    lanes: Lanes
    """Results in a vector, along the last axis that is not reduced."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a reduction of a `select` whose condition is the same for all of its terms."""
        if (found := _condition_of(nest)) is None:
            return None
        over = found[0].over
        kept = by_stride((axis for axis in nest.axes if axis not in over), nest.stores)
        kept = by_stride(kept, [x for x in nest.loads if x.axes == found[1].axes] or nest.stores)
        tasks = min(most_tasks(target), volume(kept[:-1]))
        return Choice(
            [cls(lanes_for(nest, kept[-1], target), tasks=tasks).apply(nest, [*kept, *over])]
        )

    def verify(self, nest: Nest, target: Target) -> None:
        require(_condition_of(nest), "it needs one reduction of a select on the other axes alone")

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        found, lanes = _condition_of(nest), self.lanes
        assert found is not None
        reduction, condition = found
        *outer, last = (axis for axis in nest.axes if axis not in reduction.over)
        start.hoist(nest.stores)

        def vector(row: Point, first: Index, count: int) -> None:
            mask = code.holds([Guard(0, code.lane(lanes), count)])
            point = row.at({last: first + code.lane(lanes)}, mask)

            def terms(position: Index) -> list[SSAValue]:
                inner = point.at(spread(reduction.over, position))
                return [code.splat(inner.value(reduction.args[0]), lanes)]

            nothing = code.identity(reduction.kind, reduction.dtype, lanes)
            with code.when(code.any(point.value(condition)), [nothing]) as asked:
                asked.values = fold(code, extent_of(reduction.over), [reduction], [lanes], terms)
            point.at({}, known={reduction: asked.values[0]}).store(nest.stores)

        with task_loop(code, extent_of(outer), task, self.tasks) as unit:
            row = start.at(spread(outer, unit))
            whole, rest = divmod(last.extent, lanes)
            if whole:
                with code.loop(whole) as loop:
                    vector(row, loop.index * lanes, lanes)
            if rest:
                with code.when(code.below(0, rest)):
                    vector(row, Index.of(whole * lanes), rest)


def _condition_of(nest: Nest) -> tuple[Reduce, Node] | None:
    reduction = nest.foldings[0] if len(nest.foldings) == 1 else None
    if not isinstance(reduction, Reduce) or nest.is_ordered or nest.share:
        return None
    kept = frozenset(nest.axes).difference(reduction.over)
    if (parts := selected(reduction, reduction.args[0])) is None or not kept:
        return None
    # A masked sum of a tensor's own elements is better off with lanes along its rows.
    rereads = all(load.buffer.count < volume(nest.axes) for load in nest.loads)
    fits = parts[0].axes == kept and all(store.axes == kept for store in nest.stores)
    return (reduction, parts[0]) if fits and rereads else None
