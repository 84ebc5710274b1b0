"""The `columns` strategy: each lane has a column of its own, and goes down it in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ...dialects.index import ZERO, Guard, Index, Var
from ..lowering.points import Point
from ..nests import Cumulate, Folding, Nest, volume
from ..nests.matrices import spread
from ..nests.passes import plan_passes
from ..rounding import ceil_div
from .loops import BLOCK, dealt, fold
from .rows import Row, Visit, run_passes


@dataclass(frozen=True)
class _Column(Row):
    """A walk whose lanes are in different rows, so that they are never combined."""

    def walk(self, point: Point, foldings: Sequence[Folding], visit: Visit) -> list[SSAValue]:
        def terms(position: Index) -> list[SSAValue]:
            values = visit(point.at(spread(self.axes, position)), ZERO)
            return [point.code.splat(value, self.lanes) for value in values]

        return fold(point.code, volume(self.axes), foldings, [self.lanes] * len(foldings), terms)


def lower_columns(start: Point, nest: Nest, task: Index) -> None:
    assert nest.schedule is not None
    code, numbers = start.code, nest.schedule.numbers
    lanes, tasks, axes = numbers["lanes"], numbers["tasks"], list(nest.axes)
    owners = numbers["owners"]
    across = axes.pop() if lanes > 1 else Var("across", 1)
    cut = len(axes) - numbers["inner"]
    outer, ordered = axes[:cut], axes[cut:]
    vectors = ceil_div(across.extent, lanes)
    # A scatter keeps nothing in registers, so it takes a run of vectors at each step down.
    run = 1 if nest.foldings else ceil_div(vectors, ceil_div(tasks, volume(outer) * owners))
    runs = ceil_div(vectors, run)

    def at_vector(point: Point, vector: Index) -> Point:
        column = vector * lanes + code.lane(lanes)
        return point.at({across: column}, code.holds([Guard(0, column, across.extent)]))

    start.hoist(nest.stores)
    with dealt(code, volume(outer) * runs * owners, task, tasks) as number:
        unit, owner = number // owners, number % owners
        point, first = start.at(spread(outer, unit // runs)), unit % runs * run
        if nest.of_type(Cumulate):
            _cumulate(at_vector(point, first), nest, ordered[0], lanes)
        elif nest.foldings:
            passes = plan_passes(nest.stores, frozenset(ordered))
            run_passes(at_vector(point, first), _Column(ordered, lanes), passes, {})
        else:
            with code.loop(volume(ordered)) as down:
                point = point.at(spread(ordered, down.index))
                point.hoist(nest.stores)
                is_own = None
                if owners > 1:
                    row = point.at({across: ZERO}).offset(nest.stores[0]) // across.extent
                    is_own = code.holds([Guard(0, row % owners - owner, 1)])
                with code.when(is_own), code.loop(code.minimum(run, vectors - first)) as along:
                    at_vector(point, first + along.index).store(nest.stores)


def _cumulate(point: Point, nest: Nest, axis: Var, lanes: int) -> None:
    """A long running sum is that of earlier blocks plus that within the block."""
    code, (node,) = point.code, nest.of_type(Cumulate)
    is_long = node.kind == "add" and node.dtype.is_float and axis.extent > 2 * BLOCK
    block, nothing = BLOCK if is_long else axis.extent, code.identity(node.kind, node.dtype, lanes)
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
