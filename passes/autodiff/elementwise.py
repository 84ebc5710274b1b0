"""Gradients of the elementwise ops.

Every rule gives exactly zero where the incoming gradient is zero, so that an infinite or NaN
derivative in the branch that a `select` did not take does no harm.
"""

import math
from collections.abc import Callable

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import dtype_of
from .sweep import Backward, Cotangents, pullback


def derivatives(op_type: type[ten.Elementwise], *partials: Callable[..., SSAValue]) -> None:
    """Registers dx = dy * partial(b, *operands, result) for each operand, in f32 at least."""

    @pullback(op_type)
    def rule(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
        wide, *values = (b.widen(each) for each in (dy, *op.inputs, op.result))
        return [
            b.cast(b.chain(wide, partial(b, *values)), dtype_of(dy)) if b.wants(x) else None
            for x, partial in zip(op.inputs, partials, strict=True)
        ]


def _bell(b: Backward, x: SSAValue, sign: int) -> SSAValue:
    return b.mul(b.apply("exp", b.apply("neg", b.mul(x, x))), sign * 2 / math.sqrt(math.pi))


def _over_square_sum(b: Backward, top: SSAValue, x: SSAValue, y: SSAValue) -> SSAValue:
    return b.apply("chain", top, b.div(1, b.add(b.mul(x, x), b.mul(y, y))))


def _power_by_exponent(b: Backward, x: SSAValue, p: SSAValue, y: SSAValue) -> SSAValue:
    is_flat = b.apply("and", b.apply("eq", x, 0), b.apply("ge", p, 0))
    return b.mul(y, b.apply("log", b.select(is_flat, 1, x)))


derivatives(ten.AbsOp, lambda b, x, y: b.apply("sign", x))
derivatives(ten.SqrtOp, lambda b, x, y: b.div(0.5, y))
derivatives(ten.RsqrtOp, lambda b, x, y: b.mul(b.mul(y, -0.5), b.mul(y, y)))
derivatives(ten.CbrtOp, lambda b, x, y: b.div(1 / 3, b.mul(y, y)))
derivatives(ten.Expm1Op, lambda b, x, y: b.apply("exp", x))
derivatives(ten.LogOp, lambda b, x, y: b.div(1, x))
derivatives(ten.Log1pOp, lambda b, x, y: b.div(1, b.add(x, 1)))
derivatives(ten.SinOp, lambda b, x, y: b.apply("cos", x))
derivatives(ten.CosOp, lambda b, x, y: b.apply("neg", b.apply("sin", x)))
derivatives(ten.TanOp, lambda b, x, y: b.add(b.mul(y, y), 1))
derivatives(ten.TanhOp, lambda b, x, y: b.sub(1, b.mul(y, y)))
derivatives(ten.SigmoidOp, lambda b, x, y: b.mul(y, b.sub(1, y)))
derivatives(ten.ErfOp, lambda b, x, y: _bell(b, x, 1))
derivatives(ten.ErfcOp, lambda b, x, y: _bell(b, x, -1))
derivatives(
    ten.RemOp,
    lambda b, x, d, y: b.full_like(x, 1),
    lambda b, x, d, y: b.apply("round", b.div(b.sub(y, x), d)),
)
derivatives(
    ten.PowOp,
    lambda b, x, p, y: b.apply("chain", p, b.apply("pow", x, b.sub(p, 1))),
    _power_by_exponent,
)
derivatives(
    ten.Atan2Op,
    lambda b, s, c, y: _over_square_sum(b, c, s, c),
    lambda b, s, c, y: _over_square_sum(b, b.apply("neg", s), s, c),
)


@pullback(ten.BitcastOp)
def bitcast_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """dx = 0, unless the bitcast changes nothing"""
    return (dy if dtype_of(op.inputs[0]) is dtype_of(dy) else None,)


@pullback(ten.CastOp)
def cast_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = cast(x)  =>  dx = cast(dy)"""
    return (b.cast(dy, dtype_of(op.inputs[0])),)


@pullback(ten.NegOp)
def neg_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = -x  =>  dx = -dy"""
    return (b.apply("neg", dy),)


@pullback(ten.ExpOp)
def exp_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = exp(x)  =>  dx = dy y"""
    return (b.chain(dy, op.result),)


@pullback(ten.AddOp)
def add_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = u + v  =>  du = dv = dy"""
    return dy, dy


@pullback(ten.SubOp)
def sub_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = u - v  =>  du = dy, dv = -dy"""
    return dy, b.apply("neg", dy) if b.wants(op.inputs[1]) else None


@pullback(ten.MulOp)
def mul_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = u v  =>  du = dy v, dv = dy u"""
    u, v = op.inputs
    if u is v:
        return (du := b.chain(dy, v)), du
    return b.chain(dy, v) if b.wants(u) else None, b.chain(dy, u) if b.wants(v) else None


@pullback(ten.ChainOp)
def chain_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = g x  =>  dg = dy x, dx = dy g, which is zero if either factor is"""
    g, x = op.inputs
    product = b.chain(dy, g)
    # Only a NaN is replaced: elsewhere the product keeps its derivatives.
    is_masked = b.apply("and", b.apply("eq", g, 0), b.apply("ne", product, product))
    return b.chain(dy, x), b.select(is_masked, 0, product)


@pullback(ten.DivOp)
def div_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = u / v  =>  du = dy / v, dv = -du y"""
    v, dtype = op.inputs[1], dtype_of(dy)
    du = b.chain(b.widen(dy), b.div(1, b.widen(v)))
    if not b.wants(v):
        return b.cast(du, dtype), None
    return b.cast(du, dtype), b.cast(b.apply("neg", b.chain(du, b.widen(op.result))), dtype)


@pullback(ten.MaxOp, ten.MinOp)
def extremum_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = max(u, v)  =>  dy goes to the larger, and half of it to each in a tie"""
    u, v = op.inputs
    loses = "lt" if isinstance(op, ten.MaxOp) else "gt"
    share = b.select(b.apply("eq", u, v), b.mul(dy, 0.5), dy)
    return b.select(b.apply(loses, u, v), 0, share), b.select(b.apply(loses, v, u), 0, share)


@pullback(ten.SelectOp)
def select_pullback(b: Backward, op: ten.Elementwise, dy: SSAValue) -> Cotangents:
    """y = select(c, u, v)  =>  du = select(c, dy, 0), dv = select(c, 0, dy)"""
    condition, u, v = op.inputs
    du = b.select(condition, dy, 0) if b.wants(u) else None
    return None, du, b.select(condition, 0, dy) if b.wants(v) else None
