"""The op, its gradient, and its Python function."""

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

import backlit as bl
from backlit.dialects.base import require
from backlit.dialects.extension import ExtensionOp
from backlit.dialects.ten import Builder
from backlit.dialects.types import dtype_of
from backlit.frontend.eager import staged
from backlit.frontend.tracing import Tracer, builder, value_of
from backlit.passes.autodiff import Backward, Cotangents, pullback


@irdl_op_definition
class SoftplusOp(ExtensionOp):
    """log(1 + exp(x)), without overflow."""

    name = "smooth.softplus"
    input = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$input"
    PRINTS_OPERAND_TYPES = False

    def __init__(self, input: SSAValue) -> None:
        self.setup([input], [input.type])
        self.verify_()

    def verify_(self) -> None:
        require(dtype_of(self.input).is_float, f"needs floats, but has {self.input.type}")
        self.expect(self.input.type)

    def expand(self, b: Builder, x: SSAValue) -> list[SSAValue]:
        """max(x, 0) + log1p(exp(-|x|))"""
        small = b.apply("exp", b.apply("neg", b.apply("abs", x)))
        return [b.add(b.apply("max", x, 0), b.apply("log1p", small))]


@pullback(SoftplusOp)
def softplus_pullback(b: Backward, op: SoftplusOp, dy: SSAValue) -> Cotangents:
    """y = softplus(x)  =>  dx = dy * sigmoid(x)"""
    return (b.chain(dy, b.apply("sigmoid", op.input)),)


@staged
def softplus(x: bl.ArrayLike) -> bl.Tensor:
    """The op as an array function, inside `jit` and outside it."""
    return Tracer(builder().value(SoftplusOp(value_of(x))))


Smooth = Dialect("smooth", [SoftplusOp])
