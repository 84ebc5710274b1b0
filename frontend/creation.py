"""Array functions that make arrays, and those about element types."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..dialects.types import BF16, BOOL, F32, F64, I32, I64, DType
from ..runtime.array import Array
from .dtypes import element_type, is_number, join, join_weak, number_type, to_numpy
from .elementwise import where
from .locations import error
from .promotion import broadcast, converted, fits, integer, operands, shape_of, sizes
from .tensor import ArrayLike, DTypeLike, Tensor
from .tracing import Symbolic, Tracer, builder, is_traced, is_tracing, operand, staged, value_of

ShapeLike = int | Sequence[int]


def asarray(obj: ArrayLike, /, dtype: DTypeLike = None) -> Tensor:
    """`obj` as an array. Python floats become float32, and integers int64."""
    if isinstance(obj, Array) and not is_tracing() and (dtype is None or obj.dtype == dtype):
        return obj  # pyright: ignore[reportReturnType]
    return _asarray(obj) if dtype is None else astype(obj, dtype)


@staged
def _asarray(obj: ArrayLike) -> Tensor:
    return Tracer(value_of(obj))


def from_dlpack(x: Any, /) -> Tensor:
    """A copy of another library's tensor in host memory."""
    return asarray(to_numpy(x))


@staged
def astype(x: ArrayLike, dtype: DTypeLike, /) -> Tensor:
    """Converts the elements. Integers wrap, and a float saturates on the way to an integer."""
    dtype = element_type(dtype)
    if isinstance(x, list | tuple):
        x = [astype(each, dtype) for each in x] if is_traced(x) else to_numpy(x, dtype)
    return Tracer(converted(x if is_number(x) else operand(x), dtype))


@staged
def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None) -> Tensor:
    """An array with `fill_value` everywhere, and by default its type."""
    shape, (value,) = sizes("full", shape), operands(fill_value)
    if broadcast([shape, shape_of(value)]) != shape:
        raise error(f"full cannot fill the shape {shape} with a value of shape {shape_of(value)}")
    dtype = element_type(result_type(value) if dtype is None else dtype)
    return Tracer(converted(value, dtype, shape))


def zeros(shape: ShapeLike, dtype: DTypeLike = None) -> Tensor:
    """An array of zeros, of float32 by default."""
    return full(shape, 0, F32 if dtype is None else dtype)


def ones(shape: ShapeLike, dtype: DTypeLike = None) -> Tensor:
    """An array of ones, of float32 by default."""
    return full(shape, 1, F32 if dtype is None else dtype)


def empty(shape: ShapeLike, dtype: DTypeLike = None) -> Tensor:
    """The same as `zeros`."""
    return zeros(shape, dtype)


def full_like(x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None) -> Tensor:
    """`full` with the shape of `x`, and by default its type."""
    x = x if isinstance(x, Tensor | Array | np.ndarray) else asarray(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: ArrayLike, /, dtype: DTypeLike = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its type."""
    return full_like(x, 0, dtype)


def ones_like(x: ArrayLike, /, dtype: DTypeLike = None) -> Tensor:
    """Ones with the shape of `x`, and by default its type."""
    return full_like(x, 1, dtype)


def empty_like(x: ArrayLike, /, dtype: DTypeLike = None) -> Tensor:
    """The same as `zeros_like`."""
    return zeros_like(x, dtype)


def positions(shape: Sequence[int], axis: int) -> Tracer:
    """Each element's index along `axis`, in 32 bits where that is plenty."""
    return Tracer(builder().iota(shape, axis, I32 if shape[axis] < 1 << 30 else I64))


@staged
def arange(
    start: float, /, stop: float | None = None, step: float = 1, dtype: DTypeLike = None
) -> Tensor:
    """`start`, `start + step` and so on, up to but without `stop`; int64 or float32 by default."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (
        float(n) if isinstance(n, float | np.floating) else integer("arange", n) for n in bounds
    )
    if stride == 0 or not math.isfinite(last - first + stride):
        raise error(f"arange cannot go from {first} to {last} in steps of {stride}")
    whole = isinstance(first + last + stride, int)
    count = max(-((first - last) // stride) if whole else math.ceil((last - first) / stride), 0)
    element = (I64 if whole else F32) if dtype is None else element_type(dtype)
    if count and not (fits(first, element) and fits(first + (count - 1) * stride, element)):
        raise error(f"arange from {first} to {last} does not fit in {element}")
    if (first, stride) == (0, 1):
        return Tracer(builder().iota([int(count)], 0, element))
    steps = Tracer(builder().iota([int(count)], 0, I64 if whole else F64))
    steps = steps if stride == 1 else steps * stride
    return astype(steps + first if first else steps, element)


@staged
def linspace(
    start: ArrayLike, stop: ArrayLike, /, num: int, dtype: DTypeLike = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced values, of float32 by default."""
    (num,) = sizes("linspace", num)
    first, last = astype(start, F64), astype(stop, F64)
    if first.shape or last.shape:
        raise error(f"linspace needs two scalars, but got shapes {first.shape} and {last.shape}")
    steps, intervals = arange(num, dtype=F64), max(num - bool(endpoint), 1)
    values = where(steps == intervals, last, first + steps * ((last - first) / intervals))
    return astype(values, result_type(start, stop, 0.0) if dtype is None else dtype)


def _diagonal_number(rows: int, columns: int) -> Tensor:
    return positions((rows, columns), 1) - positions((rows, columns), 0)


@staged
def eye(n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DTypeLike = None) -> Tensor:
    """Ones on diagonal `k`, which is above the main one if positive, and zeros elsewhere."""
    shape = sizes("eye", (n_rows, n_rows if n_cols is None else n_cols))
    return astype(_diagonal_number(*shape) == integer("eye", k), F32 if dtype is None else dtype)


def _triangle(name: str, x: ArrayLike, k: int, lower: bool) -> Tensor:
    x, k = operand(x), integer(name, k)
    if x.ndim < 2:
        raise error(f"{name} needs matrices, but got {x.type}")
    diagonal = _diagonal_number(*x.shape[-2:])
    return where(diagonal <= k if lower else diagonal >= k, x, False)


@staged
def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above diagonal `k`."""
    return _triangle("tril", x, k, lower=True)


@staged
def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below diagonal `k`."""
    return _triangle("triu", x, k, lower=False)


@staged
def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Coordinate arrays from vectors. "xy" swaps the first two axes, and "ij" does not."""
    vectors = [operand(x) for x in arrays]
    if indexing not in ("xy", "ij") or any(x.ndim != 1 for x in vectors):
        raise error('meshgrid needs vectors, and indexing="xy" or "ij"')
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(Tracer(builder().broadcast(x.value, shape, [a])) for x, a in zip(vectors, axes))


def _element_of(x: Any) -> DType:
    """The type of an array, or a type itself."""
    is_array = isinstance(x, Tensor | Array | np.ndarray | np.generic)
    if not is_array and (isinstance(x, list | tuple) or hasattr(type(x), "__dlpack__")):
        x, is_array = asarray(x), True
    return element_type(x.dtype if is_array else x)


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """The type that these arrays, types and Python numbers take together."""
    strong, weak = [], []
    for x in arrays_and_dtypes:
        if is_number(x):
            weak.append(number_type(x))
        elif isinstance(x, Symbolic) or (isinstance(x, Tracer) and x.weak):
            weak.append(element_type(x.dtype))
        else:
            strong.append(_element_of(x))
    return reduce(join_weak, weak, reduce(join, strong, BOOL)).numpy


def can_cast(from_: Any, to: DTypeLike, /) -> bool:
    """Whether promotion takes the first type to the second."""
    source, target = _element_of(from_), element_type(to)
    mixed = {source.kind, target.kind} == {"i", "u"}
    if mixed:
        return source.kind == "u" and source.bits < target.bits
    return join(source, target) is target


_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "integral" or "real floating", or of one in a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if isinstance(kind, str) and kind in _KINDS:
        return element_type(dtype).kind in _KINDS[kind]
    return element_type(dtype) is element_type(kind)


class _FloatInfo:
    def __init__(self, dtype: DType) -> None:
        if dtype is BF16:
            from ml_dtypes import finfo as limits
        else:
            limits = np.finfo
        info: Any = limits(dtype.numpy)
        self.dtype, self.bits, self.eps = dtype.numpy, dtype.bits, float(info.eps)
        self.min, self.max = float(info.min), float(info.max)
        self.smallest_normal = self.tiny = float(info.smallest_normal)


def finfo(type: Any, /) -> _FloatInfo:
    """The `bits`, `eps`, `min`, `max` and `smallest_normal` of a floating type."""
    if not (dtype := _element_of(type)).is_float:
        raise error(f"finfo needs a floating type, but got {dtype}", hint="use iinfo")
    return _FloatInfo(dtype)


def iinfo(type: Any, /) -> Any:
    """The `bits`, `min` and `max` of an integer type."""
    if not (dtype := _element_of(type)).is_integer:
        raise error(f"iinfo needs an integer type, but got {dtype}", hint="use finfo")
    return np.iinfo(dtype.numpy)
