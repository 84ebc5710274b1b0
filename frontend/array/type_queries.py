"""The array functions that answer questions about element types."""

from functools import reduce
from typing import Any

import numpy as np

from ...dialects.sizes import varies
from ...dialects.types import BF16, BOOL, I64, DType
from ...runtime.array import Array
from ..dtypes import element_type, is_number, join, join_weak, number_type, to_numpy
from ..locations import error
from ..tensor import DTypeLike, Tensor
from ..tracing import Symbolic, Tracer, is_symbolic_number


def _element_of(x: Any) -> DType:
    """The type of an array, or a type itself."""
    is_array = isinstance(x, Tensor | Array | np.ndarray | np.generic)
    if not is_array and (isinstance(x, list | tuple) or hasattr(type(x), "__dlpack__")):
        x, is_array = to_numpy(x), True
    return element_type(x.dtype if is_array else x)


def result_type(*arrays_and_dtypes: Any) -> np.dtype[Any]:
    """The type that these arrays, types and Python numbers take together."""
    strong, weak = [], []
    for x in arrays_and_dtypes:
        if is_number(x):
            weak.append(number_type(x))
        elif is_symbolic_number(x):
            weak.append(I64 if varies(x) else BOOL)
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
