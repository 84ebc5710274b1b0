"""The table's rules for the ops that address a tensor's memory, and not its axes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....frontend import api as bl
from ..nodes import Memory
from ..tensors import crossing_order, is_dense
from .table import Unsupported, converted, rule


def _window(x: Any, size: Sequence[int], stride: Sequence[int], offset: Any, base: Memory) -> Any:
    """The elements of `x` in the order of its memory, and where among them the view starts."""
    if offset is not None and base.offset is None:
        raise Unsupported("with an offset into an input's memory")
    start = 0 if offset is None else offset - base.offset
    end = start + sum((count - 1) * step for count, step in zip(size, stride))
    if not is_dense(base.like) or start < 0 or end >= x.size:
        raise Unsupported("of memory outside its operand")
    return bl.reshape(bl.permute_dims(x, crossing_order(base.like)), (x.size,)), start


@rule("as_strided")
def _as_strided(
    out: Tensor, x: Any, size: Any, stride: Any, storage_offset: Any = None, *, base: Memory
) -> Any:
    if not out.numel():
        return bl.zeros(out.shape, x.dtype)
    is_whole = storage_offset is None and base.like.is_contiguous() and x.size == out.numel()
    if is_whole and out.is_contiguous() and tuple(stride) == out.stride():
        return bl.reshape(x, out.shape)
    flat, start = _window(x, size, stride, storage_offset, base)
    if not any(step for count, step in zip(size, stride) if count > 1):
        return bl.broadcast_to(flat[start], out.shape)
    element = lambda *at: flat[sum((i * step for i, step in zip(at, stride) if step), start)]
    return bl.compute(tuple(size), element)


@rule("as_strided_scatter")
def _as_strided_scatter(
    out: Tensor, x: Any, part: Any, size: Any, stride: Any, offset: Any = None, *, base: Memory
) -> Any:
    if not part.size:
        return x
    if base.offset != 0 or not base.is_all:  # the result keeps the memory around its operand
        raise Unsupported("on an input, or on a part of a tensor")
    flat, start = _window(x, size, stride, offset, base)
    places = bl.full((), start, bl.int64)
    for count, step in zip(size, stride):
        places = places[..., None] + bl.arange(count, dtype=bl.int64) * step
    flat = flat.at[places].set(converted(part, x.element), mode="clamp")
    order = crossing_order(base.like)
    in_memory = bl.reshape(flat, [x.shape[axis] for axis in order])
    return bl.permute_dims(in_memory, [order.index(axis) for axis in range(x.ndim)])
