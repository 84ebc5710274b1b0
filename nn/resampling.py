"""Interpolation of images, as separable resampling: one axis after another.

Along an axis, each element of the result is a weighted sum of a few neighbouring elements, its
*taps*. Their places and weights are tables, made while tracing. Where a size varies between calls,
the program computes them, by the same formulas.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ..dialects.sizes import bound, exact_quotient, maximum, varies
from ..frontend import api as bl
from ._precision import round_like, widen
from .pooling import adaptive_average

_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
"""Of the modes that take `align_corners`, the number of spatial axes."""
_MODES = ("nearest", "nearest-exact", "area", *_AXES)
_MOST_UNROLLED = 4
"""So many taps are written out as elementwise work, which fuses. More are a reduction."""
_FINEST_FACTOR = 1 << 10
"""A float holds a size times a multiple of 1 over this without rounding."""


class Taps(NamedTuple):
    """Each has a row for each element of the result. A place of -1 stands for no tap."""

    places: Any
    weights: Any


def _namespace(*extents: int) -> Any:
    """NumPy for a table, and backlit for what depends on the call."""
    return bl if any(map(varies, extents)) else np


def _cubic(distance: Any, a: float, xp: Any = np) -> Any:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(distance < 1, near, xp.where(distance < 2, far, 0))


FILTERS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "bilinear": (1, lambda distance: np.maximum(1 - distance, 0)),
    "bicubic": (2, lambda distance: _cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)),
}
"""For antialiasing: each filter's radius, and its weight at a distance."""


def _step(length: int, size: int, scale: float | None, align_corners: bool) -> float:
    """The distance in the input between neighbours in the result."""
    if align_corners:
        return (length - 1) / maximum(size - 1, 1) if bound(size) > 1 else 0
    return length / size if scale is None else 1 / scale


def _spans(starts: Any, ends: Any, weight_at: Callable[[Any], Any]) -> Taps:
    """The taps from each start to its end, with weights that add up to 1."""
    places = starts[:, None] + np.arange(max((ends - starts).max(), 1))
    inside = places < ends[:, None]
    weights = np.where(inside, weight_at(places), 0)
    totals = weights.sum(axis=1, keepdims=True)
    return Taps(np.where(inside, places, -1), weights / np.where(totals == 0, 1, totals))


def antialiased(mode: str, length: int, size: int, scale: float | None, corners: bool) -> Taps:
    """The filter is widened by as much as the image shrinks, and cut off at the image's edge."""
    (radius, kernel), step = FILTERS[mode], _step(length, size, scale, corners)
    centers, width = step * (np.arange(size) + 0.5), max(step, 1)
    starts, ends = ((centers + side * radius * width + 0.5).astype(int) for side in (-1, 1))
    weight_at = lambda places: kernel(np.abs(places + 0.5 - centers[:, None]) / width)
    return _spans(np.maximum(starts, 0), np.minimum(ends, length), weight_at)


def interpolating(mode: str, length: int, size: int, scale: float | None, corners: bool) -> Taps:
    """Taps that would lie outside the image repeat its edge."""
    if mode == "area":
        steps = np.arange(size)
        return _spans(steps * length // size, -(-(steps + 1) * length // size), np.ones_like)
    xp = _namespace(length, size)
    steps, step = xp.arange(size, dtype=xp.float64), _step(length, size, scale, corners)
    centers = steps * step if corners else (steps + 0.5) * step - 0.5
    if mode == "bicubic":
        places = xp.floor(centers)[:, None] + np.arange(-1, 3)
        weights = _cubic(abs(places - centers[:, None]), -0.75, xp)
    else:
        centers = xp.clip(centers, 0, length - 1)
        places = xp.floor(centers)[:, None] + np.arange(2)
        weights = 1 - abs(places - centers[:, None])
    return Taps(xp.clip(places, 0, length - 1).astype(int), weights)


def _nearest(length: int, size: int, scale: float | None, exact: bool) -> Any:
    """In float32, whose rounding decides some ties in PyTorch."""
    xp = _namespace(length, size)
    steps = xp.arange(size, dtype=np.float32) + np.float32(exact / 2)
    places = xp.floor(steps * xp.asarray(_step(length, size, scale, False), np.float32))
    return xp.minimum(places.astype(int), length - 1)


def picked(x: Any, axis: int, places: Any) -> bl.Tensor:
    """`bl.take`, but a plain repetition stays one, which needs no table."""
    if isinstance(places, np.ndarray):
        times = len(places) // max(x.shape[axis], 1)
        if np.array_equal(places, np.arange(x.shape[axis]).repeat(times)):
            return bl.repeat(x, times, axis=axis)
    return bl.take(x, places.astype(np.int32), axis, mode="clamp")


def resampled(x: Any, axis: int, taps: Taps) -> bl.Tensor:
    """A missing tap is left out by a selection, since a weight of 0 would spread a NaN."""

    def terms(places: Any, weights: Any) -> bl.Tensor:
        shape = *places.shape, *[1] * (x.ndim - axis - 1)
        parts = bl.take(x, places.astype(np.int32), axis, mode="clamp")
        parts = parts * bl.asarray(weights.reshape(shape), x.dtype)
        is_whole = not isinstance(places, np.ndarray) or places.min() >= 0
        return parts if is_whole else bl.where(places.reshape(shape) >= 0, parts, 0)

    if taps.places.shape[1] > _MOST_UNROLLED:
        return bl.sum(terms(taps.places.T, taps.weights.T), axis=axis)
    first, *others = map(terms, taps.places.T, taps.weights.T)
    return sum(others, first)


def _for_each_axis(name: str, value: Any, kind: type, x: bl.Tensor) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value] * (x.ndim - 2)
    is_valid = all(
        (isinstance(each, kind) and 0 < each < math.inf) or (kind is Integral and varies(each))
        for each in values
    )
    if len(values) != x.ndim - 2 or not is_valid:
        raise bl.program_error(
            f"interpolate got {name}={value!r} for an input of shape {x.shape}",
            hint=f"pass a positive {'integer' if kind is Integral else 'number'}, "
            "or one for each axis after the batch and the channels",
        )
    return values


def _scaled(length: int, factor: float) -> int:
    if not varies(length):
        return math.floor(length * factor)
    times, parts = float(factor).as_integer_ratio()
    if parts > _FINEST_FACTOR:
        raise bl.program_error(
            f"interpolate cannot scale the varying size {length} by {factor} exactly",
            hint="pass size=, as in x.shape[2] * 3 // 10",
        )
    return length * times // parts


def _check_options(x: bl.Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    problem = None
    if mode not in _MODES:
        problem = f"has no mode {mode!r}", f"pass one of {', '.join(_MODES)}"
    elif x.ndim < 3 or x.ndim - 2 != _AXES.get(mode, x.ndim - 2) or 0 in x.shape[2:]:
        wanted = f"pass (batch, channels) and {_AXES.get(mode, 'some')} axes that are not empty"
        problem = f"got an input of shape {x.shape} in the mode {mode!r}", wanted
    elif align_corners is not None and mode not in _AXES:
        problem = f"got align_corners in the mode {mode!r}", f"it is for {', '.join(_AXES)}"
    elif antialias and any(map(varies, x.shape[2:])):
        problem = f"cannot antialias the varying shape {x.shape}", "fix these axes' sizes"
    elif antialias and mode not in FILTERS:
        problem = f"got antialias in the mode {mode!r}", "it is for bilinear and bicubic"
    if problem:
        raise bl.program_error(f"interpolate {problem[0]}", hint=problem[1])


def interpolate(
    x: bl.ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> bl.Tensor:
    """Resizes the axes of `x` after (batch, channels), to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    """
    x = bl.asarray(x)
    _check_options(x, mode, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise bl.program_error("interpolate needs size or scale_factor", hint="pass exactly one")
    lengths, scales = x.shape[2:], [None] * (x.ndim - 2)
    if scale_factor is not None:
        factors = _for_each_axis("scale_factor", scale_factor, Real, x)
        size = [_scaled(length, factor) for length, factor in zip(lengths, factors)]
        scales = scales if recompute_scale_factor else factors
    sizes = _for_each_axis("size", size, Integral, x)
    axes: list[tuple[Any, ...]] = list(zip(range(2, x.ndim), lengths, sizes, scales))
    if mode.startswith("nearest"):
        for axis, length, count, scale in axes:
            times = exact_quotient(count, length) if varies(length) else None
            if isinstance(times, int) and times.bit_count() == 1 and scale in (None, times):
                x = bl.repeat(x, times, axis=axis)  # a power of two, which nothing rounds
            else:
                x = picked(x, axis, _nearest(length, count, scale, mode == "nearest-exact"))
        return x
    y, taps_for = widen(x), antialiased if antialias else interpolating
    for axis, length, count, scale in in_cheapest_order(axes):
        if mode == "area" and (varies(length) or varies(count)):
            y = adaptive_average(y, [count, *[None] * (y.ndim - axis - 1)])
        elif count != length or (mode == "bicubic" and scale and not antialias):
            if varies(count) and scale and mode != "bicubic":  # an axis that keeps its size stays
                scale: Any = bl.where(bl.equal(count, length), 1.0, scale)
            y = resampled(y, axis, taps_for(mode, length, count, scale, bool(align_corners)))
    return round_like(y, x)


def in_cheapest_order(axes: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Of (axis, length, size, ...). The last one needs gathers: do it while the image is small."""
    *others, last = axes
    shrinks = math.prod(bound(size) / bound(length) for _, length, size, *_ in others) < 1
    return [*others, last] if shrinks else [last, *others]
