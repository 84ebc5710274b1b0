"""The `columns` strategy: outer-loop vectorization, for work that must go in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import ZERO, Guard, Index, Var
from ....dialects.sizes import bound
from ....dialects.target import Target
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Cumulate, Dot, Folding, Form, Nest, Reduce, contiguous_axis, extent_of, volume
from ...rounding import ceil_div
from ..fields import Between
from ..ordering import by_stride, spread
from ..row_passes import RowPass, plan_passes
from ..strategy import Choice, cut_axes
from .base import CpuStrategy, Lanes
from .loops import SUM_BLOCK, fold, task_loop
from .row_walk import Row, Visit, run_passes
from .sizing import lanes_for, tasks_for, vector_order

SHORT_ROW = 8
"""A row of fewer elements would leave most lanes of a vector idle."""


@dataclass(frozen=True)
class Columns(CpuStrategy):
    """Each lane has a column of its own, and goes down it in order.

    Lanes are never combined, and a scatter needs no atomics.
    """

    name = "columns"
    example = "bl.cumulative_sum(f32[1000, 512], axis=0)"
    takes_varying_sizes = True

    inner: Annotated[int, Between(0)]
    """How many axes go in order. They come last, or with several lanes, just before the last."""
    lanes: Lanes
    """Columns in a vector, along the last axis."""
    owners: int
    """Tasks that each read all of a scatter's indices, and write only their own rows."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For running reductions, scatters, and reductions along a short or strided axis."""
        has_rows = form.kind == "rows" and not form.across and volume(nest.axes) > volume(form.row)
        if form.kind == "ordered" or (has_rows and not _suits_vectors(nest, form.row)):
            return Choice([cls.along(nest, form.row, target)])
        return None

    @classmethod
    def along(cls, nest: Nest, ordered: Sequence[Var], target: Target) -> Nest:
        """Schedules a nest whose columns are the axes `ordered`."""
        free = vector_order((axis for axis in nest.axes if axis not in ordered), nest, target)
        lanes = lanes_for(nest, free[-1], target) if free else 1
        if nest.is_ordered and free and any(s.offset.stride(free[-1]) != 1 for s in nest.stores):
            lanes = 1
        if lanes == 1:
            axes, columns = [*by_stride(free, nest.stores), *ordered], volume(free)
        else:
            axes = [*free[:-1], *ordered, free[-1]]
            columns = volume(free[:-1]) * ceil_div(volume(free[-1:]), lanes)
        tasks, owners = tasks_for(nest, lanes, target), 1
        symbols = [symbol for store in nest.stores for symbol in store.symbols]
        if ordered and lanes > 1 and symbols and not any(free[-1] in s.check.axes for s in symbols):
            owners = ceil_div(min(tasks, target.threads), volume(free[:-1]))
        tasks = min(tasks, volume(free[:-1]) * owners if owners > 1 else columns)
        return cls(len(ordered), lanes, owners, tasks=tasks).apply(nest, axes)

    def verify(self, nest: Nest, target: Target) -> None:
        require(not nest.of_type(Dot), "it cannot do a matmul")
        require(not nest.share, "it cannot do a split reduction")
        _, ordered, _ = self._axes(nest)
        reduced = all(set(node.over) == set(ordered) for node in nest.of_type(Reduce))
        in_order = set(nest.ordered_axes) <= set(ordered)
        require(
            reduced and in_order, "the 'inner' axes must be those that are reduced or go in order"
        )

    def _axes(self, nest: Nest) -> tuple[Sequence[Var], Sequence[Var], Var]:
        """The outer axes, those that go in order, and the one that the lanes run along."""
        if self.lanes == 1:
            return *cut_axes(nest, self.inner), Var("across", 1)
        require(self.inner < len(nest.axes), "no axis is left for the lanes")
        outer, (*ordered, across) = cut_axes(nest, self.inner + 1)
        return outer, ordered, across

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        lanes, owners, tasks = self.lanes, self.owners, self.tasks
        outer, ordered, across = self._axes(nest)
        vectors = ceil_div(across.extent, lanes)
        # A scatter keeps nothing in registers, so it takes a run of vectors at each step down.
        run, runs = 1, vectors
        if not nest.foldings:
            longest = ceil_div(bound(vectors), ceil_div(tasks, volume(outer) * owners))
            runs = ceil_div(bound(vectors), longest)
            run = ceil_div(vectors, runs)

        def at_vector(point: Point, vector: Index) -> Point:
            column = vector * lanes + code.lane(lanes)
            return point.at({across: column}, code.holds([Guard(0, column, across.extent)]))

        start.hoist(nest.stores)
        with task_loop(code, extent_of(outer) * runs * owners, task, tasks) as number:
            unit, owner = number // owners, number % owners
            point, first = start.at(spread(outer, unit // runs)), unit % runs * run
            if nest.of_type(Cumulate):
                _cumulate(at_vector(point, first), nest, ordered[0], lanes)
            elif nest.foldings:
                passes = plan_passes(nest.stores, frozenset(ordered))
                run_passes(at_vector(point, first), _Column(ordered, lanes), passes, {})
            else:
                with code.loop(extent_of(ordered)) as down:
                    point = point.at(spread(ordered, down.index))
                    point.hoist(nest.stores)
                    is_own = None
                    if owners > 1:
                        row = point.at({across: ZERO}).offset(nest.stores[0]) // across.extent
                        is_own = code.holds([Guard(0, row % owners - owner, 1)])
                    with code.when(is_own), code.loop(code.minimum(run, vectors - first)) as along:
                        at_vector(point, first + along.index).store(nest.stores)


def _suits_vectors(nest: Nest, row: Sequence[Var]) -> bool:
    """Whether a row is contiguous and long enough for vectors. A pooling window is not."""
    is_long = volume(row) >= SHORT_ROW and max(volume([axis]) for axis in row) > SHORT_ROW // 2
    return is_long and contiguous_axis(nest) in row


@dataclass(frozen=True)
class _Column(Row):
    """A walk whose lanes are in different rows, so that they are never combined."""

    def for_pass(self, each: RowPass) -> Row:
        return self

    def walk(self, point: Point, foldings: Sequence[Folding], visit: Visit) -> list[SSAValue]:
        def terms(position: Index) -> list[SSAValue]:
            values = visit(point.at(spread(self.axes, position)), ZERO)
            return [point.code.splat(value, self.lanes) for value in values]

        lanes = [self.lanes] * len(foldings)
        return fold(point.code, extent_of(self.axes), foldings, lanes, terms)


def _cumulate(point: Point, nest: Nest, axis: Var, lanes: int) -> None:
    """A long running sum is that of earlier blocks plus that within the block."""
    code, (node,) = point.code, nest.of_type(Cumulate)
    is_long = node.kind == "add" and node.dtype.is_float and volume([axis]) > 2 * SUM_BLOCK
    block, nothing = (
        SUM_BLOCK if is_long else volume([axis]),
        code.identity(node.kind, node.dtype, lanes),
    )
    point.hoist(nest.stores)
    with code.loop(axis.extent, [nothing], step=block) as blocks:
        with code.loop(code.minimum(block, axis.extent - blocks.index), [nothing]) as loop:
            step = blocks.index + loop.index
            inner = point.at({axis: axis.extent - 1 - step if node.reverse else step})
            total = code.combine(node.kind, node.dtype, loop.values[0], inner.value(node.args[0]))
            loop.values = [total]
            if is_long:
                total = code.combine(node.kind, node.dtype, blocks.values[0], total)
            inner.known[node] = total
            inner.store(nest.stores)
        blocks.values = [code.combine(node.kind, node.dtype, blocks.values[0], loop.values[0])]
