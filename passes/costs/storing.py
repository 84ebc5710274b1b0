"""Whether an elementwise result is cheaper to store, or to compute again wherever it is used.

This is asked before any nest exists, of tensors that may well be in a cache. So the roofline's
break-even point, which is for memory, is replaced by tuned limits that follow the cache sizes.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.target import Target
from ...dialects.types import BOOL, F32, bytes_of, count_of, dtype_of
from .roofline import private_cache_bytes, shared_cache_bytes

CHEAP = 10
"""Instructions that may be repeated for each use, to save a store and a load. Tuned."""
NEARLY_FREE = 2
"""Instructions that may be repeated for each element of a broadcast. Tuned."""
SAME_TRAFFIC = 1.3
"""Inputs of up to this many times a result's bytes count as no more: a bias or a mask beside a
tensor of its size passes, and a second such tensor does not.
"""
HALF_TRAFFIC = 1.9
"""A result of this many times its inputs' bytes counts as twice them, such as f32 made of bf16."""
MUCH_SMALLER = 4
"""A result of this many times its inputs' bytes may push out of a cache what would fit. Tuned."""
UNCACHED = 2
"""Of a tensor that is this many times the shared cache, most comes from memory."""


def is_worth_storing(
    value: SSAValue, instructions: int, read: int, is_broadcast: bool, target: Target
) -> bool:
    """Whether loading `value` beats computing it again, by `instructions`, from `read` bytes.

    `is_broadcast` says that one kernel uses each element many times.
    """
    # In a register, a bool is a mask as wide as the floats that it selects.
    own = count_of(value) * (F32 if dtype_of(value) is BOOL else dtype_of(value)).bytes
    if read > SAME_TRAFFIC * own:
        return True
    if is_broadcast:
        spills = 0 < MUCH_SMALLER * read <= own and bytes_of(value) > private_cache_bytes(target)
        return instructions > (CHEAP if spills else NEARLY_FREE)
    is_uncached = bytes_of(value) > UNCACHED * shared_cache_bytes(target)
    halves_traffic = is_uncached and HALF_TRAFFIC * read <= own
    return instructions > (2 * CHEAP if halves_traffic else CHEAP)
