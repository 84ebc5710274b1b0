"""The table's rules for scatters that reduce, for masks, and for segments of varying length."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ....dialects.types import I64
from ....frontend import api as bl
from .indexing import scatter, with_axis
from .table import Unsupported, converted, rule, widened

_KINDS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_KINDS |= {"max": "max", "min": "min"}

Scatter = Callable[[str, Any, Any], Any]
"""Takes the kind, the tensor and the values, and knows where they go."""


def _identity(kind: str, x: Any) -> Any:
    """A scalar of the type of `x`."""
    ends = (-math.inf, math.inf) if x.element.is_float else (x.element.lowest, x.element.highest)
    return bl.full((), {"add": 0, "mul": 1, "max": ends[0], "min": ends[1]}[kind], x.dtype)


def _reduced(put: Scatter, x: Any, source: Any, reduce: str, include_self: bool) -> Any:
    """An element that nothing is sent to keeps its value."""
    kind = _KINDS[reduce]
    if x.dtype == bl.bool:
        kind = {"add": "max", "mul": "min"}.get(kind, kind)
    total = put(kind, x if include_self else put("set", x, _identity(kind, x)), source)
    if reduce != "mean":
        return total
    counts = put("add", bl.full(x.shape, int(include_self), bl.int32), bl.ones((), bl.int32))
    counts = bl.maximum(counts, 1)
    return (
        bl.astype(total, x.element.accumulator) / counts if x.element.is_float else total // counts
    )


@rule("scatter_reduce")
def _scatter_reduce(
    out: Tensor, x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self=True
) -> Any:
    put = lambda kind, x, values: scatter(kind, x, dim, index, values)
    return _reduced(put, x, source, reduce, include_self)


@rule("scatter.reduce", "scatter.value_reduce", takes_numbers=True)
def _scatter_combining(out: Tensor, *args: Any, reduce: str) -> Any:
    return scatter({"add": "add", "multiply": "mul"}[reduce], *args)


@rule("index_reduce")
def _index_reduce(
    out: Tensor, x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self=True
) -> Any:
    x = with_axis(x)
    key = (*[slice(None)] * (dim % x.ndim), bl.reshape(index, (index.size,)))
    put = lambda kind, x, values: bl._update_at(kind, x, key, values, "strict")
    return bl.reshape(_reduced(put, x, source, reduce, include_self), out.shape)


def _flat(x: Any) -> Any:
    return bl.reshape(x, (x.size,))


@rule("put")
def _put(out: Tensor, x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    place = _flat(x).at[_flat(index)]
    return bl.reshape((place.add if accumulate else place.set)(_flat(source)), out.shape)


# Masks


def _ranks(mask: Any) -> Any:
    """For each element of a flat mask, how many before it are true."""
    return bl.cumsum(mask, dtype=bl.int64) - mask


@rule("masked_scatter")
def _masked_scatter(out: Tensor, x: Any, mask: Any, source: Any) -> Any:
    """A source that is too short is an index out of range."""
    mask = _flat(bl.broadcast_to(mask, out.shape))
    source = _flat(source)
    if source.size:
        taken = bl.take(source, bl.where(mask, _ranks(mask), 0), mode="strict")
    else:
        taken = bl.take(bl.zeros(1, x.dtype), bl.astype(mask, bl.int32), mode="strict")
    return bl.where(bl.reshape(mask, out.shape), bl.reshape(taken, out.shape), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(out: Tensor, grad: Any, mask: Any, sizes: Sequence[int]) -> Any:
    mask, zeros = _flat(bl.broadcast_to(mask, grad.shape)), bl.zeros(out.numel(), grad.dtype)
    if zeros.size:
        zeros = zeros.at[bl.where(mask, _ranks(mask), -1)].set(_flat(grad), mode="drop")
    return bl.reshape(zeros, out.shape)


@rule("nonzero_static")
def _nonzero_static(out: Tensor, x: Any, *, size: int, fill_value: int = -1) -> Any:
    if not (out.numel() and x.size):
        return bl.full(out.shape, fill_value, bl.int64)
    mask, steps = _flat(x != 0), bl.arange(x.size, dtype=bl.int64)
    places = (
        bl.full(size, -1, bl.int64).at[bl.where(mask, _ranks(mask), -1)].set(steps, mode="drop")
    )
    along = [places // math.prod(x.shape[at + 1 :]) % x.shape[at] for at in range(x.ndim)]
    return bl.where(places[:, None] < 0, fill_value, bl.stack(along, axis=1))


# Segments


def segment_numbers(ends: Any, length: int) -> Any:
    """For each of `length` positions, how many segments have ended: `ends` ascend on the last axis.

    An end that is negative, or more than `length`, is an index out of range.
    """
    marks = scatter("add", bl.zeros((*ends.shape[:-1], length + 1), bl.int32), -1, ends, 1)
    return bl.cumsum(marks[..., :length], -1, dtype=bl.int32)


def _ends_of(lengths: Any, total: int) -> Any:
    """Out of range unless the lengths are not negative, and add up to `total`."""
    lengths = converted(lengths, I64)
    is_valid = (lengths >= 0) & (bl.sum(lengths, axis=-1, keepdims=True) == total)
    return bl.where(is_valid, bl.cumsum(lengths, -1), -1)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(out: Tensor, repeats: Any, *, output_size: int | None = None) -> Any:
    if output_size is None:
        raise Unsupported("without output_size")
    return segment_numbers(_ends_of(repeats, output_size), output_size)


class _Segments:
    """Of `data` along `axis`. What lies in no segment belongs to one more, which is dropped."""

    def __init__(self, data: Any, axis: int, lengths: Any, offsets: Any, checks: bool) -> None:
        self.axis = axis = axis % data.ndim
        length, trailing = data.shape[axis], (..., *[None] * (data.ndim - axis - 1))
        if offsets is None:
            ends = _ends_of(lengths, length) if checks else bl.cumsum(lengths, -1)
            numbers = segment_numbers(ends, length)
        else:
            lengths, numbers = bl.diff(offsets), segment_numbers(offsets, length) - 1
        self.lengths, self.count = lengths[trailing], lengths.shape[-1]
        numbers = bl.where(numbers < 0, self.count, numbers)
        self.numbers = bl.broadcast_to(numbers[trailing], data.shape)

    def reduce(self, kind: str, values: Any, initial: Any) -> Any:
        shape = [self.count + 1 if at == self.axis else n for at, n in enumerate(values.shape)]
        start = bl.full(shape, initial, values.dtype)
        total = scatter(kind, start, self.axis, self.numbers, values)
        return total[(*[slice(None)] * self.axis, slice(self.count))]

    def spread(self, values: Any) -> Any:
        """For each element, the value of its segment, or 0."""
        return bl.take_along_axis(values, self.numbers, self.axis, mode="drop")


@rule("segment_reduce")
def _segment_reduce(out: Tensor, data: Any, reduce: str, **options: Any) -> Any:
    get, kind, data = options.get, _KINDS[reduce], widened(data, out.dtype)
    segments = _Segments(data, get("axis", 0), get("lengths"), get("offsets"), not get("unsafe"))
    initial, lengths = get("initial"), segments.lengths
    total = segments.reduce(kind, data, _identity(kind, data) if initial is None else initial)
    if reduce == "mean":  # of nothing, it is the initial value or NaN
        return total / bl.maximum(lengths, 0 if initial is None else 1)
    return total


@rule("_segment_reduce_backward")
def _segment_reduce_backward(
    out: Tensor, grad: Any, result: Any, data: Any, reduce: str, **options: Any
) -> Any:
    grad, result, data = map(partial(widened, dtype=out.dtype), (grad, result, data))
    get, kind = options.get, _KINDS[reduce]
    if not (grad.size and data.size):
        return bl.zeros_like(data)
    segments = _Segments(data, get("axis", 0), get("lengths"), get("offsets"), False)
    count = lambda mask: segments.spread(segments.reduce("add", bl.astype(mask, data.dtype), 0))
    if kind == "add":
        return segments.spread(grad / segments.lengths if reduce == "mean" else grad)
    grad, result = segments.spread(grad), segments.spread(result)
    if kind != "mul":
        wins = (data == result) | bl.isnan(data)
        # PyTorch's kernel shares a gradient among ties only if it is positive.
        return bl.where(wins, bl.where(grad > 0, grad / count(wins), grad), 0)
    is_zero, is_nan, initial = data == 0, bl.isnan(data), get("initial")
    factors = bl.where(is_zero | is_nan, 1, data)
    others = segments.spread(segments.reduce("mul", factors, 1 if initial is None else initial))
    others = bl.where(count(is_nan) > is_nan, math.nan, others * (count(is_zero) <= is_zero))
    return grad * bl.where(is_zero | is_nan, others, result / data)
