"""The table's rules for `grid_sample`, in any number of dimensions.

Each spatial axis gives a point a few taps, along an array axis of their own. One gather reads all
their combinations, so the gradient is one scatter.
"""

import math
from typing import Any

from torch import Tensor

from ....frontend import api as bl
from .table import rule, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75
"""The parameter of Keys's cubic kernel, as PyTorch sets it."""


def _padded(place: Any, length: int, padding: int, align_corners: bool) -> Any:
    """Where a place outside the image reads. On the border, it has no gradient."""
    if padding == _ZEROS:
        return place
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == _REFLECTION and span:
        distance = bl.where(place < low, low - place, place - low)
        distance -= bl.trunc(distance / (2 * span)) * (2 * span)
        place = low + bl.where(distance <= span, distance, 2 * span - distance)
    return bl.where(place > 0, bl.where(place < length - 1, place, length - 1), 0)


def _taps(coordinate: Any, length: int, mode: int, padding: int, corners: bool) -> tuple[Any, Any]:
    """Their places and their weights, along a new first axis."""
    if corners:
        place = (coordinate + 1) * ((length - 1) / 2)
    else:
        place = (coordinate + 1) * (length / 2) - 0.5
    place = (place if mode == _CUBIC else _padded(place, length, padding, corners))[None]
    if mode == _NEAREST:
        return bl.round(place), bl.ones_like(place)
    below, first, last = bl.floor(place), *((-1, 2) if mode == _CUBIC else (0, 1))
    steps = bl.reshape(bl.arange(first, last + 1, dtype=place.dtype), (-1, *[1] * coordinate.ndim))
    distance = bl.where(steps <= 0, place - below - steps, steps - (place - below))
    if mode == _LINEAR:
        return below + steps, 1 - distance
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    far = _SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)
    weights = bl.where((steps == first) | (steps == last), far, near)
    return _padded(below + steps, length, padding, corners), weights


def _sample(x: Any, grid: Any, *options: Any) -> Any:
    (batch, channels, *image), points = x.shape, grid.shape[1:-1]
    axes, count = len(image), math.prod(points)
    grid = bl.reshape(grid, (batch, count, axes))
    index, weight, is_inside = bl.arange(batch, dtype=bl.int32)[:, None], 1, True
    for axis, length in enumerate(image):
        own = (slice(None), *[None] * axis)  # its taps go in front of the earlier axes' taps
        places, weights = (each[own] for each in _taps(grid[..., -1 - axis], length, *options))
        is_inside = (places >= 0) & (places < length) & is_inside
        index, weight = index * length + bl.astype(places, bl.int32), weights * weight
    pixels = bl.reshape(bl.moveaxis(x, 1, -1), (batch * math.prod(image), channels))
    values = bl.take(pixels, bl.where(is_inside, index, -1), 0, mode="drop")
    total = bl.sum(values * weight[..., None], axis=tuple(range(axes)))
    return bl.reshape(bl.moveaxis(total, -1, 1), (batch, channels, *points))


@rule("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(out: Tensor, x: Any, grid: Any, *options: Any) -> Any:
    if not out.numel():
        return bl.zeros(out.shape)
    return _sample(widened(x, out.dtype), widened(grid, out.dtype), *options)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(out: Any, grad: Any, x: Any, grid: Any, *options: Any) -> Any:
    if not grad.size:
        return bl.zeros_like(x), bl.zeros_like(grid)
    grad, x, grid = (widened(each, out[1].dtype) for each in (grad, x, grid))
    return bl.vjp(lambda x, grid: _sample(x, grid, *options[:3]), x, grid)[1](grad)
