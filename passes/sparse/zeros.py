"""Carries the zeros of a sparse tensor forward, through its users.

S * D  ->  sparse(s * D at the entries)          sum(S)  ->  sum(s)
f(S)   ->  sparse(f(s)),  where f(0) = 0         S @ D   ->  sum by rows(s * D at the columns)
"""

from __future__ import annotations

import math
import string
from collections.abc import Collection, Sequence

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, sparse, ten
from ...dialects.interfaces import Linear, has_trait
from ...dialects.sparse.ops import to_front
from ...dialects.types import BOOL, I64, dtype_of, shape_of
from ..editing import body_ops, replace, respecified, splat_of, users
from .blocks import block_of
from .entries import FEWER, FEWER_DOTS, Layout, Listed, OfPattern, Scattered, other_axes


def is_pinned(value: SSAValue) -> bool:
    """Whether a gradient is asked for by all of its elements, so that its users must read it."""
    return any(isinstance(op, grad.OfOp) and value in op.wrt for op in users(value))


def carry_zeros(block: Block, scatters: Collection[Operation]) -> None:
    """Starts from each `sparse.matrix`, and from `scatters`."""
    known: dict[SSAValue, Scattered] = {}
    for op in body_ops(block):
        b, found = ten.Builder(op), None
        if isinstance(op, sparse.MatrixOp) and not op.dense:
            batch = len(op.whole_axes)
            layout = (*[None] * batch, 0, 1)
            found = Scattered(to_front(b, op.input, batch), OfPattern(op.pattern), layout)
        elif isinstance(op, ten.ScatterOp) and op in scatters:
            entries, layout = Listed(op), Listed.layout_of(op)
            values = b.reshape(op.updates, entries.shape_at(op.result, layout))
            found = Scattered(values, entries, layout)
            for coordinate in range(len(entries.extents)):  # here, before all that will use them
                entries.index(b, coordinate)
        elif not known.keys().isdisjoint(op.operands):
            made = _rewritten(b, op, [known.get(x) for x in op.operands])
            if isinstance(made, Scattered):
                kind = "max" if dtype_of(made.values) is BOOL else "add"
                found, shape = made, shape_of(op.results[0])
                made = made.entries.combine(b, kind, made.values, made.layout, shape)
            if made is not None:
                replace(op, [made])
                known |= {made: found} if found and not is_pinned(made) else {}
            continue
        if found and not is_pinned(op.results[0]):
            known[op.results[0]] = found


def ends_sparse(op: Operation) -> bool:
    """Whether `op` adds a few values into zeros, and only products and sums come of that."""
    if not isinstance(op, ten.ScatterOp) or op.kind.data != "add" or splat_of(op.input) != 0:
        return False
    layout = Listed.layout_of(op)
    if not Listed(op).is_fewer(
        layout, FEWER_DOTS if layout.count(None) < len(layout) - 1 else FEWER
    ):
        return False
    members, pending, has_product = set[SSAValue]([op.result]), set(users(op.result)), False
    user: Operation | None = op
    while pending and (user := user.next_op) is not None:
        if user not in pending:
            continue
        pending.remove(user)
        is_sparse = [x in members for x in user.operands]
        if isinstance(user, ten.ContractOp) and not all(is_sparse):
            has_product = True
        elif isinstance(user, ten.PermuteOp) or _keeps_zeros(user, is_sparse, is_distinct=False):
            members.add(user.results[0])
            pending.update(users(user.results[0]))
        elif not (isinstance(user, ten.ReduceOp) and user.kind.data == "add"):
            return False
    return has_product


def _keeps_zeros(op: Operation, is_sparse: Sequence[bool], is_distinct: bool) -> bool:
    """Whether an elementwise op gives 0 where the operands that `is_sparse` marks are absent.

    Unless the entries are distinct, it must also be linear in those.
    """
    if not isinstance(op, ten.Elementwise):
        return False
    is_zero = [own or splat_of(x) == 0 for x, own in zip(op.operands, is_sparse)]
    if isinstance(op, ten.MulOp | ten.ChainOp | ten.AndOp):
        return is_distinct or not all(is_sparse)
    if isinstance(op, ten.DivOp):
        return is_sparse[0] and dtype_of(op.result).is_float and (is_distinct or not is_sparse[1])
    if isinstance(op, ten.SelectOp):
        return is_zero[2] and (is_zero[1] or is_sparse[0])
    if not is_distinct:
        is_float_cast = isinstance(op, ten.CastOp) and dtype_of(op.result).is_float
        is_linear = has_trait(op, Linear) or (is_float_cast and dtype_of(op.operands[0]).is_float)
        return is_linear and all(is_zero)
    numbers = [0 if own else splat_of(x) for x, own in zip(op.operands, is_sparse)]
    if None in numbers:
        return False
    elements = [np.array([n], dtype_of(x).numpy) for n, x in zip(numbers, op.operands)]
    return not op.evaluate(elements, dtype_of(op.operands[-1]), dtype_of(op.result)).any()


def _rewritten(
    b: ten.Builder, op: Operation, operands: Sequence[Scattered | None]
) -> Scattered | SSAValue | None:
    first = next(filter(None, operands))
    match op:
        case ten.Elementwise():
            return _elementwise(b, op, operands, first)
        case ten.PermuteOp():
            rest = other_axes(first.layout)
            order = [0, *(1 + rest.index(axis) for axis in op.order.data if axis in rest)]
            layout = tuple(first.layout[axis] for axis in op.order.data)
            return Scattered(b.permute(first.values, order), first.entries, layout)
        case ten.BroadcastOp():
            return _broadcast(b, op, first)
        case ten.ReduceOp():
            return _reduce(b, op, first)
        case ten.ContractOp():
            return _contract(b, op, operands.index(first), first)
        case ten.SliceOp() | ten.GatherOp() if not any(operands[1:]):
            return block_of(b, op, first)
        case _:
            return None


def _elementwise(
    b: ten.Builder, op: ten.Elementwise, operands: Sequence[Scattered | None], first: Scattered
) -> Scattered | None:
    alike = [each if each and each[1:] == first[1:] else None for each in operands]
    if not _keeps_zeros(op, [each is not None for each in alike], first.entries.is_distinct):
        return None
    values = [
        own.values if own else first.entries.read(b, x, first.layout)
        for x, own in zip(op.operands, alike)
    ]
    result = b.value(type(op)(*values, dtype=dtype_of(op.result)))
    for other in operands if isinstance(op, ten.MulOp) else ():
        if other and other not in alike:  # what the other pattern lacks is an exact zero too
            ones, shape = b.full(shape_of(other.values), 1, BOOL), shape_of(op.result)
            is_present = other.entries.combine(b, "max", ones, other.layout, shape)
            result = b.select(first.entries.read(b, is_present, first.layout), result, 0)
    return first._replace(values=result)


def _broadcast(b: ten.Builder, op: ten.BroadcastOp, x: Scattered) -> Scattered | None:
    shape, places = shape_of(op.result), dict(zip(op.axes.data, x.layout))
    if any(n != shape[axis] for n, axis in zip(shape_of(op.input), op.axes.data)):
        return None
    layout = tuple(map(places.get, range(len(shape))))
    axes = [0, *(1 + n for n, axis in enumerate(other_axes(layout)) if axis in places)]
    values = b.broadcast(x.values, x.entries.shape_at(op.result, layout), axes)
    return Scattered(values, x.entries, layout)


def _combined(
    b: ten.Builder, x: Scattered, values: SSAValue, layout: Layout, result: SSAValue
) -> Scattered | SSAValue:
    """The sum of `values` over the entries that differ only in coordinates which `layout` lacks."""
    if set(layout) >= set(x.layout) - {None}:
        return Scattered(b.cast(values, dtype_of(result)), x.entries, layout)
    return b.cast(x.entries.combine(b, "add", values, layout, shape_of(result)), dtype_of(result))


def _reduce(b: ten.Builder, op: ten.ReduceOp, x: Scattered) -> Scattered | SSAValue | None:
    kind, axes, dtype = op.kind.data, op.axes.data, dtype_of(op.input)
    layout = tuple(each for axis, each in enumerate(x.layout) if axis not in axes)
    inner = [1 + n for n, axis in enumerate(other_axes(x.layout)) if axis in axes]
    if kind == "add":
        sums = b.reduce(kind, b.cast(x.values, dtype.accumulator), inner)
        return _combined(b, x, sums, layout, op.result)
    if kind not in ("max", "min") or inner or not x.entries.is_distinct:
        return None
    # A row that is not full has zeros too, which count among the ties of its gradient.
    shape, length = shape_of(op.result), math.prod(shape_of(op.input)[axis] for axis in axes)
    extreme = x.entries.combine(b, kind, x.values, layout, shape)
    present = x.entries.combine(b, "add", b.full(shape_of(x.values), 1, I64), layout, shape)
    return b.select(b.apply("lt", present, length), b.apply(kind, extreme, 0), extreme)


def _contract(b: ten.Builder, op: ten.ContractOp, side: int, x: Scattered) -> Scattered | SSAValue:
    *terms, result = op.terms
    own, other, dense = terms[side], terms[1 - side], op.operands[1 - side]
    coordinates = {letter: each for letter, each in zip(own, x.layout) if each is not None}
    entry = next(letter for letter in "e" + string.ascii_letters if letter not in op.spec.data)

    def at_entries(term: str) -> str:
        return entry + "".join(letter for letter in term if letter not in coordinates)

    if coordinates.keys() & set(other):
        dense = x.entries.read(b, dense, tuple(map(coordinates.get, other)))
        other = at_entries(other)
    spec, wide = f"{at_entries(own)},{other}->", dtype_of(op.lhs).accumulator
    if not coordinates.keys() & set(result):
        values = x.entries.masked(b, x.values), x.entries.masked(b, dense)
        return b.value(respecified(op, spec + result, *values))
    values = b.value(respecified(op, spec + at_entries(result), x.values, dense, dtype=wide))
    return _combined(b, x, values, tuple(map(coordinates.get, result)), op.result)
