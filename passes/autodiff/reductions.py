"""Gradients of reductions, running reductions and contractions."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.diagnostics import CompileError
from ...dialects.sizes import bound, minimum
from ...dialects.types import BY_NAME, dtype_of, shape_of
from .sweep import Backward, Cotangents, pullback


@pullback(ten.ContractOp)
def contract_pullback(b: Backward, op: ten.ContractOp, dy: SSAValue) -> Cotangents:
    """y = einsum("l,r->y", u, v)  =>  du = einsum("y,r->l", dy, v), dv = einsum("l,y->r", u, dy)"""
    left, right, result = op.terms
    dy, tf32 = b.cast(dy, dtype_of(op.lhs)), op.tf32 is not None
    du = dv = None
    if b.wants(op.rhs):
        dv = b.contract(f"{left},{result}->{right}", op.lhs, dy, tf32=tf32)
    if b.wants(op.lhs):
        du = b.contract(f"{result},{right}->{left}", dy, op.rhs, tf32=tf32)
    return du, dv


@pullback(ten.ReduceOp)
def reduce_pullback(b: Backward, op: ten.ReduceOp, dy: SSAValue) -> Cotangents:
    """sum: dx = dy;  product: dx = dy * the others;  max and min: the ties share dy equally"""
    x, axes = op.input, op.axes.data
    if op.kind.data == "add":
        return (b.restore(dy, axes, x),)
    if op.kind.data == "mul":
        others = product_of_others(b, b.widen(x), axes)
        return (b.cast(b.chain(b.restore(b.widen(dy), axes, x), others), dtype_of(x)),)
    is_tied = b.apply("eq", x, b.restore(op.result, axes, x))
    ties = b.reduce("add", b.cast(is_tied, dtype_of(x).accumulator), axes)
    shares = (b.restore(share, axes, x) for share in b.shares(b.widen(dy), ties))
    return (b.cast(b.select(is_tied, *shares), dtype_of(x)),)


@pullback(ten.CumulateOp)
def cumulate_pullback(b: Backward, op: ten.CumulateOp, dy: SSAValue) -> Cotangents:
    """Each dx[i] gathers dy[j] for j >= i, weighted by the derivative of y[j] by x[i]."""
    axis, ahead = op.axis.data, -1 if op.reverse else 1
    if op.kind.data == "add":
        return (b.value(ten.CumulateOp("add", dy, axis, reverse=not op.reverse)),)
    x, y, dy = b.widen(op.input), b.widen(op.result), b.widen(dy)
    if op.kind.data == "mul":
        # dx[i] = y[i - 1] s[i], where s[i] = dy[i] + x[i + 1] s[i + 1]: zeros need no division.
        later = _recurrence(b, dy, _shift(b, x, axis, -ahead, 0), axis, -ahead)
        return (b.cast(b.chain(later, _shift(b, y, axis, ahead, 1)), dtype_of(op.input)),)
    # Along a run of equal y, the elements that have tied so far share each dy.
    is_tied = b.apply("eq", x, y)
    continues = b.cast(b.apply("eq", y, _shift(b, y, axis, ahead, math.nan)), dtype_of(x))
    ties = _recurrence(b, b.cast(is_tied, dtype_of(x)), continues, axis, ahead)
    shares = b.chain(dy, b.div(1, b.apply("max", ties, 1)))
    later = _recurrence(
        b, shares, _shift(b, continues, axis, -ahead, 0), axis, -ahead, is_mask=True
    )
    return (b.cast(b.select(is_tied, later, 0), dtype_of(op.input)),)


@pullback(ten.AllReduceOp)
def all_reduce_pullback(b: Backward, op: ten.AllReduceOp, dy: SSAValue) -> Cotangents:
    """y = sum(x) over the ranks  =>  dx = sum(dy) over the ranks; tied ranks share that equally"""
    kind, wire = op.kind.data, op.wire.data if op.wire else None
    if kind == "first":
        hint = "stop the gradient here, or sum a tensor that is zero on the other ranks"
        raise CompileError(op, "a copy of the first rank's tensor has no gradient", hint=hint)
    total = b.value(ten.AllReduceOp(dy, "mean" if kind == "mean" else "sum", wire))
    if kind in ("sum", "mean"):
        return (total,)
    sent = b.cast(b.cast(op.input, BY_NAME[wire]), dtype_of(dy)) if wire else op.input
    is_tied = b.apply("eq", sent, op.result)
    ties = b.value(ten.AllReduceOp(b.cast(is_tied, dtype_of(dy)), "sum"))
    return (b.select(is_tied, *b.shares(total, ties)),)


@pullback(ten.AllGatherOp)
def all_gather_pullback(b: Backward, op: ten.AllGatherOp, dy: SSAValue) -> Cotangents:
    """y = all_gather(x)  =>  dx = this rank's share of mean(dy): the loss is the ranks' mean"""
    return (b.value(ten.ReduceScatterOp(dy, "mean", op.ranks.data, op.wire_name)),)


@pullback(ten.ReduceScatterOp)
def reduce_scatter_pullback(b: Backward, op: ten.ReduceScatterOp, dy: SSAValue) -> Cotangents:
    """y = this rank's share of x  =>  dx = all_gather(dy)"""
    return (b.value(ten.AllGatherOp(dy, shape_of(op.input), op.ranks.data, op.wire_name)),)


def product_of_others(b: Backward, x: SSAValue, axes: Sequence[int]) -> SSAValue:
    """For each element, the product along `axes` of all but itself: those before, times after."""
    shape = shape_of(x)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order, last = [*kept, *axes], len(kept)
    moved = b.permute(x, order)
    rows = b.reshape(moved, [*shape_of(moved)[:last], math.prod(shape_of(moved)[last:])])
    before = b.value(ten.CumulateOp("mul", _shift(b, rows, last, 1, 1), last))
    after = b.value(ten.CumulateOp("mul", _shift(b, rows, last, -1, 1), last, reverse=True))
    others = b.reshape(b.mul(before, after), shape_of(moved))
    return b.permute(others, ten.inverse_order(order))


def _shift(b: Backward, x: SSAValue, axis: int, distance: int, fill: float) -> SSAValue:
    """y[i] = x[i - distance], or `fill` past an end."""
    stop = list(shape_of(x))
    start, low, high = ([0] * len(stop) for _ in range(3))
    amount = minimum(abs(distance), stop[axis])
    if distance > 0:
        low[axis], stop[axis] = amount, stop[axis] - amount
    else:
        start[axis] = high[axis] = amount
    return b.pad(b.slice(x, start, stop), low, high, value=fill)


def _recurrence(
    b: Backward, s: SSAValue, a: SSAValue, axis: int, step: int, is_mask: bool = False
) -> SSAValue:
    """Solves r[i] = s[i] + a[i] r[i - step] by doubling the step. A mask's 0 stops even inf."""
    while abs(step) < bound(shape_of(s)[axis]):
        earlier = _shift(b, s, axis, step, 0)
        s = b.add(s, b.chain(a, earlier) if is_mask else b.chain(earlier, a))
        a = b.mul(a, _shift(b, a, axis, step, 0))
        step *= 2
    return s
