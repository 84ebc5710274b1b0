"""The table's rules for making tensors, and for moving their elements."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ....dialects.sizes import bound, lowest, maximum, minimum, surely
from ....dialects.types import F64, I64
from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder
from ..tensors import is_dense
from .table import Unsupported, converted, element, in_memory_order, rule

# Making tensors


@rule("empty", "empty_like", "empty_strided", "new_empty_strided", "empty_permuted")
def _empty(out: torch.Tensor, *_: Any, **options: Any) -> Any:
    if out.numel() and not is_dense(out):
        raise Unsupported("with gaps or overlaps")
    return bl.zeros(out.shape, element(out.dtype))


@rule("full", "full_like", "fill", "scalar_tensor", takes_numbers=True)
def _full(out: torch.Tensor, *args: Any, **options: Any) -> Any:
    return bl.broadcast_to(converted(args[-1], element(out.dtype)), out.shape)


@rule("arange.start_step", takes_numbers=True)
def _arange(out: torch.Tensor, start: Any, end: Any, step: Any = 1, **options: Any) -> Any:
    dtype = F64 if out.is_floating_point() else I64
    steps = bl.arange(out.shape[0], dtype=dtype)
    if not isinstance(start, Tracer) and not isinstance(step, Tracer) and (start, step) == (0, 1):
        return steps
    return converted(start, dtype) + steps * converted(step, dtype)


@rule("prims::iota", takes_numbers=True)
def _iota(out: torch.Tensor, length: int, *, start: int, step: int, **options: Any) -> Any:
    return _arange(out, start, 0, step)


# Movement


@rule("alias", "clone", "detach", "lift_fresh_copy", "_to_copy")
@rule("prims::convert_element_type", "prims::copy_strided", "backlit::reordered")
def _same(out: torch.Tensor, x: Any, *_: Any, **options: Any) -> Any:
    return converted(x, element(out.dtype))


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(out: torch.Tensor, x: Any, *_: Any) -> Any:
    return bl.reshape(x, out.shape)


@rule("expand")
def _expand(out: torch.Tensor, x: Any, *_: Any, **options: Any) -> Any:
    return bl.broadcast_to(x, out.shape)


@rule("copy", "copy_.default")
def _copy(out: torch.Tensor, x: Any, source: Any, non_blocking: bool = False) -> Any:
    return bl.broadcast_to(_same(out, source), out.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(out: torch.Tensor, x: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    return Tracer(builder().broadcast(x.value, shape, axes))


@rule("permute")
def _permute(out: torch.Tensor, x: Any, order: Sequence[int]) -> Any:
    return bl.permute_dims(x, order) if x.ndim else x


@rule("flip")
def _flip(out: torch.Tensor, x: Any, dims: Sequence[int]) -> Any:
    return bl.flip(x, dims) if x.ndim else x


@rule("view.dtype")
def _bitcast(out: torch.Tensor, x: Any, dtype: torch.dtype) -> Any:
    if x.dtype.itemsize != dtype.itemsize or (x.dtype == bl.bool) != (dtype == torch.bool):
        raise Unsupported("to a type of another size, or to or from bool")
    return bl.bitcast(x, element(dtype))


def _along(x: Any, dim: int, entry: Any) -> tuple[Any, ...]:
    """The key that has `entry` on one axis."""
    return (*[slice(None)] * (dim % x.ndim), entry)


def _sliced(x: Any, dim: int, start: Any, count: int, step: Any) -> tuple[Any, ...]:
    """The key of `count` elements along an axis, from a start that may be traced."""
    length, start = x.shape[dim], 0 if start is None else start
    if isinstance(start, Tracer) or isinstance(step, Tracer) or lowest(start) < 0 <= bound(start):
        start = converted(start, I64)
        first = bl.maximum(bl.where(start < 0, start + length, start), 0)
        return _along(x, dim, first + bl.arange(count, dtype=bl.int64) * step)
    first = maximum(start + length, 0) if start < 0 else minimum(start, length)
    stop = first + (count - 1) * step + 1
    if count == 0 or (surely(first <= stop) and surely(stop <= length)):
        return _along(x, dim, slice(first, maximum(stop, first), step))
    return _along(x, dim, first + bl.arange(count) * step)  # only PyTorch's guards say that it fits


@rule("slice.Tensor", takes_numbers=True)
def _slice(out: torch.Tensor, x: Any, dim=0, start=None, end=None, step=1) -> Any:
    return x[_sliced(x, dim, start, out.shape[dim], step)]


@rule("slice_scatter", takes_numbers=True)
def _slice_scatter(
    out: torch.Tensor, x: Any, part: Any, dim=0, start=None, end=None, step=1
) -> Any:
    return x.at[_sliced(x, dim, start, part.shape[dim], step)].set(_same(out, part))


@rule("select.int", takes_numbers=True)
def _select(out: torch.Tensor, x: Any, dim: int, index: Any) -> Any:
    return x[_along(x, dim, converted(index, I64) if isinstance(index, Tracer) else index)]


@rule("select_scatter", takes_numbers=True)
def _select_scatter(out: torch.Tensor, x: Any, part: Any, dim: int, index: Any) -> Any:
    return _slice_scatter(out, x, bl.expand_dims(part, dim), dim, index)


@rule("split_with_sizes")
def _split(out: Any, x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    starts = accumulate((part.shape[dim] for part in out), initial=0)
    return [_slice(part, x, dim, start) for part, start in zip(out, starts)]


@rule("cat")
def _cat(out: torch.Tensor, parts: Sequence[Any], dim: int = 0) -> Any:
    parts = [bl.astype(x, element(out.dtype)) for x in parts if x.size]
    if not parts:
        return _empty(out)
    parts, (places, *_) = zip(*(in_memory_order(x, out) for x in parts))
    joined = bl.permute_dims(bl.concat(parts, places[dim]), places)
    # s + max(t - s, 0) is t only by PyTorch's guards.
    return joined if joined.shape == tuple(out.shape) else _slice(out, joined, dim)


@rule("constant_pad_nd")
def _pad(out: torch.Tensor, x: Any, pad: Sequence[int], value: float = 0) -> Any:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    value = converted(value, x.element)
    x = bl.pad(
        x, [(maximum(low, 0), maximum(high, 0)) for low, high in pairs], constant_values=value
    )
    return x[
        tuple(slice(first := maximum(-low, 0), first + n) for (low, _), n in zip(pairs, out.shape))
    ]


def _on_diagonal(count: int, offset: int) -> tuple[Any, ...]:
    """The key of a diagonal of the last two axes."""
    steps = bl.arange(count)
    return ..., steps + max(-offset, 0), steps + max(offset, 0)


@rule("diagonal")
def _diagonal(out: torch.Tensor, x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return bl.moveaxis(x, (dim1, dim2), (-2, -1))[_on_diagonal(out.shape[-1], offset)]


@rule("diagonal_scatter")
def _diagonal_scatter(out: torch.Tensor, x: Any, part: Any, offset=0, dim1=0, dim2=1) -> Any:
    place = bl.moveaxis(x, (dim1, dim2), (-2, -1)).at[_on_diagonal(part.shape[-1], offset)]
    return bl.moveaxis(place.set(_same(out, part)), (-2, -1), (dim1, dim2))


@rule("unfold")
def _unfold(out: torch.Tensor, x: Any, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return bl.broadcast_to(x, out.shape)
    dim %= x.ndim
    places = bl.arange(out.shape[dim])[:, None] * step + bl.arange(size)
    return bl.moveaxis(bl.take(x, places, dim), dim + 1, -1)
