"""The table's rules for `embedding_bag`: a gather of rows that is scattered into their bags."""

import math
from typing import Any

from torch import Tensor

from ....frontend import api as bl
from .indexing import scatter
from .scattering import segment_numbers
from .table import Unsupported, rule, widened

_SUM, _MEAN, _MAX = range(3)


def _bag_numbers(indices: Any, offsets: Any) -> Any:
    """For each index. Offsets that do not ascend from 0 are out of range."""
    starts = bl.diff(offsets, prepend=bl.zeros(1, offsets.dtype))
    is_valid = bl.where(bl.arange(offsets.size) == 0, starts == 0, starts >= 0)
    return segment_numbers(bl.where(is_valid, offsets, -1), indices.size) - 1


def _fitted(x: Any, like: Tensor) -> Any:
    """A vector for the backward pass, in the length that this device's kernel gives it."""
    return bl.pad(x[: like.shape[0]], [(0, max(like.shape[0] - x.size, 0))])


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    out: Any,
    table: Any,
    indices: Any,
    offsets: Any,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Any = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> Any:
    shape, count = out[0].shape, out[0].shape[0]
    if not (out[0].numel() and indices.size):
        return [bl.zeros(each.shape) for each in out]
    numbers = _bag_numbers(indices, offsets)
    bags = bl.where(indices == padding, count, numbers)  # one past the last bag is dropped
    sizes = bl.zeros(count, bl.int32).at[bags].add(1, mode="drop")
    rows = widened(bl.take(table, indices, 0, mode="strict"), out[0].dtype)
    if mode == _MAX:
        places = _first_largest(rows, bags, count)
        result = bl.take_along_axis(rows, places, 0, mode="drop")
        winners = bl.take(indices, places, mode="drop")
    else:
        rows = rows if weights is None else rows * weights[:, None]
        result = bl.zeros(shape, rows.dtype).at[bags].add(rows, mode="drop")
        result = result / bl.maximum(sizes, 1)[:, None] if mode == _MEAN else result
        winners = _fitted(sizes, out[3])
    return result, _fitted(numbers, out[1]), _fitted(sizes, out[2]), winners


def _first_largest(rows: Any, bags: Any, count: int) -> Any:
    """For each bag and column, a row's number; in an empty bag, one out of range.

    A NaN stands only if it comes first, since no comparison with it holds.
    """
    total, shape = rows.shape[0], (count, rows.shape[1])
    steps = bl.arange(total, dtype=bl.int32)
    first = bl.full(count, total, bl.int32).at[bags].min(steps, mode="drop")
    for_nan = bl.where(bl.take(first, bags, mode="clamp") == steps, math.inf, -math.inf)
    keys = bl.where(bl.isnan(rows), for_nan[:, None], rows)
    best = bl.full(shape, -math.inf, keys.dtype).at[bags].max(keys, mode="drop")
    places = bl.where(keys == bl.take(best, bags, 0, mode="clamp"), steps[:, None], total)
    return bl.full(shape, total, bl.int32).at[bags].min(places, mode="drop")


@rule("_embedding_bag_backward")
def _table_gradient(
    out: Tensor, grad: Any, indices: Any, offsets: Any, _: Any, sizes: Any, winners: Any, *rest: Any
) -> Any:
    _, scale_grad_by_freq, mode, _, weights, *padding = rest
    if scale_grad_by_freq:  # PyTorch's kernels for the CPU and the GPU disagree on it
        raise Unsupported("with scale_grad_by_freq")
    grad, sizes = widened(grad, out.dtype), sizes[: grad.shape[0], None]
    zeros = bl.zeros(out.shape, grad.dtype)
    if not (grad.size and indices.size):
        return zeros
    if mode == _MAX:
        return scatter("add", zeros, 0, winners, bl.where(sizes > 0, grad, 0))
    grad = grad / bl.maximum(sizes, 1) if mode == _MEAN else grad
    rows = bl.take(grad, _bag_numbers(indices, offsets), 0, mode="drop")
    rows = rows if weights is None else rows * weights[:, None]
    indices = bl.where(indices == padding[0], -1, indices) if padding else indices
    return zeros.at[indices].add(rows, mode="drop")


@rule("_embedding_bag_per_sample_weights_backward")
def _weights_gradient(
    out: Tensor, grad: Any, table: Any, indices: Any, offsets: Any, _: Any, mode: int, padding=-1
) -> Any:
    if not (grad.size and indices.size):
        return bl.zeros(out.shape)
    grad = bl.take(widened(grad, out.dtype), _bag_numbers(indices, offsets), 0, mode="drop")
    products = bl.sum(grad * bl.take(table, indices, 0, mode="clamp"), axis=1)
    return bl.where(indices == padding, 0, products)
