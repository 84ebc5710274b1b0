"""The meaning in NumPy of `ten.conv`, as one product for each tap, and of `ten.transform`."""

import itertools

import numpy as np

from ...dialects import ten
from ...dialects.types import dtype_of
from .numerics import Array, rounded, widened


def evaluate_conv(op: ten.ConvOp, lhs: Array, rhs: Array) -> Array:
    """Floats are summed in f64. The shapes come from the arrays where they can."""
    gives, groups, dtype = op.gives.data, op.groups.data, dtype_of(op.result)
    wide = np.float64 if dtype.is_float else dtype.numpy
    arrays = {role: x.astype(wide) for role, x in zip(op.given, (lhs, rhs))}
    arrays[gives] = result = np.zeros(op.result.type.get_shape(), wide)
    x, w, y = (arrays[role] for role in ("input", "weight", "output"))
    if not op.channels_last:
        x, y = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    outputs, channels = w.shape[0] // groups, w.shape[1]
    # Splitting an axis gives a view, so sums go into `result`.
    x, y = x.reshape(*x.shape[:-1], groups, channels), y.reshape(*y.shape[:-1], groups, outputs)
    w = w.reshape(groups, outputs, *w.shape[1:])
    for tap in itertools.product(*map(range, w.shape[3:])):
        starts = [k * gap - low for k, gap, low in zip(tap, op.dilation.data, op.low.data)]
        pairs = list(map(_inside, starts, op.stride.data, x.shape[1:-2], y.shape[1:-2]))
        pixels, results = x[:, *(h for h, _ in pairs)], y[:, *(i for _, i in pairs)]
        taps = w[..., *tap]
        if gives == "output":
            results += _by_group(pixels, taps.swapaxes(1, 2))
        elif gives == "input":
            pixels += _by_group(results, taps)
        else:
            taps += _rows(results).swapaxes(1, 2) @ _rows(pixels)
    return rounded(result, dtype)


def _inside(start: int, stride: int, size: int, count: int) -> tuple[slice, slice]:
    """The h = start + stride * i that are below `size`, and their i, which are below `count`."""
    first = max(-(start // stride), 0)
    length = max(min(-((start - size) // stride), count) - first, 0)
    h = start + stride * first
    return slice(h, h + stride * length, stride), slice(first, first + length)


def _rows(x: Array) -> Array:
    """(..., groups, channels) as a matrix for each group."""
    return x.reshape(int(np.prod(x.shape[:-2])), *x.shape[-2:]).swapaxes(0, 1)


def _by_group(x: Array, matrices: Array) -> Array:
    return (_rows(x) @ matrices).swapaxes(0, 1).reshape(*x.shape[:-1], matrices.shape[-1])


def evaluate_transform(op: ten.TransformOp, x: Array) -> Array:
    x = widened(x)
    for axis, matrix in zip(op.axes.data, op.matrices.data):
        parts = np.moveaxis(x, axis, 0)
        zero = np.zeros_like(parts[0])
        rows = [sum((m * part for m, part in zip(row, parts) if m), zero) for row in matrix]
        x = np.stack(rows, axis)
    return rounded(x, dtype_of(op.result))
