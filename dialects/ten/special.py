"""Elementwise functions that are compositions of ops, for the array library and for importers."""

import math
from collections.abc import Callable

from xdsl.ir import SSAValue

from ..types import BY_NAME, F64, dtype_of
from .builder import Builder
from .elementwise import BitcastOp

Function = Callable[[Builder, SSAValue], SSAValue]

SPECIAL: dict[str, Function] = {}
"""The functions of one float, by name."""

_HUGE = 1e9  # beyond it, x * x + 1 rounds to x * x even in f64


def widened(function: Function) -> Function:
    """`function`, computed in f32 or wider and rounded once."""
    return lambda b, x: b.cast(function(b, b.cast(x, dtype_of(x).accumulator)), dtype_of(x))


def _special(function: Function) -> Function:
    SPECIAL[function.__name__.removeprefix("_")] = widened(function)
    return function


def odd(b: Builder, x: SSAValue, right_half: Callable[[SSAValue], SSAValue]) -> SSAValue:
    """An odd function from its right half. Unlike abs and sign, it has its slope at 0."""
    sign = b.select(b.apply("lt", x, 0), b.full_like(x, -1), 1)
    return b.mul(sign, right_half(b.mul(sign, x)))


def _other_side(b: Builder, x: SSAValue) -> SSAValue:
    """sqrt(1 - x^2), accurate near 1."""
    return b.apply("sqrt", b.mul(b.sub(1, x), b.add(1, x)))


@_special
def _asin(b: Builder, x: SSAValue) -> SSAValue:
    return b.apply("atan2", x, _other_side(b, x))


@_special
def _acos(b: Builder, x: SSAValue) -> SSAValue:
    return b.apply("atan2", _other_side(b, x), x)


@_special
def _atan(b: Builder, x: SSAValue) -> SSAValue:
    return b.apply("atan2", x, 1)


@_special
def _sinh(b: Builder, x: SSAValue) -> SSAValue:
    """From halves of x, so that only the result can overflow."""
    up, down = (b.apply("expm1", b.mul(half, x)) for half in (0.5, -0.5))
    return b.mul(b.sub(up, down), b.add(1, b.mul(0.5, b.add(up, down))))


@_special
def _cosh(b: Builder, x: SSAValue) -> SSAValue:
    up, down = (b.apply("exp", b.mul(half, x)) for half in (0.5, -0.5))
    return b.add(b.mul(b.mul(0.5, up), up), b.mul(b.mul(0.5, down), down))


def _log_unless_huge(b: Builder, x: SSAValue, excess: SSAValue) -> SSAValue:
    """log(1 + excess), where 1 + excess nears 2 x before its terms overflow."""
    huge = b.add(b.apply("log", x), math.log(2))
    return b.select(b.apply("gt", x, _HUGE), huge, b.apply("log1p", excess))


@_special
def _asinh(b: Builder, x: SSAValue) -> SSAValue:
    def right_half(x: SSAValue) -> SSAValue:
        root = b.apply("sqrt", b.add(b.mul(x, x), 1))
        return _log_unless_huge(b, x, b.mul(x, b.add(1, b.div(x, b.add(1, root)))))

    return odd(b, x, right_half)


@_special
def _acosh(b: Builder, x: SSAValue) -> SSAValue:
    less = b.sub(x, 1)
    root = b.mul(b.apply("sqrt", less), b.apply("sqrt", b.add(x, 1)))
    return _log_unless_huge(b, x, b.add(less, root))


@_special
def _atanh(b: Builder, x: SSAValue) -> SSAValue:
    return b.mul(0.5, b.sub(b.apply("log1p", x), b.apply("log1p", b.apply("neg", x))))


@_special
def _erf_inv(b: Builder, y: SSAValue) -> SSAValue:
    """Winitzki's approximation, good to 2e-3, and then Halley's method on erf(x) = y."""

    def right_half(y: SSAValue) -> SSAValue:
        rest, slope, a = b.sub(1, y), math.sqrt(math.pi) / 2, 0.147
        log = b.apply("log", b.mul(rest, b.add(1, y)))
        middle = b.add(2 / (math.pi * a), b.mul(0.5, log))
        root = b.apply("sqrt", b.sub(b.mul(middle, middle), b.div(log, a)))
        x = b.select(b.apply("lt", y, 0.1), b.mul(slope, y), b.apply("sqrt", b.sub(root, middle)))
        for _ in range(3 if dtype_of(y) is F64 else 2):
            near, far = b.sub(b.apply("erf", x), y), b.sub(rest, b.apply("erfc", x))
            miss = b.select(b.apply("lt", y, 0.5), near, far)
            step = b.mul(b.mul(miss, slope), b.apply("exp", b.mul(x, x)))
            x = b.sub(x, b.div(step, b.add(1, b.mul(x, step))))
        return b.select(b.apply("eq", y, 1), math.inf, x)

    return odd(b, y, right_half)


def next_after(b: Builder, x: SSAValue, toward: SSAValue) -> SSAValue:
    """One step in the bits: up where that leads away from zero."""
    dtype = BY_NAME[f"i{dtype_of(x).bits}"]
    bits, other = (b.value(BitcastOp(each, dtype=dtype)) for each in (x, toward))
    grows = b.apply("eq", b.apply("lt", x, toward), b.apply("gt", x, 0))
    stepped = b.select(grows, b.add(bits, 1), b.sub(bits, 1))
    least = b.apply("or", b.apply("and", other, dtype.lowest), 1)
    moved = b.value(BitcastOp(b.select(b.apply("eq", x, 0), least, stepped), dtype=dtype_of(x)))
    has_nan = b.apply("or", b.apply("ne", x, x), b.apply("ne", toward, toward))
    return b.select(has_nan, math.nan, b.select(b.apply("eq", x, toward), toward, moved))
