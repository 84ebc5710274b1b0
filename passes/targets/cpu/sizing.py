"""How the CPU's strategies pick the axis to vectorize, the lanes and the number of tasks."""

from __future__ import annotations

from collections.abc import Iterable

from ....dialects.index import Var
from ....dialects.target import Target
from ....dialects.types import F32, I64
from ...costs.nests import vector_cost, worthwhile_tasks
from ...nests import Addressed, Check, Nest, Node, ancestors
from ..matrices import Matrices
from ..ordering import by_stride

TASKS_PER_THREAD = 4
"""More than one, so that a thread that is held up does not hold up the launch."""
WIDE_INDEX = 1 << 30
"""From here on an index is taken to need 64 bits."""


def lanes_for(nest: Nest, axis: Var, target: Target) -> int:
    """As many as fit one register of the widest value or index that varies along `axis`."""
    return target.vector_bytes // widest_along(nest.nodes, axis)


def epilogue_lanes(matrices: Matrices, lanes: int) -> int:
    """For the work after a product that has `lanes`. Wider types there do not slow the product."""
    after = ancestors(matrices.nest.stores, matrices.dots)
    widest = max(widest_along(after, axis) for axis in matrices.columns)
    return max(1, min(lanes, lanes * matrices.dtype.bytes // widest))


def widest_along(nodes: Iterable[Node], axis: Var) -> int:
    """In bytes, and at least those of an f32."""
    widest = F32.bytes
    for node in nodes:
        if axis not in node.axes:
            continue
        if isinstance(node, Check):
            continue  # it is as wide as its argument
        if isinstance(node, Addressed):
            indices = (*node.access.indices, *(guard.index for guard in node.access.guards))
            if any(max(each.high, -each.low) >= WIDE_INDEX for each in indices):
                widest = max(widest, I64.bytes)
        widest = max(widest, node.dtype.bytes)
    return widest


def most_tasks(target: Target) -> int:
    return target.threads * TASKS_PER_THREAD if target.threads > 1 else 1


def tasks_for(nest: Nest, lanes: int, target: Target) -> int:
    """As many as the work pays for, and the same number for each thread."""
    tasks = min(most_tasks(target), worthwhile_tasks(nest, lanes))
    return tasks - tasks % target.threads if tasks > target.threads else tasks


def vector_order(axes: Iterable[Var], nest: Nest, target: Target) -> list[Var]:
    """`axes` from the longest stride to the shortest, with the best one for lanes at the end."""
    ordered = by_stride(axes, (*nest.stores, *nest.loads))
    best = min(reversed(ordered), key=lambda axis: vector_cost(nest, axis, target), default=None)
    return sorted(ordered, key=lambda axis: axis == best)
