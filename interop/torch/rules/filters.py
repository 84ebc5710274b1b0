"""The table's rules for antialiased resizing, adaptive max pooling and `fold`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ....frontend import api as bl
from ....nn.resampling import FILTERS, antialiased, in_cheapest_order, resampled
from .indexing import scatter
from .table import Unsupported, rule, widened


def _resize(mode: str, out: Tensor, x: Any, sizes: Any, corners: bool, *scales: Any) -> Any:
    if not out.is_floating_point():
        raise Unsupported("on integers")
    x, scales = widened(x, out.dtype), (*scales, None, None)
    for axis, length, size, scale in in_cheapest_order(
        list(zip((2, 3), x.shape[2:], sizes, scales))
    ):
        if size != length:
            x = resampled(x, axis, antialiased(mode, length, size, scale, corners))
    return x


def _resize_backward(mode: str, out: Tensor, grad: Any, sizes: Any, shape: Any, *rest: Any) -> Any:
    grad = widened(grad, out.dtype)
    resize = lambda x: _resize(mode, out, x, sizes, *rest)
    return bl.vjp(resize, bl.zeros(out.shape, grad.dtype))[1](grad)[0]


for _mode in FILTERS:
    rule(f"_upsample_{_mode}2d_aa.default")(partial(_resize, _mode))
    rule(f"_upsample_{_mode}2d_aa_backward")(partial(_resize_backward, _mode))


def _as_one_axis(x: Any, axes: int) -> Any:
    return bl.reshape(x, (*x.shape[:-axes], math.prod(x.shape[-axes:])))


def _windows(x: Any, axis: int, count: int) -> Any:
    """Splits a negative axis into windows. One that is short repeats its last element."""
    length, steps = x.shape[axis], np.arange(count)
    if not length % count:
        shape = *x.shape[:axis], count, length // count, *x.shape[x.ndim + axis + 1 :]
        return bl.reshape(x, shape)
    starts, ends = steps * length // count, -(-(steps + 1) * length // count)
    places = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
    return bl.take(x, places.astype(np.int32), axis, mode="clamp")


def _adaptive_max_pool(axes: int, out: Any, x: Any, counts: Sequence[int]) -> Any:
    """One axis after another, the last first, so that the first maximum or the last NaN stands."""
    if not out[0].numel():
        return [bl.zeros(each.shape) for each in out]
    image = x.shape[-axes:]
    places = bl.reshape(bl.arange(math.prod(image), dtype=bl.int32), image)
    for axis in range(-1, -axes - 1, -1):
        values, places = (_windows(each, axis, out[0].shape[axis]) for each in (x, places))
        best = bl.max(values, axis=axis, keepdims=True)
        first = bl.min(bl.where(values == best, places, math.prod(image)), axis=axis)
        last_nan = bl.max(bl.where(bl.isnan(values), places, -1), axis=axis)
        x, places = bl.squeeze(best, axis), bl.where(last_nan < 0, first, last_nan)
    return x, places


def _adaptive_max_pool_backward(axes: int, out: Tensor, grad: Any, x: Any, places: Any) -> Any:
    zeros, places, grad = (_as_one_axis(each, axes) for each in (bl.zeros_like(x), places, grad))
    return bl.reshape(scatter("add", zeros, -1, places, grad), out.shape)


for _axes in (2, 3):
    rule(f"adaptive_max_pool{_axes}d")(partial(_adaptive_max_pool, _axes))
    rule(f"adaptive_max_pool{_axes}d_backward")(partial(_adaptive_max_pool_backward, _axes))


@rule("col2im")
def _fold(
    out: Tensor, columns: Any, size: Any, window: Any, gaps: Any, pad: Any, stride: Any
) -> Any:
    """The transpose of reading each window. Autodiff makes it a sum for each pixel."""
    columns, planes = widened(columns, out.dtype), math.prod(out.shape[:-2])
    if not columns.size:
        return bl.zeros(out.shape)
    extents = zip(size, window, gaps, pad, stride)
    counts = [(n + 2 * low - gap * (k - 1) - 1) // step + 1 for n, k, gap, low, step in extents]

    def windows(image: Any) -> Any:
        def element(plane: Any, *at: Any) -> Any:
            i, j = (at[n] * gaps[n] + at[2 + n] * stride[n] - pad[n] for n in range(2))
            is_inside = (i >= 0) & (i < size[0]) & (j >= 0) & (j < size[1])
            return bl.where(is_inside, image[plane, i, j], 0)

        return bl.compute((planes, *window, *counts), element)

    _, pullback = bl.vjp(windows, bl.zeros((planes, *size), columns.dtype))
    return bl.reshape(pullback(bl.reshape(columns, (planes, *window, *counts)))[0], out.shape)
