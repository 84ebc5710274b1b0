"""How the CPU's strategies pick the axis to vectorize, the lanes and the number of tasks."""

from __future__ import annotations

from collections.abc import Iterable

from ....dialects.index import Var
from ....dialects.target import Target
from ...nests import Addressed, Apply, Check, Nest, volume
from ...rounding import ceil_div
from ..ordering import by_stride

TASKS_PER_THREAD = 4
"""More than one, so that a thread that is held up does not hold up the launch."""
TASK_WORK = 6_000
"""Vector instructions that are worth waking another thread for."""
ACCESS_WORK = 12
"""What a load or store counts towards that, since it may wait for memory."""

LOOP_COST = 2
"""Instructions that each step of a vector loop costs, whatever its body."""
LOAD_COSTS = {1: 2, -1: 3, 2: 5}
"""Instructions for a vector load, by its stride. A reversal adds a shuffle, and 2 a second load."""
STORE_COSTS = {1: 2, -1: 3}
GATHER_COST, SCATTER_COST = 40, 80
"""The same for any other stride, at which the lanes go to memory one by one."""


def lanes_for(nest: Nest, axis: Var, target: Target) -> int:
    """As many as fit one register of the widest value or index that varies along `axis`."""
    widest = 4
    for node in nest.nodes:
        if axis not in node.axes:
            continue
        if isinstance(node, Check):
            widest = max(widest, 8)
        elif isinstance(node, Addressed):
            indices = (*node.access.indices, *(guard.index for guard in node.access.guards))
            widest = max(widest, 8 * any(max(each.high, -each.low) >= 1 << 30 for each in indices))
        widest = max(widest, node.dtype.bytes)
    return target.vector_bytes // widest


def most_tasks(target: Target) -> int:
    return target.threads * TASKS_PER_THREAD if target.threads > 1 else 1


def tasks_for(nest: Nest, lanes: int, target: Target) -> int:
    """As many as the work pays for, and the same number for each thread."""
    work = sum(node.op.COST * volume(node.axes) for node in nest.of_type(Apply))
    work += sum(ACCESS_WORK * volume(node.axes) for node in (*nest.loads, *nest.stores))
    tasks = max(1, min(most_tasks(target), work // lanes // TASK_WORK))
    return tasks - tasks % target.threads if tasks > target.threads else tasks


def _vector_cost(nest: Nest, axis: Var, target: Target) -> float:
    """Instructions for each point, if the lanes run along `axis`."""
    cost = LOOP_COST + sum(node.op.COST for node in nest.of_type(Apply) if axis in node.axes)
    for node in (*nest.loads, *nest.stores):
        if axis in node.axes:
            stride, is_store = node.offset.stride(axis), node in nest.stores
            regular = STORE_COSTS if is_store else LOAD_COSTS
            cost += regular.get(stride or 0, SCATTER_COST if is_store else GATHER_COST)
    lanes = target.vector_bytes // 4
    return cost * ceil_div(axis.extent, lanes) / axis.extent


def vector_order(axes: Iterable[Var], nest: Nest, target: Target) -> list[Var]:
    """`axes` from the longest stride to the shortest, with the best one for lanes at the end."""
    ordered = by_stride(axes, (*nest.stores, *nest.loads))
    best = min(reversed(ordered), key=lambda axis: _vector_cost(nest, axis, target), default=None)
    return sorted(ordered, key=lambda axis: axis == best)
