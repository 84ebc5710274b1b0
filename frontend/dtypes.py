"""Element types as users spell them, and the type that mixed operands take."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dialects.types import (
    BF16,
    BOOL,
    BY_NAME,
    BY_NUMPY_NAME,
    F32,
    F64,
    I64,
    U64,
    DType,
    from_numpy,
)
from ..runtime import dlpack
from ..runtime.array import Array
from ..runtime.targets import host_device
from .locations import error
from .tensor import DTypeLike

_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}
_DEFAULTS = {bool: BOOL, int: I64, float: F32}


def element_type(dtype: DTypeLike) -> DType:
    """Python's `bool`, `int` and `float` stand for bool, int64 and float32."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in _DEFAULTS:
        return _DEFAULTS[dtype]
    if isinstance(dtype, str) and dtype == BF16.numpy_name:
        return BF16
    try:
        if dtype is not None:
            return from_numpy(dtype := np.dtype(dtype))
    except (KeyError, TypeError, ValueError):
        pass
    raise error(f"backlit has no element type {dtype}", hint=f"use {', '.join(BY_NUMPY_NAME)}")


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number. NumPy's float64 is a subclass of float, but is none."""
    return isinstance(x, int | float) and not isinstance(x, np.generic)


def number_type(x: bool | int | float) -> DType:
    """The type that holds a Python number exactly."""
    if isinstance(x, bool | float):
        return BOOL if isinstance(x, bool) else F64
    if not I64.lowest <= x <= U64.highest:
        raise error(f"an integer of {x.bit_length()} bits does not fit in 64", hint="use a float")
    return I64 if x <= I64.highest else U64


def to_numpy(x: Any, dtype: DType | None = None) -> NDArray[Any]:
    """A concrete array. Python floats become float32, unless `dtype` is another float."""
    if isinstance(x, np.ndarray | np.generic | Array):
        array = np.asarray(x)
    elif hasattr(x, "__dlpack__"):
        try:
            array = np.asarray(dlpack.receive(x, host_device()))
        except (BufferError, RuntimeError) as failure:
            raise error(f"cannot read this {type(x).__name__}: {failure}") from None
    elif isinstance(x, list | tuple | range | int | float) or hasattr(x, "__array__"):
        try:
            array = np.asarray(x)
        except ValueError:
            raise error("the rows of this nested list differ in length") from None
        is_widened = array.dtype == np.float64 and array.size and _holds_only(x, _is_integer)
        if is_widened and not (dtype and dtype.is_float):  # NumPy does so from 2 ** 63 up
            if array.min() < 0:
                raise error("no integer type holds all of this list", hint="ask for a float type")
            array = np.array(x, np.uint64)
        elif array.dtype == np.float64 and dtype is None and _holds_only(x, is_number):
            array = array.astype(np.float32)
    else:
        raise error(
            f"expected an array or a number, but got {'None' if x is None else type(x).__name__}",
            hint="to apply a function to each leaf of a tree, use bl.tree.map",
        )
    native = element_type(
        array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype
    )
    return array.astype(native.numpy, copy=False)


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer)


def _holds_only(x: Any, wanted: Callable[[Any], bool]) -> bool:
    if isinstance(x, list | tuple):
        return all(_holds_only(each, wanted) for each in x)
    return wanted(x)


def join(a: DType, b: DType) -> DType:
    """The type of `a + b`. A float keeps its width beside any integer, as in PyTorch and JAX."""
    if a is b:
        return a
    if _RANK[a.kind] != _RANK[b.kind]:
        return max(a, b, key=lambda each: _RANK[each.kind])
    if a.kind == b.kind:
        return F32 if a.bytes == b.bytes else max(a, b, key=lambda each: each.bytes)
    signed, unsigned = (a, b) if a.kind == "i" else (b, a)
    if unsigned is U64:
        raise error(f"no integer type holds both {a} and {b}", hint="convert one with bl.astype")
    return BY_NAME[f"i{max(signed.bits, 2 * unsigned.bits)}"]


def join_weak(strong: DType, weak: DType) -> DType:
    """The type of an array of `strong` beside a Python number that `weak` holds."""
    if _RANK[weak.kind] <= _RANK[strong.kind]:
        return strong
    return F32 if weak.is_float else weak
