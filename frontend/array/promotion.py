"""Type promotion and broadcasting: brings operands to one element type and one shape."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.sizes import varies
from ...dialects.types import BOOL, F32, F64, DType, Shape, tensor
from ..dtypes import is_number, join, join_weak, number_type
from ..locations import error, size_error
from ..tensor import ArrayLike
from ..tracing import Tracer, builder, cast, operand

Operand = Tracer | bool | int | float


def operands(*arrays: ArrayLike) -> list[Operand]:
    """Traces the arrays, and keeps Python numbers as they are.

    Beside an array of floats a NumPy float64 scalar is a Python number too, so that
    `x / np.sqrt(d)` does not make a model float64.
    """
    found: list[Any] = [x if is_number(x) or type(x) is np.float64 else operand(x) for x in arrays]
    if any(type(x) is np.float64 for x in found):
        weak = any(isinstance(x, Tracer) and not x.weak and x.element.is_float for x in found)
        return [x if type(x) is not np.float64 else float(x) if weak else operand(x) for x in found]
    return found


def is_weak(x: Operand) -> bool:
    return not isinstance(x, Tracer) or x.weak


def element_of(x: Operand) -> DType:
    if isinstance(x, Tracer):
        return x.element
    return F64 if isinstance(x, int) and x.bit_length() > 64 else number_type(x)


def shape_of(x: Operand) -> Shape:
    return x.shape if isinstance(x, Tracer) else ()


def described(*arrays: Operand) -> str:
    return " and ".join(x.type if isinstance(x, Tracer) else repr(x) for x in arrays)


def common_type(arrays: Sequence[Operand], keep_weak: bool = False) -> DType:
    """The promoted type. That of Python floats alone is float32, or float64 with `keep_weak`."""
    strong = [x.element for x in arrays if isinstance(x, Tracer) and not x.weak]
    if len(strong) == len(arrays):
        return reduce(join, strong)
    weak = [element_of(x) for x in arrays if is_weak(x)]
    dtype = reduce(join_weak, weak, reduce(join, strong) if strong else weak[0])
    if strong or not dtype.is_float:
        return dtype
    return F64 if keep_weak else F32


def common_shape(name: str, arrays: Sequence[Operand]) -> Shape:
    shapes = [shape_of(x) for x in arrays]
    if (shape := broadcast(shapes)) is None:
        problem = f"{name} cannot broadcast {described(*arrays)} together"
        hint = "counted from the last axis, their sizes must be equal or 1"
        if varying := [n for each in shapes for n in each if varies(n)]:
            hint += " in every call; cut a longer table to a size, as in table[: x.shape[1]]"
            raise size_error(problem, varying, hint=hint)
        raise error(problem, hint=hint)
    return shape


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that all of `shapes` broadcast to, if there is one."""
    result = max(shapes, key=len, default=())
    for shape in shapes:
        if shape and shape != result:
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                return None
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def fits(x: Any, dtype: DType) -> bool:
    """Whether a Python integer is a value of `dtype`. Anything else is."""
    return not (isinstance(x, int) and dtype.is_integer) or dtype.lowest <= x <= dtype.highest


def converted(x: Operand, dtype: DType, shape: Shape | None = None) -> SSAValue:
    """`x` as a value of `dtype`, broadcast to `shape`."""
    b = builder()
    if isinstance(x, Tracer):
        value = cast(x, dtype)
        return value if shape is None else b.broadcast(value, shape)
    if not fits(x, dtype):
        raise error(
            f"{x} is no value of {tensor((), dtype)}", hint="widen the array with bl.astype"
        )
    if isinstance(x, float) and dtype.is_integer:
        return b.cast(b.full(shape or (), x, F64), dtype)
    return b.full(shape or (), x, dtype)


class Aligned(NamedTuple):
    values: list[SSAValue]
    dtype: DType
    """Of the result. The values may be wider."""
    weak: bool


def rounds_early(x: Operand, dtype: DType) -> bool:
    """Whether `dtype` is a 16-bit float, and `x` a number or integer scalar it may not hold."""
    if dtype.accumulator is dtype:
        return False
    if isinstance(x, Tracer):
        return x.element is not BOOL and (x.weak or (x.element.is_integer and not x.shape))
    with np.errstate(over="ignore"):
        return 2**128 < abs(x) < math.inf or float(dtype.numpy.type(float(x))) != x


def align(
    name: str, arrays: Sequence[ArrayLike], floating: bool = False, arithmetic: bool = False
) -> Aligned:
    """The operands with one type and shape. With `floating`, integers become floats.

    For `arithmetic`, 16-bit floats beside a number that they do not hold become float32, so that
    only the result is rounded: in float16, 60000 * 1e-8 is not 60000 * 0.
    """
    found = operands(*arrays)
    dtype, weak = common_type(found, keep_weak=True), all(map(is_weak, found))
    if floating and not dtype.is_float:
        dtype = F64 if weak else F32
    shape = common_shape(name, found)
    wide = F32 if arithmetic and any(rounds_early(x, dtype) for x in found) else dtype
    return Aligned([converted(x, wide, shape) for x in found], dtype, weak)
