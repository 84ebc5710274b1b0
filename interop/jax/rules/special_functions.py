"""CHLO's functions that are compositions. Those of 16-bit floats compute in f32."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.ir import Operation, SSAValue

from ....dialects.ten import Builder, YieldOp
from ....dialects.ten.special import SPECIAL, Function, next_after, widened
from ....dialects.types import layout_of
from ....passes.editing import copy_body
from ..importer import rule


def _register(name: str, function: Function) -> None:
    rule(f"chlo.{name}", pointwise=True)(lambda b, op, x: function(b, x))


for _name, _function in SPECIAL.items():
    _register(_name, _function)
_register("square", widened(lambda b, x: b.mul(x, x)))
rule("chlo.next_after", pointwise=True)(lambda b, op, x, toward: next_after(b, x, toward))


def _series(name: str, b: Builder, op: Operation, *operands: SSAValue) -> SSAValue:
    """Traces one of the array functions that PyTorch's rules use too. Few programs need them."""
    from ....frontend.array import bessel, gamma
    from ....frontend.tracing import Trace, value_of

    scaled_i1 = partial(bessel.bessel_i, 1, scaled=True)
    function: Callable[..., Any] = scaled_i1 if name == "bessel_i1e" else getattr(gamma, name)
    with Trace(root=True) as trace:
        result = function(*(trace.argument(*layout_of(x)) for x in operands))
        trace.builder.insert(YieldOp(value_of(result)))
    for each in trace.block.ops:
        each.location = op.location
    return copy_body(b, trace.block, operands)[1][0]


for _name in ("lgamma", "digamma", "polygamma", "zeta", "bessel_i1e"):
    rule(f"chlo.{_name}", pointwise=True)(partial(_series, _name))
