"""Elementwise functions that are built from several ops, in float32 or wider, and rounded once."""

import math
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from ..dialects.ten import BitcastOp
from ..dialects.types import BY_NAME, F64
from .dtypes import element_type
from .elementwise import abs, atan2, exp, expm1, isinf, isnan, log, log1p, sqrt, where
from .promotion import align
from .tensor import ArrayLike, DTypeLike, Tensor
from .tracing import Tracer, builder, operand, staged, value_of

F = TypeVar("F", bound=Callable[..., Tensor])

_HUGE = 1e9  # beyond it, x * x + 1 rounds to x * x even in float64


def _widened(fn: F) -> F:
    """Gives `fn` promoted floats of at least 32 bits, and rounds its result to their own type."""

    @wraps(fn)
    def function(*arrays: ArrayLike) -> Tensor:
        values, dtype, weak = align(fn.__name__, arrays, floating=True)
        result = fn(*(Tracer(builder().cast(value, dtype.accumulator)) for value in values))
        return Tracer(builder().cast(value_of(result), dtype), weak)

    return cast(F, staged(function))


@_widened
def asin(x: ArrayLike, /) -> Tensor:
    """The inverse sine."""
    return atan2(x, sqrt((1 - x) * (1 + x)))


@_widened
def acos(x: ArrayLike, /) -> Tensor:
    """The inverse cosine."""
    return atan2(sqrt((1 - x) * (1 + x)), x)


@_widened
def atan(x: ArrayLike, /) -> Tensor:
    """The inverse tangent."""
    return atan2(x, 1)


@_widened
def sinh(x: ArrayLike, /) -> Tensor:
    """The hyperbolic sine."""
    up, down = expm1(0.5 * x), expm1(-0.5 * x)  # halved, so that only the result can overflow
    return (up - down) * (1 + 0.5 * (up + down))


@_widened
def cosh(x: ArrayLike, /) -> Tensor:
    """The hyperbolic cosine."""
    up, down = exp(0.5 * x), exp(-0.5 * x)
    return 0.5 * up * up + 0.5 * down * down


@_widened
def asinh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic sine."""
    size = where(x < 0, -x, x)
    moderate = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    result = where(size > _HUGE, log(size) + math.log(2), moderate)
    return where(x < 0, -result, result)


@_widened
def acosh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@_widened
def atanh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return 0.5 * (log1p(x) - log1p(-x))


def _logarithm(x: Tracer, base: int) -> Tensor:
    """In float64, so that a float32 power of `base` gives a whole number."""
    return log(Tracer(builder().cast(x.value, F64))) / math.log(base)


@_widened
def log2(x: ArrayLike, /) -> Tensor:
    """The logarithm to base 2."""
    return _logarithm(x, 2)


@_widened
def log10(x: ArrayLike, /) -> Tensor:
    """The logarithm to base 10."""
    return _logarithm(x, 10)


def _ordered(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """The larger and the smaller. Unlike max and min, a tie leaves each its own gradient."""
    first = x1 > x2
    return where(first, x1, x2), where(first, x2, x1)


@_widened
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    high, low = _ordered(x1, x2)
    return high + log1p(exp(where(isinf(low) & (low == high), 0, low - high)))


@_widened
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """sqrt(x1 ** 2 + x2 ** 2), without overflow."""
    high, low = _ordered(where(x1 < 0, -x1, x1), where(x2 < 0, -x2, x2))
    ratio = low / where(high == 0, 1, high)
    return where(isinf(x1) | isinf(x2), math.inf, abs(high) * sqrt(1 + ratio * ratio))


@staged
def bitcast(x: ArrayLike, dtype: DTypeLike, /) -> Tensor:
    """The same bits as another type of that width."""
    return Tracer(builder().value(BitcastOp(value_of(x), dtype=element_type(dtype))))


def _bits(x: Tracer) -> Tensor:
    return bitcast(Tracer(x.value), BY_NAME[f"i{x.element.bits}"])


@staged
def signbit(x: ArrayLike, /) -> Tensor:
    """Whether the sign bit is set, as it is in -0."""
    x = operand(x)
    return (_bits(x) if x.element.is_float else x) < 0


@_widened
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return where(signbit(x1) != signbit(x2), -x1, x1)


@staged
def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    values, dtype, weak = align("nextafter", (x1, x2), floating=True)
    x, toward = (Tracer(value) for value in values)
    start = Tracer(value_of(where(x == 0, copysign(x, toward), x)))
    outward = (x == 0) | ((toward > x) == (x > 0))
    moved = bitcast(where(outward, _bits(start) + 1, _bits(start) - 1), dtype)
    result = where(isnan(x) | isnan(toward), math.nan, where(x == toward, toward, moved))
    return Tracer(value_of(result), weak)
