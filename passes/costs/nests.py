"""The work of a nest without matmuls, with the lanes and the threads that a strategy will give it.

A nest has no loops yet, but its form says nearly what they will be:

    for each point of the outer axes, on any core:
        what varies along them alone
        for each vector along the inner axes:
            everything else

Fusing two nests can therefore cost in three ways. Work moves into the inner loop, and is repeated.
The lanes leave the axis along which a tensor is contiguous. Or too few outer points remain for
the cores.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...dialects.index import Var, magnitude
from ...dialects.target import Target
from ..nests import (
    Apply,
    Buffer,
    Cumulate,
    Folding,
    Form,
    Load,
    Nest,
    Node,
    Store,
    ancestors,
    contiguous_axis,
    volume,
)
from ..nests.form import LONG_ROW, MANY_ROWS
from ..rounding import ceil_div, round_up
from ..targets.splitting import is_terminal
from .roofline import Work, cycles, private_cache_bytes

LOOP_COST = 2
"""Instructions that each step of a vector loop costs, whatever its body."""
LOAD_COSTS = {1: 2, -1: 3, 2: 5}
"""Instructions for a vector load, by its stride. A reversal adds a shuffle, and 2 a second load."""
STORE_COSTS = {1: 2, -1: 3}
GATHER_COST, SCATTER_COST = 40, 80
"""The same for any other stride, at which the lanes go to memory one by one. Tuned."""
TRANSPOSE_COST = 8
"""The same for a load through a transposed square: a load, a store, a load and the shuffles."""

TASK_WORK = 6_000
"""Vector instructions that are worth waking another thread of a CPU for. Tuned."""
ACCESS_WORK = 12
"""What a load or store counts towards that, since it may wait for memory. Tuned."""
SMALL = 1 << 14
"""Points of a nest that is not worth a launch of its own, and shares one. Tuned."""
MIN_SHARE_ROWS = 16
"""Rows in a share of a sum across rows. Fewer would waste memory on partial sums."""


class Estimate(NamedTuple):
    work: Work
    cores: int
    """How many it keeps busy."""
    strided: int
    """Elements that go to or from memory one by one, and not in vectors."""
    cycles: float


def estimate(nest: Nest, form: Form, target: Target) -> Estimate:
    """For the forms `cells`, `rows` and `ordered`."""
    loops, points = _loops(nest, form, target), volume(nest.axes)
    inner_lanes, outer_lanes = loops.lanes_spent(points, target)
    late = _late_part(nest, form)
    has_squares = form.kind == "cells" and (target.is_cuda or _stores_along(nest, loops.lane))

    def lanes_of(node: Node) -> int:
        if isinstance(node, Folding):
            return outer_lanes if loops.hoists(node.args[0]) else inner_lanes
        if node in late:
            return volume(node.axes)
        return outer_lanes if loops.hoists(node) else inner_lanes

    instructions, cache_bytes, strided = LOOP_COST * inner_lanes, 0, 0
    touched: Counter[Buffer] = Counter()
    for node in nest.nodes:
        if isinstance(node, Apply | Folding):
            instructions += (node.op.COST if isinstance(node, Apply) else 1) * lanes_of(node)
        elif isinstance(node, Load | Store):
            size, once = node.dtype.bytes, volume(node.axes)
            touched[node.buffer] += once * size
            if loops.lane is None or loops.lane not in node.axes or node in late:
                instructions += lanes_of(node)
                continue
            cost = _access_cost(node, loops.lane)
            if cost == GATHER_COST and has_squares and _can_transpose(node, nest):
                cost = TRANSPOSE_COST
            instructions += cost * lanes_of(node)
            visits, each = once if loops.hoists(node) else points, size
            if cost >= GATHER_COST:  # each element brings its whole line
                stride = magnitude(node.offset.stride(loops.lane) or target.line_bytes)
                strided, each = strided + visits, min(stride * size, target.line_bytes)
            if node.buffer.bytes > private_cache_bytes(target):
                cache_bytes += visits * each - once * size

    traffic = sum(min(size, buffer.bytes) for buffer, size in touched.items())
    work = Work(instructions, bytes=traffic, cache_bytes=cache_bytes, launches=1 + loops.is_split)
    cores = min(loops.units, target.threads)
    if points <= SMALL:  # its neighbours in the launch take the cores that it leaves
        cores = target.threads
    elif not target.is_cuda:
        cores = min(cores, worthwhile_tasks(nest, target.lanes if loops.lane else 1))
    return Estimate(work, cores, strided, cycles(work, target, cores))


def vector_cost(nest: Nest, axis: Var, target: Target) -> float:
    """Instructions for each point, if the lanes run along `axis`."""
    cost = LOOP_COST + sum(node.op.COST for node in nest.of_type(Apply) if axis in node.axes)
    cost += sum(_access_cost(x, axis) for x in (*nest.loads, *nest.stores) if axis in x.axes)
    return cost * ceil_div(length := volume([axis]), target.lanes) / length


def worthwhile_tasks(nest: Nest, lanes: int) -> int:
    """How many tasks on a CPU the nest's work pays for."""
    work = sum(node.op.COST * volume(node.axes) for node in nest.of_type(Apply))
    work += sum(ACCESS_WORK * volume(node.axes) for node in (*nest.loads, *nest.stores))
    return max(1, work // lanes // TASK_WORK)


def _late_part(nest: Nest, form: Form) -> set[Node]:
    """What the second launch of a sum across rows does, once for each of its results."""
    if not form.across:
        return set()
    late = set[Node](form.across)
    for node in nest.nodes:
        if not late.isdisjoint(node.args):
            late.add(node)
    early = ancestors([*form.across, *(store for store in nest.stores if store not in late)])
    return set(nest.nodes).difference(early)


def _access_cost(node: Load | Store, axis: Var) -> int:
    stride = node.offset.stride(axis) or 0
    if isinstance(node, Store):
        return STORE_COSTS.get(stride, SCATTER_COST)
    return LOAD_COSTS.get(stride, GATHER_COST)


def _stores_along(nest: Nest, lane: Var | None) -> bool:
    """A CPU transposes loads alone, and only beside stores that are all contiguous."""
    return lane is not None and all(store.offset.stride(lane) == 1 for store in nest.stores)


def _can_transpose(node: Load | Store, nest: Nest) -> bool:
    return not node.symbols and any(node.offset.stride(axis) == 1 for axis in nest.axes)


class _Loops(NamedTuple):
    inner: frozenset[Var]
    lane: Var | None
    """The axis along which vectors run. With none, the code is scalar."""
    units: int
    """The parts that can run at once."""
    is_split: bool = False
    """Whether a second launch adds partial sums."""

    def hoists(self, node: Node) -> bool:
        return node.axes.isdisjoint(self.inner)

    def lanes_spent(self, points: int, target: Target) -> tuple[int, int]:
        """By one op inside the inner loop, and by one outside it. Idle lanes count too."""
        lane, width, outer = self.lane, target.lanes, points // volume(self.inner)
        if lane is None:
            return points * width, outer * width
        if target.is_cuda:  # a warp is filled from further rows
            return points, min(points, outer * width) if lane in self.inner else outer
        inside = points // volume([lane]) * round_up(volume([lane]), width)
        return inside, outer * width if lane in self.inner else inside // volume(self.inner)


def _loops(nest: Nest, form: Form, target: Target) -> _Loops:
    def best(axes: Sequence[Var]) -> Var | None:
        if len(axes) < 2:
            return next(iter(axes), None)
        if target.is_cuda:
            return contiguous_axis(nest, axes)
        return min(reversed(axes), key=lambda axis: vector_cost(nest, axis, target))

    points, row = volume(nest.axes), frozenset(form.row)
    if form.kind == "cells":
        lane = best(nest.axes)
        return _Loops(frozenset([lane] if lane else []), lane, points)
    others = [axis for axis in nest.axes if axis not in row]
    rows, is_along = volume(others), not others or contiguous_axis(nest) in row
    if form.kind == "ordered":
        if target.is_cuda and is_along and nest.of_type(Cumulate):  # a team scans each line
            return _Loops(row, best(form.row), rows)
        lane = best(others)
        is_vector = lane and all(store.offset.stride(lane) == 1 for store in nest.stores)
        return _Loops(row, lane if is_vector else None, rows)
    if form.across:
        are_totals = target.is_cuda and not any(node.axes for node in form.across)
        shares = rows if are_totals else rows // MIN_SHARE_ROWS
        return _Loops(row, best(form.row), max(2, shares), is_split=True)
    has_few_rows = rows < target.threads if target.is_cuda else is_along and rows < MANY_ROWS
    lane = best(form.row if is_along else others)
    if has_few_rows and volume(row) > LONG_ROW and is_terminal(nest):
        return _Loops(row, lane, points, is_split=True)
    return _Loops(row, lane, rows if is_along else max(1, rows // target.lanes))
