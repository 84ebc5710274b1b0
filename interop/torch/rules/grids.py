"""The table's rules for `grid_sample`, in any number of dimensions.

Each spatial axis gives a point a few taps, along an array axis of their own. The result is a
weighted sum of gathers at all their combinations, so the gradient scatters.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....frontend import api as bl
from ....frontend.tracing import Tracer, builder
from ....passes.convolution.problem import stored
from .table import rule, widened

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75
"""The parameter of Keys's cubic kernel, as PyTorch sets it."""
_MANY_CHANNELS = 8
_MOST_UNROLLED = 8
"""So many taps are written out as elementwise work. More are a reduction."""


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


def _sample(image: Sequence[int], pixels: Any, grid: Any, *options: Any) -> Any:
    """`pixels` and the result are as from `_as_pixels`."""
    batch, axes = grid.shape[0], len(image)
    grid = bl.reshape(grid, (batch, math.prod(grid.shape[1:-1]), axes))
    index, weight, is_inside = bl.zeros((), bl.int32), bl.ones((), grid.dtype), bl.asarray(True)
    for axis, length in enumerate(image):
        own = (slice(None), *[None] * axis)  # its taps go in front of the earlier axes' taps
        places, weights = (each[own] for each in _taps(grid[..., -1 - axis], length, *options))
        is_inside = (places >= 0) & (places < length) & is_inside
        index, weight = index * length + bl.astype(places, bl.int32), weights * weight

    def term(at: tuple[int, ...]) -> Any:
        values = pixels.at[bl.arange(batch, dtype=bl.int32)[:, None], index[at]].get(mode="clamp")
        return bl.where(is_inside[at][..., None], values, 0) * weight[at][..., None]

    taps = list(itertools.product(*map(range, index.shape[:axes])))
    if len(taps) > _MOST_UNROLLED:
        return bl.sum(term(()), axis=tuple(range(axes)))
    return functools.reduce(bl.add, map(term, taps))


def _as_pixels(x: Any) -> Any:
    """(batch, positions, channels)"""
    return bl.moveaxis(bl.reshape(x, (*x.shape[:2], math.prod(x.shape[2:]))), 1, -1)


def _stored(pixels: Any) -> Any:
    """Where the channels fill a vector, a transposed copy pays: each tap is then a plain load."""
    if pixels.shape[-1] < _MANY_CHANNELS:
        return pixels
    return Tracer(stored(builder(), pixels.value))


@rule("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(out: Tensor, x: Any, grid: Any, *options: Any) -> Any:
    if not out.numel():
        return bl.zeros(out.shape)
    pixels, grid = _stored(_as_pixels(widened(x, out.dtype))), widened(grid, out.dtype)
    result = _stored(_sample(x.shape[2:], pixels, grid, *options))
    return bl.reshape(bl.moveaxis(result, -1, 1), out.shape)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sample_backward(out: Any, grad: Any, x: Any, grid: Any, *options: Any) -> Any:
    if not grad.size:
        return bl.zeros_like(x), bl.zeros_like(grid)
    grad, x, grid = (widened(each, out[1].dtype) for each in (grad, x, grid))
    sample = lambda pixels, grid: _sample(x.shape[2:], pixels, grid, *options[:3])
    d_pixels, d_grid = bl.vjp(sample, _stored(_as_pixels(x)), grid)[1](_stored(_as_pixels(grad)))
    return bl.reshape(bl.moveaxis(d_pixels, -1, 1), x.shape), d_grid
