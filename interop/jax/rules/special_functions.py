"""CHLO's functions that are compositions. Those of 16-bit floats compute in f32."""

import math

from xdsl.ir import SSAValue

from ....dialects.ten import Builder
from ....dialects.ten.special import SPECIAL, Function, next_after, odd, widened
from ....dialects.types import F64, dtype_of
from ..importer import rule


def _inverse_erf(b: Builder, y: SSAValue) -> SSAValue:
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


def _register(name: str, function: Function) -> None:
    rule(f"chlo.{name}", pointwise=True)(lambda b, op, x: function(b, x))


for _name, _function in SPECIAL.items():
    _register(_name, _function)
_register("square", widened(lambda b, x: b.mul(x, x)))
_register("erf_inv", widened(_inverse_erf))
rule("chlo.next_after", pointwise=True)(lambda b, op, x, toward: next_after(b, x, toward))
