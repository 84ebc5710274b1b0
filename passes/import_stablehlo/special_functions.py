"""CHLO's functions that are compositions. Those of 16-bit floats compute in f32."""

import math
from collections.abc import Callable

from xdsl.ir import Operation, SSAValue

from ...dialects.types import F64, dtype_of
from .elementwise import bitcast, integer_type
from .importer import Importer, rule

Function = Callable[[Importer, SSAValue], SSAValue]


def _function(name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        @rule(f"chlo.{name}", pointwise=True)
        def _(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
            return b.cast(function(b, b.cast(x, dtype_of(x).accumulator)), dtype_of(x))

        return function

    return register


def _odd(b: Importer, x: SSAValue, function: Callable[[SSAValue], SSAValue]) -> SSAValue:
    """An odd function from its right half. Unlike abs and sign, it has its slope at 0."""
    sign = b.select(b.apply("lt", x, 0), b.full_like(x, -1), 1)
    return b.mul(sign, function(b.mul(sign, x)))


def _other_side(b: Importer, x: SSAValue) -> SSAValue:
    """sqrt(1 - x^2), accurate near 1."""
    return b.apply("sqrt", b.mul(b.sub(1, x), b.add(1, x)))


_function("square")(lambda b, x: b.mul(x, x))
_function("asin")(lambda b, x: b.apply("atan2", x, _other_side(b, x)))
_function("acos")(lambda b, x: b.apply("atan2", _other_side(b, x), x))
_function("atan")(lambda b, x: b.apply("atan2", x, 1))


@_function("atanh")
def _atanh(b: Importer, x: SSAValue) -> SSAValue:
    return b.mul(0.5, b.sub(b.apply("log1p", x), b.apply("log1p", b.apply("neg", x))))


def _half_exp(b: Importer, x: SSAValue) -> SSAValue:
    """exp(x) / 2, finite wherever that is."""
    root = b.apply("exp", b.mul(0.5, x))
    return b.mul(b.mul(0.5, root), root)


@_function("cosh")
def _cosh(b: Importer, x: SSAValue) -> SSAValue:
    return b.add(_half_exp(b, x), _half_exp(b, b.apply("neg", x)))


@_function("sinh")
def _sinh(b: Importer, x: SSAValue) -> SSAValue:
    negated = b.apply("neg", x)
    near = b.mul(0.5, b.sub(b.apply("expm1", x), b.apply("expm1", negated)))
    far = b.sub(_half_exp(b, x), _half_exp(b, negated))
    return b.select(b.apply("lt", b.apply("abs", x), 1), near, far)


def _log_unless_huge(b: Importer, x: SSAValue, excess: SSAValue) -> SSAValue:
    """log(1 + excess), where 1 + excess nears 2 x before its terms overflow."""
    huge = b.add(b.apply("log", x), math.log(2))
    return b.select(b.apply("gt", x, 1e9), huge, b.apply("log1p", excess))


@_function("asinh")
def _asinh(b: Importer, x: SSAValue) -> SSAValue:
    def right_half(x: SSAValue) -> SSAValue:
        square = b.mul(x, x)
        excess = b.add(x, b.div(square, b.add(1, b.apply("sqrt", b.add(square, 1)))))
        return _log_unless_huge(b, x, excess)

    return _odd(b, x, right_half)


@_function("acosh")
def _acosh(b: Importer, x: SSAValue) -> SSAValue:
    less = b.sub(x, 1)
    root = b.mul(b.apply("sqrt", less), b.apply("sqrt", b.add(x, 1)))
    return _log_unless_huge(b, x, b.add(less, root))


@_function("erf_inv")
def _inverse_erf(b: Importer, y: SSAValue) -> SSAValue:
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

    return _odd(b, y, right_half)


@rule("chlo.next_after", pointwise=True)
def _next_after(b: Importer, op: Operation, x: SSAValue, toward: SSAValue) -> SSAValue:
    """One step in the bits: up where that leads away from zero."""
    dtype = integer_type(dtype_of(x).bits, signed=True)
    bits = bitcast(b, x, dtype)
    grows = b.apply("eq", b.apply("lt", x, toward), b.apply("gt", x, 0))
    stepped = b.select(grows, b.add(bits, 1), b.sub(bits, 1))
    least = b.apply("or", b.apply("and", bitcast(b, toward, dtype), dtype.lowest), 1)
    moved = bitcast(b, b.select(b.apply("eq", x, 0), least, stepped), dtype_of(x))
    has_nan = b.apply("or", b.apply("ne", x, x), b.apply("ne", toward, toward))
    return b.select(has_nan, math.nan, b.select(b.apply("eq", x, toward), toward, moved))
