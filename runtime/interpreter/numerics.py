"""Sums and contractions of NumPy arrays, with `ten`'s accumulation and rounding."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...dialects.ten import identity
from ...dialects.ten.elementwise import ordering_zeros
from ...dialects.types import DType, from_numpy

Array = NDArray[Any]
UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
MOST_TERMS = 128


def widened(x: Array) -> Array:
    """`x` in the type that it accumulates in."""
    return x.astype(from_numpy(x.dtype).accumulator.numpy, copy=False)


def rounded(x: Array, dtype: DType) -> Array:
    return np.asarray(x, dtype.accumulator.numpy).astype(dtype.numpy, copy=False)


def summing_type(kind: str, x: Array) -> np.dtype[Any]:
    """NumPy sums pairwise along one axis only, so floats are added in a wider type."""
    dtype = from_numpy(x.dtype)
    if kind == "add" and dtype.is_float:
        return np.dtype(np.longdouble if dtype.bytes == 8 else np.float64)
    return dtype.accumulator.numpy


def combined(kind: str, how: Callable[..., Array], *inputs: Array) -> Array:
    """`how(ufunc, *inputs)`, with the ufunc that combines elements by `kind`."""
    function = partial(how, UFUNCS[kind])
    return np.asarray((ordering_zeros(function) if kind in ("max", "min") else function)(*inputs))


def reduce(kind: str, x: Array, axes: Sequence[int]) -> Array:
    """Combines along `axes`. The result is left in the type that it was formed in."""
    wide = summing_type(kind, x)
    start = wide.type(identity(kind, from_numpy(x.dtype)))
    return combined(kind, lambda ufunc, x: ufunc.reduce(x, tuple(axes), wide, initial=start), x)


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with a long sum of floats taken pairwise. NumPy may add all its terms in order."""
    if a.shape[-1] <= MOST_TERMS or a.dtype.kind != "f":
        return a @ b
    half = a.shape[-1] // 2
    return matmul(a[..., :half], b[..., :half, :]) + matmul(a[..., half:], b[..., half:, :])


def contract(
    lhs: Array,
    rhs: Array,
    left: Sequence[Hashable],
    right: Sequence[Hashable],
    result: Sequence[Hashable],
) -> Array:
    """An einsum as one batched matmul. Each label stands in two or three of the terms."""
    sizes = dict(zip([*left, *right], lhs.shape + rhs.shape, strict=True))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    summed = [label for label in left if label not in result]

    def matrices(x: Array, labels: Sequence[Hashable], *groups: list[Hashable]) -> Array:
        order = [labels.index(label) for group in groups for label in group]
        return x.transpose(order).reshape([prod(sizes[each] for each in group) for group in groups])

    product = matmul(
        matrices(lhs, left, batch, rows, summed), matrices(rhs, right, batch, summed, columns)
    )
    labels = batch + rows + columns
    product = product.reshape([sizes[label] for label in labels])
    return product.transpose([labels.index(label) for label in result])
