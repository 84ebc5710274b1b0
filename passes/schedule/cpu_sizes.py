"""What the CPU's rules share."""

from __future__ import annotations

from ...dialects.index import Var
from ...dialects.target import Target
from ..nests import Addressed, Check, Nest

TASKS_PER_THREAD = 4
"""More than one, so that a thread that is held up does not hold up the launch."""


def lanes_for(nest: Nest, axis: Var, target: Target) -> int:
    """As many as fit one register of the widest type that varies along `axis`."""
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
