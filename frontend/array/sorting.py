"""Sorting, by `ten.argsort` and a gather; and searching, by a binary search without branches."""

import math

import numpy as np

from ...dialects.sizes import bound, surely
from ...dialects.ten import ArgsortOp
from ...dialects.types import I32, I64
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, Tensor
from ..tracing import Tracer, builder, operand
from ..transforms.scan import scan
from .creation import astype, zeros
from .elementwise import equal, isnan, where
from .indexing import take, take_along_axis
from .manipulation import expand_dims
from .promotion import operands, shape_of
from .reductions import any as any_of
from .sizes import axis_of, extent

FEW_ENTRIES = 24
"""Comparing a value with so many entries of a table takes the time of a binary search."""


@staged
def argsort(
    x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The indices that sort `x` along `axis`. It is always stable, and NaN counts as largest."""
    x = operand(x)
    return Tracer(builder().value(ArgsortOp(x.value, axis_of("argsort", x, axis), descending)))


@staged
def sort(
    x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """`x` in the order of `argsort`."""
    x = operand(x)
    order = argsort(x, axis_of("sort", x, axis), descending=descending)
    return take_along_axis(x, order, axis, mode="clamp")


@staged
def top_k(x: ArrayLike, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along `axis` and their indices, largest first; or the smallest.

    Of equal elements the first comes first, and NaN counts as largest.
    """
    x = operand(x)
    axis, k = axis_of("top_k", x, axis), extent("top_k", k)
    if not (surely(k >= 0) and surely(k <= x.shape[axis])):
        hint = f"pass a k from 0 to {x.shape[axis]}"
        raise error(f"top_k got k = {k} for axis {axis} of {x.type}", hint=hint)
    order = Tracer(builder().value(ArgsortOp(x.value, axis, largest, k)))
    return take_along_axis(x, order, axis, mode="clamp"), order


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
    return astype(places(table if sorter is None else take(table, sorter), values, side), I64)


def places(table: Tensor, values: Tensor, side: str) -> Tensor:
    """How many entries of a sorted table are below each value, or on the "right", not above it.

    A table of several axes has a row for each row of `values`.
    """
    length = table.shape[-1]
    dtype = I32 if bound(length) < 1 << 30 else I64

    def passes(entry: Tensor, value: Tensor) -> Tensor:
        if side == "left":
            return (entry < value) | (isnan(value) & ~isnan(entry))
        return (entry <= value) | isnan(value)

    if bound(length) <= FEW_ENTRIES:
        entries = table if table.ndim == 1 else expand_dims(table, -2)
        return astype(passes(entries, expand_dims(values, -1)), dtype).sum(axis=-1, dtype=dtype)

    def advance(count: Tensor, step: Tensor) -> tuple[Tensor, None]:
        pick = take if table.ndim == 1 else take_along_axis
        entry = pick(table, count + (step - 1), -1, mode="clamp")
        return where(passes(entry, values), count + step, count), None

    # A step for all values at once overlaps their loads. In one value's search each load waits.
    steps = 1 << np.arange(bound(length).bit_length(), dtype=dtype.numpy)[::-1]
    count, _ = scan(advance, zeros(values.shape, dtype), steps)
    # Past its end the table repeats its last entry, so a value that passes that counts too many.
    return where(count < length, count, length)


@staged
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` occurs in `x2`."""
    values, table = operands(x1, x2)  # a number stays one, and so takes the other's type
    if not shape_of(table):
        found = equal(values, table)
    elif min(bound(operand(table).size), bound(math.prod(shape_of(values)))) <= FEW_ENTRIES:
        values = expand_dims(values, -1) if shape_of(values) else values
        found = any_of(equal(values, operand(table).flatten()), axis=-1)
    else:
        table = sort(operand(table).flatten())
        at = places(table, operand(values), "left")
        found = equal(take(table, at, mode="clamp"), values) & (at < table.size)
    return ~found if invert else found
