"""Elementwise functions that are built from several ops, in float32 or wider, and rounded once."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from ...dialects.ten import BitcastOp
from ...dialects.ten.special import SPECIAL, next_after
from ...dialects.types import BY_NAME, F64
from ..dtypes import element_type
from ..eager import staged
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, operand, value_of
from .elementwise import Unary, abs, exp, isinf, log, log1p, named, sqrt, where
from .promotion import align

F = TypeVar("F", bound=Callable[..., Tensor])


def _widened(fn: F) -> F:
    """Gives `fn` promoted floats of at least 32 bits, and rounds its result to their own type."""

    @wraps(fn)
    def function(*arrays: ArrayLike) -> Tensor:
        values, dtype, weak = align(fn.__name__, arrays, floating=True, arithmetic=True)
        result = fn(*(Tracer(builder().cast(value, dtype.accumulator)) for value in values))
        return Tracer(builder().cast(value_of(result), dtype), weak)

    return cast(F, staged(function))


def in_float64(fn: F) -> F:
    """Like `_widened`, for a function whose terms cancel."""

    @wraps(fn)
    def function(*arrays: Tracer) -> Tensor:
        return fn(*(Tracer(builder().cast(x.value, F64)) for x in arrays))

    return cast(F, _widened(function))


def polynomial(x: Tensor, coefficients: Sequence[Any]) -> Tensor:
    """By Estrin's scheme, whose steps do not wait for one another. The constant comes first."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [low + x * high for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _composed(name: str, doc: str) -> Unary:
    def function(x: ArrayLike, /) -> Tensor:
        (value,), _, weak = align(name, [x], floating=True)
        return Tracer(SPECIAL[name](builder(), value), weak)

    return named(name, doc, function)


asin = _composed("asin", "The inverse sine.")
acos = _composed("acos", "The inverse cosine.")
atan = _composed("atan", "The inverse tangent.")
sinh = _composed("sinh", "The hyperbolic sine.")
cosh = _composed("cosh", "The hyperbolic cosine.")
asinh = _composed("asinh", "The inverse hyperbolic sine.")
acosh = _composed("acosh", "The inverse hyperbolic cosine.")
atanh = _composed("atanh", "The inverse hyperbolic tangent.")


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
    values, _, weak = align("nextafter", (x1, x2), floating=True)
    return Tracer(next_after(builder(), *values), weak)
