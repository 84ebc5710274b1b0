"""Gradients of the ops that move elements."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import maximum
from ...dialects.types import BOOL, shape_of
from .sweep import Backward, Cotangents, pullback


@pullback(ten.BroadcastOp)
def broadcast_pullback(b: Backward, op: ten.BroadcastOp, dy: SSAValue) -> Cotangents:
    """y = broadcast(x)  =>  dx = sum(dy) over the axes along which x repeats"""
    extents = dict(zip(op.axes.data, shape_of(op.input), strict=True))
    repeated = [axis for axis, extent in enumerate(shape_of(dy)) if extents.get(axis, 1) != extent]
    return (b.reshape(b.reduce("add", dy, repeated), shape_of(op.input)),)


@pullback(ten.ReshapeOp)
def reshape_pullback(b: Backward, op: ten.ReshapeOp, dy: SSAValue) -> Cotangents:
    """y = reshape(x)  =>  dx = reshape(dy)"""
    return (b.reshape(dy, shape_of(op.input)),)


@pullback(ten.PermuteOp)
def permute_pullback(b: Backward, op: ten.PermuteOp, dy: SSAValue) -> Cotangents:
    """y = permute(x, p)  =>  dx = permute(dy, inverse(p))"""
    return (b.permute(dy, ten.inverse_order(op.order.data)),)


@pullback(ten.ReverseOp)
def reverse_pullback(b: Backward, op: ten.ReverseOp, dy: SSAValue) -> Cotangents:
    """y = reverse(x)  =>  dx = reverse(dy)"""
    return (b.value(ten.ReverseOp(dy, op.axes.data)),)


@pullback(ten.SliceOp)
def slice_pullback(b: Backward, op: ten.SliceOp, dy: SSAValue) -> Cotangents:
    """y = x[start:stop:step]  =>  dx = dy, with zeros where the slice skipped"""
    return (b.spread(dy, shape_of(op.input), op.start.data, op.step.data),)


@pullback(ten.PadOp)
def pad_pullback(b: Backward, op: ten.PadOp, dy: SSAValue) -> Cotangents:
    """y = pad(x, v)  =>  dx = dy where x went, dv = the sum of dy elsewhere"""
    low, gaps, shape = op.low.data, op.interior.data, shape_of(op.input)
    dx = b.slice(dy, low, _ends(low, shape, gaps), [gap + 1 for gap in gaps])
    if not b.wants(op.value):
        return dx, None
    is_padding = b.pad(b.full(shape, False, BOOL), low, op.high.data, gaps, True)
    return dx, b.reduce("add", b.select(is_padding, dy, 0), range(len(shape)))


@pullback(ten.ConcatOp)
def concat_pullback(b: Backward, op: ten.ConcatOp, dy: SSAValue) -> Cotangents:
    """y = concat(x0, x1, ...)  =>  each dx is its slice of dy"""
    axis, stop = op.axis.data, list(shape_of(dy))
    start, pieces = [0] * len(stop), list[SSAValue | None]()
    for x in op.inputs:
        stop[axis] = start[axis] + shape_of(x)[axis]
        pieces.append(b.slice(dy, start, stop) if b.wants(x) else None)
        start[axis] = stop[axis]
    return pieces


@pullback(ten.BarrierOp)
def barrier_pullback(b: Backward, op: ten.BarrierOp, *dys: SSAValue | None) -> Cotangents:
    """ys = xs  =>  dxs = dys"""
    return dys


def _ends(starts: Sequence[int], counts: Sequence[int], gaps: Sequence[int]) -> list[int]:
    """On each axis, the position just past the last of `count` elements that are spaced out."""
    return [
        at + n + maximum(n - 1, 0) * gap for at, n, gap in zip(starts, counts, gaps, strict=True)
    ]
