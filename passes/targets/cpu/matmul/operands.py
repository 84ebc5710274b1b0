"""How a matmul's operands lie in memory, which decides whether they must be packed."""

from __future__ import annotations

from collections.abc import Sequence

from .....dialects.index import Var
from .....dialects.sizes import bound, varies
from ....nests import Load, Node, extent_of
from ....rounding import ceil_div
from ...matrices import Matrices
from ...ordering import spread

SHALLOW = 32
"""With a shorter K, writing the result takes longer than multiplying."""
SMALL_ROW = 4096
"""Elements that a strided row may span and still be read in place: it stays in the cache."""


def is_shallow(matrices: Matrices) -> bool:
    return matrices.length < SHALLOW


def stride_of(matrices: Matrices, node: Node, axes: Sequence[Var]) -> int | None:
    """How far a plain load moves for each step through `axes`, if that is constant."""
    if not isinstance(node, Load) or node.access.guards or node.dtype is not matrices.dtype:
        return None
    position = Var("position", extent_of(axes))
    if any(symbol.check.axes.intersection(axes) for symbol in node.symbols):
        return None
    return node.offset.substitute(spread(axes, position.index)).stride(position)


def has_plain_rows(matrices: Matrices) -> bool:
    """Whether the left operand is regular in memory, and contiguous either way or small."""
    if (stride := stride_of(matrices, matrices.left, matrices.summed)) is None:
        return False
    is_contiguous = stride == 1 or stride_of(matrices, matrices.left, matrices.rows) == 1
    return is_contiguous or 0 < bound(stride) * matrices.length <= SMALL_ROW


def has_panels(matrices: Matrices, panel: int) -> bool:
    """Whether the right operands are in memory as whole panels with their rows together."""
    if varies(matrices.real.width):
        return False
    lane, number = Var("lane", panel), Var("number", ceil_div(matrices.width, panel))
    point = spread(matrices.columns, number.index * panel + lane.index)
    for right in matrices.rights:
        stride = stride_of(matrices, right, matrices.summed)
        if not isinstance(right, Load) or right.symbols or stride != panel * len(matrices.rights):
            return False
        offset = right.offset.substitute(point)
        if offset.stride(lane) != 1 or offset.high >= right.buffer.count or offset.low < 0:
            return False
    return True
