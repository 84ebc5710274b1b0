"""The sizes that all of CUDA's strategies share, and how they pick an order of axes and lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ....dialects.index import Var
from ....dialects.sizes import divisor_of
from ...nests import Nest, contiguous_axis
from ..ordering import by_stride

BLOCK = 256
"""Threads in a block."""
VECTOR_BYTES = 16
"""The widest access that a thread can make."""
MAX_UNROLL = 16
"""The most copies of a loop's body that a schedule may ask for. It bounds the size of the code."""


def in_memory_order(axes: Iterable[Var], nest: Nest) -> list[Var]:
    """`axes` from the longest stride to the shortest, with the contiguous one at the end."""
    ordered = by_stride(axes, (*nest.stores, *nest.loads))
    contiguous = contiguous_axis(nest, ordered)
    return sorted(ordered, key=lambda axis: axis == contiguous)


def lanes_for(nest: Nest, axis: Var, divides: bool = True) -> int:
    """The lanes along `axis` that make 128 bits of the widest type that is contiguous along it."""
    accesses = (*nest.loads, *nest.stores)
    contiguous = [each for each in accesses if each.offset.stride(axis) in (1, -1)]
    if not contiguous:
        return 1
    large = max(len(each.axes) for each in contiguous)
    lanes = VECTOR_BYTES // max(each.dtype.bytes for each in contiguous if len(each.axes) == large)
    return math.gcd(lanes, divisor_of(axis.extent)) if divides else lanes
