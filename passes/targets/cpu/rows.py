"""The `rows` strategy: vectorized elementwise work, and reductions along contiguous rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import Index, Var
from ....dialects.target import Target
from ...costs.nests import MIN_SHARE_ROWS
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Apply, Check, Dot, Form, Nest, Store, extent_of, volume
from ...nests.form import LONG_ROW, MANY_ROWS
from ...rounding import ceil_div
from ..fields import Between, PowerOfTwo
from ..ordering import by_stride, spread
from ..row_passes import plan_passes, reduction_of
from ..splitting import is_terminal, split
from ..strategy import Choice, cut_axes
from .base import CpuStrategy, Lanes
from .loops import task_loop
from .row_walk import Row, clear_partials, run_passes
from .sizing import TASKS_PER_THREAD, lanes_for, tasks_for, vector_order

STACK_BYTES = 192 << 10
"""Room for the values that one pass keeps for the next. It fits a thread's stack, and L2."""
ROWS_PER_SHARE = range(MIN_SHARE_ROWS, 513)
"""In a sum across rows. Fewer would waste memory on partial sums, and more would lose accuracy."""
POINTS_PER_SHARE = range(1 << 13, (1 << 20) + 1)
"""The same for a long row. Fewer would not pay for the second launch."""
ROWS_PER_TASK = 4
"""With fewer rows than this for each task, whole rows would load the tasks unevenly."""
VECTORS_PER_PIECE = 8
"""The least that is worth a loop of its own."""
LIGHT_WORK = 3
"""Instructions beside a gather that do not pay for vectors."""
SHORT_SUMS = 1024
"""Elements of a row whose sums across rows may wait on the stack."""


@dataclass(frozen=True)
class Rows(CpuStrategy):
    """Vectors run along a row, once for each pass that its dependent reductions need.

    The rest of a row is one masked step. A costly value that a later pass needs again waits on the
    stack. A task takes some rows, or a piece of one.
    """

    name = "rows"
    example = "bl.nn.softmax(f32[512, 1000])"
    takes_varying_sizes = True

    inner: Annotated[int, Between(0)]
    """How many of the nest's last axes make up a row. Vectors run along the very last."""
    lanes: Lanes
    """Elements of a vector."""
    unroll: Annotated[int, PowerOfTwo(1, 64)]
    """Vectors in a step, each with its own accumulators. `lanes * unroll` fixes a sum's order."""
    pieces: int
    """Parts of a row that go to different tasks. If its reductions are split, their shares."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For all other elementwise work and reductions.

        A sum across rows, and a few very long rows, are split into shares.
        """
        if form.kind == "cells":
            return Choice([cls.along(nest, vector_order(nest.axes, nest, target)[-1:], target)])
        if form.kind != "rows":
            return None
        length, finishing = volume(form.row), []
        rows = volume(nest.axes) // length
        if form.across:
            nest, finishing = split(nest, form.across, _shares(rows, ROWS_PER_SHARE, target))
        elif length > LONG_ROW and rows < MANY_ROWS and is_terminal(nest):
            nest, finishing = split(nest, nest.foldings, _shares(length, POINTS_PER_SHARE, target))
        return Choice([cls.along(nest, form.row, target)], finishing)

    @classmethod
    def along(cls, nest: Nest, row: Sequence[Var], target: Target) -> Nest:
        """Schedules a nest whose rows are the axes `row`."""
        share, row = nest.share, vector_order(row, nest, target)
        outer = by_stride((a for a in nest.axes if a not in row and a != share), nest.stores)
        lanes = lanes_for(nest, row[-1], target) if row else 1
        if row and lanes < target.lanes and _only_gathers(nest, row[-1]):
            lanes = 1
        tasks, pieces = tasks_for(nest, lanes, target), 1
        has_few_rows = volume(outer) < ROWS_PER_TASK * tasks
        if share is not None and _sums_across(nest, row):
            tasks = min(tasks, share.extent)
        elif share is not None:
            pieces = share.extent
        elif not nest.foldings and tasks > 1 and has_few_rows:
            pieces = max(1, min(tasks, volume(row) // (VECTORS_PER_PIECE * lanes)))
        # A step covers as many elements as a register of f32, whatever types are fused with a sum.
        unroll = target.lanes // lanes if nest.foldings else 1
        strategy = cls(len(row), lanes, unroll, pieces, tasks=min(tasks, volume(outer) * pieces))
        return strategy.apply(nest, [*([share] if share else []), *outer, *row])

    def verify(self, nest: Nest, target: Target) -> None:
        _, row = cut_axes(nest, self.inner)
        require(not nest.of_type(Dot), "it cannot do a matmul")
        require(not nest.is_ordered, "it cannot do a scatter or a running reduction")
        along = all(node.per or set(node.over) == set(row) for node in nest.foldings)
        require(along, "the last 'inner' axes must be those that are reduced")
        if nest.foldings:
            shares = nest.share.extent if nest.share and not _sums_across(nest, row) else 1
            require(self.pieces == shares, f"its reductions need pieces = {shares}")

    def writes_whole_lines(self, nest: Nest, store: Store) -> bool:
        return True

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        (outer, axes), share, pieces = cut_axes(nest, self.inner), nest.share, self.pieces
        outer, row = [axis for axis in outer if axis != share], Row(axes, self.lanes, self.unroll)
        passes = plan_passes(nest.stores, frozenset(axes), keep=STACK_BYTES // (8 * row.size))
        kept = {node: code.local(row.size, node.dtype) for each in passes for node in each.saves}
        start.hoist(nest.stores)
        partials = [store for each in passes for store in each.partials]
        if not partials:
            with task_loop(code, extent_of(outer) * pieces, task, self.tasks) as unit:
                point = start.at(
                    spread(outer, unit // pieces) | ({share: unit % pieces} if share else {})
                )
                run_passes(
                    point, Row(axes, row.lanes, row.unroll, unit % pieces, pieces), passes, kept
                )
            return
        assert share is not None
        wide = [store for store in partials if store.axes.intersection(axes)]
        held = wide if _has_slow_tail(row) else []
        kept |= {store: code.local(row.size, store.dtype) for store in held}

        def clear(point: Point, position: Index) -> list[SSAValue]:
            for store in held:
                nothing = code.identity(reduction_of(store).kind, store.dtype, row.lanes)
                code.store(nothing, kept[store], position)
            return clear_partials(point, [] if held else wide)

        def write_back(point: Point, position: Index) -> list[SSAValue]:
            for store in held:
                total = code.load(kept[store], position, row.lanes)
                code.store(
                    total, point.memory[store.buffer], point.offset(store), point.guard(store)
                )
            return []

        with task_loop(code, share.extent, task, self.tasks) as number:
            own = start.at({share: number})
            clear_partials(own, [store for store in partials if store not in wide])
            if wide:
                row.walk(own, [], clear)
            with task_loop(code, extent_of(outer), number, share.extent) as position:
                run_passes(own.at(spread(outer, position)), row, passes, kept)
            if held:
                row.walk(own, [], write_back)


def _only_gathers(nest: Nest, axis: Var) -> bool:
    """Whether it moves elements by an index for each. Half a vector of them is slower than none."""
    if nest.foldings or not any(axis in check.axes for check in nest.of_type(Check)):
        return False
    return sum(x.op.COST for x in nest.of_type(Apply) if axis in x.axes) <= LIGHT_WORK


def _has_slow_tail(row: Row) -> bool:
    """Whether sums across rows are better kept on the stack, in whole vectors.

    A load of what a partial store has just written stalls, which a short row cannot hide.
    """
    return bool(row.axes and row.axes[-1].extent % row.lanes) and row.size <= SHORT_SUMS


def _sums_across(nest: Nest, row: Sequence[Var]) -> bool:
    return any(node.per and set(node.over) != set(row) for node in nest.foldings)


def _shares(points: int, sizes: range, target: Target) -> int:
    """It depends on the shape alone, so that a sum has one order whatever it is fused with."""
    wanted = min(target.threads * TASKS_PER_THREAD, points // sizes.start)
    return max(2, wanted, ceil_div(points, sizes[-1]))
