"""Sorting and searching, as fixed sequences of comparisons: a bitonic sort, a binary search."""

import numpy as np

from ...dialects.types import I32, I64
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, Tensor
from ..tracing import operand
from ..transforms.differentiate import stop_gradient
from ..transforms.scan import scan
from .creation import astype, positions, zeros
from .elementwise import equal, isnan, minimum, where
from .indexing import take, take_along_axis
from .manipulation import expand_dims, moveaxis
from .promotion import operands, shape_of
from .reductions import any as any_of
from .sizes import axis_of


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    """a < b, with NaN after everything else."""
    return (a < b) | (isnan(b) & ~isnan(a))


@staged
def argsort(
    x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`. It is always stable, and NaN counts as largest.

    This is a bitonic network: in each round, element `i` is compared with element `i ^ mask`.
    """
    x = operand(x)
    axis = axis_of("argsort", x, axis)
    keys = moveaxis(stop_gradient(x), axis, -1)
    length = keys.shape[-1]
    masks = [
        mask
        for level in range(max(length - 1, 0).bit_length())
        for mask in ((2 << level) - 1, *(1 << bit for bit in reversed(range(level))))
    ]

    def exchange(pair: tuple[Tensor, Tensor], mask: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        key, index = pair
        here = positions([length], 0)
        there = where(here ^ mask < length, here ^ mask, here)
        other_key, other_index = (take(each, there, axis=-1, mode="clamp") for each in pair)
        a, b = (other_key, key) if descending else (key, other_key)
        first = _precedes(a, b) | (~_precedes(b, a) & (index < other_index))
        stays = first == (here < there)
        return (where(stays, key, other_key), where(stays, index, other_index)), None

    order = positions(keys.shape, keys.ndim - 1)
    if masks:
        (_, order), _ = scan(exchange, (keys, order), np.array(masks, order.dtype))
    return moveaxis(astype(order, I64), -1, axis)


@staged
def sort(
    x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` in the order of `argsort`."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis, mode="clamp")


@staged
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: str = "left", sorter: ArrayLike = None
) -> Tensor:
    """For each element of `x2`, the first (or the last) place where it fits into sorted `x1`."""
    table, values = operand(x1), operand(x2)
    if table.ndim != 1 or side not in ("left", "right"):
        raise error(
            f"searchsorted got {table.type} and {side=}",
            hint='pass a vector, and "left" or "right"',
        )
    if sorter is not None:
        table = take(table, sorter)
    count = zeros(values.shape, I32 if table.size < 1 << 30 else I64)
    for bit in reversed(range(table.size.bit_length())):
        trial = minimum(count + (1 << bit), table.size)
        last = take(table, trial - 1, mode="clamp")
        passed = _precedes(last, values) if side == "left" else ~_precedes(values, last)
        count = where(passed, trial, count)
    return astype(count, I64)


@staged
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` occurs in `x2`."""
    values, table = operands(x1, x2)  # a number stays one, and so takes the other's type
    values = expand_dims(values, -1) if shape_of(values) else values
    equals = equal(values, operand(table).flatten() if shape_of(table) else table)
    found = any_of(equals, axis=-1) if equals.ndim else equals
    return ~found if invert else found
