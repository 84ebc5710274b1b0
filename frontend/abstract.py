"""`ShapeDtypeStruct`: an array of which only the shape and the type are known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .dtypes import element_type
from .locations import error
from .tensor import DTypeLike


class ShapeDtypeStruct:
    """Stands for an array in `.compile`, `shard` and an optimizer's `init`, and takes no memory."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        extents = tuple(shape) if isinstance(shape, Iterable) else None
        if extents is None or not all(isinstance(n, Integral) and int(n) >= 0 for n in extents):
            hint = "for an axis that varies, give any of its sizes, and name it in dynamic_axes"
            raise error(f"a shape is a tuple of integers from 0 up, not {shape!r}", hint=hint)
        self.shape: tuple[int, ...] = tuple(map(int, extents))
        self.dtype: np.dtype[Any] = element_type(dtype).numpy

    def __repr__(self) -> str:
        return f"ShapeDtypeStruct({self.shape}, {self.dtype.name})"

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, ShapeDtypeStruct)
        return is_alike and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def placeholder(leaf: Any) -> Any:
    """For a `ShapeDtypeStruct`, an array like it whose elements are all one zero in memory."""
    if not isinstance(leaf, ShapeDtypeStruct):
        return leaf
    if leaf.nbytes > np.iinfo(np.intp).max:
        raise error(f"{leaf} has more bytes than there are addresses", hint="check its shape")
    return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
