"""Rewrites of the ops that move elements.

At its simplest a broadcast reads no axis of size 1, and comes after any other movement.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import surely
from ...dialects.ten.movement import Movement
from ...dialects.types import shape_of, strides_of
from ..editing import respecified
from .sweep import rewrite


@rewrite(ten.BroadcastOp, ten.ReshapeOp, ten.PermuteOp, ten.ReverseOp, ten.SliceOp)
def move_nothing(b: ten.Builder, op: Movement) -> SSAValue | None:
    """move(splat) -> splat;  a broadcast, reshape or slice to the same shape -> its operand"""
    if isinstance(source := op.input.owner, ten.ConstantOp) and source.is_splat:
        return b.value(ten.ConstantOp(source.value.data, op.result.type))
    reorders = isinstance(op, ten.PermuteOp | ten.ReverseOp)
    return op.input if not reorders and shape_of(op.input) == shape_of(op.result) else None


@rewrite(ten.BroadcastOp)
def compose_broadcasts(b: ten.Builder, op: ten.BroadcastOp) -> SSAValue | None:
    """broadcast(broadcast(x)) -> broadcast(x);  axes of size 1 are reshaped away"""
    x, axes, shape = op.input, op.axes.data, shape_of(op.result)
    if isinstance(inner := x.owner, ten.BroadcastOp):
        return b.broadcast(inner.input, shape, [axes[axis] for axis in inner.axes.data])
    kept = [axis for axis, extent in zip(axes, shape_of(x), strict=True) if extent != 1]
    if _without_ones(shape) == _without_ones(shape_of(x)):
        return b.reshape(x, shape)
    if len(kept) == len(axes):
        return None
    return b.broadcast(b.reshape(x, _without_ones(shape_of(x))), shape, kept)


@rewrite(ten.ReshapeOp)
def compose_reshapes(b: ten.Builder, op: ten.ReshapeOp) -> SSAValue | None:
    """reshape(reshape(x)) -> reshape(x);  reshape(broadcast(x)) -> broadcast(x) if x's axes stay"""
    inner, shape = op.input.owner, shape_of(op.result)
    if isinstance(inner, ten.ReshapeOp):
        return b.reshape(inner.input, shape)
    if not isinstance(inner, ten.BroadcastOp):
        return None
    places = {place: axis for axis, place in enumerate(zip(shape, strides_of(shape), strict=True))}
    old = list(zip(shape_of(op.input), strides_of(shape_of(op.input)), strict=True))
    if not all(old[axis] in places for axis in inner.axes.data):
        return None
    return b.broadcast(inner.input, shape, [places[old[axis]] for axis in inner.axes.data])


@rewrite(ten.PermuteOp)
def compose_permutes(b: ten.Builder, op: ten.PermuteOp) -> SSAValue | None:
    """A permute joins a permute, broadcast or contraction before it, or is only a reshape."""
    inner, order, shape = op.input.owner, op.order.data, shape_of(op.result)
    if isinstance(inner, ten.PermuteOp):
        return b.permute(inner.input, [inner.order.data[axis] for axis in order])
    moved = [axis for axis, extent in zip(order, shape, strict=True) if extent != 1]
    if moved == sorted(moved):
        return b.reshape(op.input, shape)
    if isinstance(inner, ten.BroadcastOp):
        axes = [order.index(axis) for axis in inner.axes.data]
        x = b.permute(inner.input, sorted(range(len(axes)), key=axes.__getitem__))
        return b.broadcast(x, shape, sorted(axes))
    if isinstance(inner, ten.ContractOp) and inner.result.has_one_use():
        left, right, result = inner.terms
        spec = f"{left},{right}->{''.join(result[axis] for axis in order)}"
        return b.value(respecified(inner, spec, inner.lhs, inner.rhs))
    return None


@rewrite(ten.ReverseOp)
def compose_reverses(b: ten.Builder, op: ten.ReverseOp) -> SSAValue | None:
    """reverse(reverse(x, p), q) -> reverse(x, p xor q)"""
    if isinstance(inner := op.input.owner, ten.ReverseOp):
        return b.value(ten.ReverseOp(inner.input, sorted({*inner.axes.data} ^ {*op.axes.data})))
    return op.input if all(shape_of(op.input)[axis] == 1 for axis in op.axes.data) else None


class _Run(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: int
    length: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + (self.length - 1) * self.step + 1


@rewrite(ten.SliceOp)
def compose_slices(b: ten.Builder, op: ten.SliceOp) -> SSAValue | None:
    """A slice looks through a slice or broadcast, and into a concat or pad where it fits inside."""
    inner, shape = op.input.owner, shape_of(op.result)
    runs = list(map(_Run, op.start.data, shape, op.step.data))
    if isinstance(inner, ten.SliceOp):
        outer = zip(inner.start.data, inner.step.data, runs, strict=True)
        runs = [_Run(start + r.start * step, r.length, r.step * step) for start, step, r in outer]
        return _slice_inside(b, inner.input, runs)
    if isinstance(inner, ten.BroadcastOp):
        x = _slice_inside(b, inner.input, [runs[axis] for axis in inner.axes.data])
        return x and b.broadcast(x, shape, inner.axes.data)
    if isinstance(inner, ten.PadOp) and not any(inner.interior.data):
        return _slice_inside(b, inner.input, runs, inner.low.data)
    if isinstance(inner, ten.ConcatOp):
        axis, offset = inner.axis.data, [0] * len(shape)
        for piece in inner.inputs:
            if (x := _slice_inside(b, piece, runs, offset)) is not None:
                return x
            offset[axis] += shape_of(piece)[axis]
    return None


def _slice_inside(
    b: ten.Builder, x: SSAValue, runs: Sequence[_Run], offsets: Sequence[int] = ()
) -> SSAValue | None:
    """None unless the runs, less the offsets, lie inside `x` in every call."""
    runs = [r._replace(start=r.start - at) for r, at in zip(runs, offsets or [0] * len(runs))]
    ends = ((r.start >= 0, r.start <= r.stop, r.stop <= n) for r, n in zip(runs, shape_of(x)))
    if not all(surely(each) for comparisons in ends for each in comparisons):
        return None
    return b.slice(x, [r.start for r in runs], [r.stop for r in runs], [r.step for r in runs])


@rewrite(ten.PadOp)
def pad_nothing(b: ten.Builder, op: ten.PadOp) -> SSAValue | None:
    """A pad that adds no element -> its operand;  a pad of no element -> a broadcast"""
    if shape_of(op.input) == shape_of(op.result):
        return op.input
    return b.broadcast(op.value, shape_of(op.result)) if 0 in shape_of(op.input) else None


@rewrite(ten.ConcatOp)
def concat_whole(b: ten.Builder, op: ten.ConcatOp) -> SSAValue | None:
    """Empty pieces go;  concat(x[:n], x[n:]) -> x"""
    axis = op.axis.data
    pieces = [x for x in op.inputs if shape_of(x)[axis]]
    if len(pieces) < max(len(op.inputs), 2):
        return b.concat(pieces, axis)
    first, offset = pieces[0].owner, 0
    if not isinstance(first, ten.SliceOp) or shape_of(first.input) != shape_of(op.result):
        return None
    for x in pieces:
        part = x.owner
        if not isinstance(part, ten.SliceOp) or part.input is not first.input:
            return None
        if part.start.data[axis] != offset or part.step.data[axis] != 1:
            return None
        offset += shape_of(x)[axis]
    return first.input


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [extent for extent in shape if extent != 1]
