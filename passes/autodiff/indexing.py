"""Gradients of gather and scatter."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import bound
from ...dialects.ten.indexing import Indexing
from ...dialects.types import I32, I64, dtype_of, shape_of
from .sweep import Backward, Cotangents, pullback


@pullback(ten.GatherOp)
def gather_pullback(b: Backward, op: ten.GatherOp, dy: SSAValue) -> Cotangents:
    """y = x[i]  =>  dx = zeros, with dy added at i"""
    dx = _scatter(b, op, "add", b.full_like(op.input, 0), dy)
    return dx, *[None] * len(op.indices)


@pullback(ten.ScatterOp)
def scatter_pullback(b: Backward, op: ten.ScatterOp, dy: SSAValue) -> Cotangents:
    """y = x with u combined into it at i  =>  du = dy[i], times the part that u had in y[i]"""
    rules = {"add": _add, "set": _set, "mul": _mul, "max": _extremum, "min": _extremum}
    dx, du = rules[op.kind.data](b, op, dy)
    return b.cast(dx, dtype_of(dy)), b.cast(du, dtype_of(dy)), *[None] * len(op.indices)


def _add(b: Backward, op: ten.ScatterOp, dy: SSAValue) -> tuple[SSAValue, SSAValue]:
    return dy, _gather(b, op, dy)


def _set(b: Backward, op: ten.ScatterOp, dy: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Of several updates of one element, only the last counts."""
    dx, du = _scatter(b, op, "set", dy, b.full_like(op.updates, 0)), _gather(b, op, dy)
    shape, batch = shape_of(op.indices[0]), len(op.batch_axes)
    if bound(math.prod(shape[batch:])) <= 1:
        return dx, du
    count = math.prod(shape)
    dtype = I32 if bound(count) <= I32.highest else I64
    numbers = b.reshape(b.iota([count], 0, dtype), shape)
    places = [shape_of(dy)[axis] for axis in (*op.batch_axes, *op.axes.data)]
    where = op.indices, range(batch, len(places)), range(batch), op.mode.data
    last = b.value(ten.ScatterOp("set", b.full(places, 0, dtype), numbers, *where))
    stays = b.apply("eq", b.value(ten.GatherOp(last, *where)), numbers)
    return dx, b.select(b.broadcast(stays, shape_of(du), range(len(shape))), du, 0)


def _mul(b: Backward, op: ten.ScatterOp, dy: SSAValue) -> tuple[SSAValue, SSAValue]:
    """An update's factor is the product of the others, with the zeros among them kept apart."""
    x, u, dy = b.widen(op.input), b.widen(op.updates), b.widen(dy)

    def over_others(kind: str, values: SSAValue) -> SSAValue:
        start = b.full_like(x, ten.identity(kind, dtype_of(x)))
        everyone = _gather(b, op, _scatter(b, op, kind, start, values))
        return b.apply("div" if kind == "mul" else "sub", everyone, values)

    is_zero = b.apply("eq", u, 0)
    zeros = over_others("add", b.cast(is_zero, dtype_of(u)))
    lone_zero = over_others("add", b.select(is_zero, u, 0))  # its value is 0, but not its gradient
    of_zeros = b.select(
        b.apply("eq", zeros, 1), lone_zero, b.cast(b.apply("eq", zeros, 0), dtype_of(u))
    )
    others = b.mul(over_others("mul", b.select(is_zero, 1, u)), of_zeros)
    return _scatter(b, op, "mul", dy, u), b.chain(_gather(b, op, b.chain(dy, x)), others)


def _extremum(b: Backward, op: ten.ScatterOp, dy: SSAValue) -> tuple[SSAValue, SSAValue]:
    """The old element and the updates that equal the result share dy equally."""
    wide = dtype_of(dy).accumulator
    x_ties = b.apply("eq", op.input, op.result)
    u_ties = b.apply("eq", op.updates, _gather(b, op, op.result))
    ties = _scatter(b, op, "add", b.cast(x_ties, wide), b.cast(u_ties, wide))
    shares = b.shares(b.widen(dy), ties)
    return b.select(x_ties, *shares), b.select(u_ties, *(_gather(b, op, x) for x in shares))


def _gather(b: Backward, like: Indexing, x: SSAValue) -> SSAValue:
    return b.value(ten.GatherOp(x, *_addresses(like)))


def _scatter(b: Backward, like: Indexing, kind: str, x: SSAValue, updates: SSAValue) -> SSAValue:
    return b.value(ten.ScatterOp(kind, x, updates, *_addresses(like)))


def _addresses(op: Indexing) -> tuple[Sequence[SSAValue], Sequence[int], Sequence[int], str]:
    return op.operands[-len(op.axes.data) :], op.axes.data, op.batch_axes, op.mode.data
