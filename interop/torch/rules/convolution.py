"""The table's rules for convolution and pooling."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .... import nn
from ....frontend import api as bl
from .indexing import scatter
from .table import Unsupported, rule

LARGEST_POOLING_WINDOW = 64


def _convolve(x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    if x.ndim == 3:
        options = (1, stride[0]), (0, padding[0]), (1, dilation[0])
        return nn.conv2d(x[:, :, None], weight[:, :, None], None, *options, groups)[:, :, 0]
    if x.ndim != 4:
        raise Unsupported("in three dimensions")
    return nn.conv2d(x, weight, None, stride, padding, dilation, groups)


def _adjoint(linear: Callable[[Any], Any], shape: Sequence[int], grad: Any) -> Any:
    """The transpose of a linear function of a tensor of `shape`, applied to `grad`."""
    if not grad.element.is_float:
        raise Unsupported("on integers")
    return bl.vjp(linear, bl.zeros(shape, grad.dtype))[1](grad)[0]


def _cropped(y: Any, like: Any) -> Any:
    """A transposed convolution's `output_padding` may add positions that its input lacks."""
    return y[tuple(map(slice, like.shape))]


@rule("convolution")
def _convolution(out: Tensor, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    convolve = lambda x: _convolve(x, weight, stride, padding, dilation, groups)
    y = _adjoint(lambda y: _cropped(convolve(y), x), out.shape, x) if transposed else convolve(x)
    return y if bias is None else y + bl.reshape(bias, (-1, *[1] * (x.ndim - 2)))


@rule("convolution_backward")
def _convolution_backward(out: Any, grad: Any, x: Any, weight: Any, _: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, _ = options
    convolve = lambda x, weight: _convolve(x, weight, stride, padding, dilation, groups)
    if transposed:
        dx = _cropped(convolve(grad, weight), x)
        dw = _adjoint(lambda weight: _cropped(convolve(grad, weight), x), weight.shape, x)
    else:
        dx, dw = bl.vjp(convolve, x, weight)[1](grad)
    return dx, dw, bl.sum(grad, axis=(0, *range(2, grad.ndim)))


def _pair(values: Any) -> list[int]:
    return ([values] if isinstance(values, int) else list(values)) * 2


@rule("max_pool2d_with_indices")
def _max_pool(out: Any, x: Any, size: Any, stride=(), padding=0, dilation=1, ceil=False) -> Any:
    """Goes through the window, and keeps the first maximum with its place in the image."""
    sizes, strides, lows, gaps = (_pair(n)[:2] for n in (size, stride or size, padding, dilation))
    if math.prod(sizes) > LARGEST_POOLING_WINDOW or not x.element.is_float:
        raise Unsupported(f"on integers, or with a window of over {LARGEST_POOLING_WINDOW}")
    image, counts = x.shape[-2:], out[0].shape[-2:]
    amounts = [(low, low + step) for low, step in zip(lows, strides)]
    x = bl.pad(x, [(0, 0)] * (x.ndim - 2) + amounts, constant_values=-math.inf)
    starts = [
        bl.arange(n, dtype=bl.int32) * step - low for n, step, low in zip(counts, strides, lows)
    ]
    # If all are -inf, the first one inside the image stands.
    row, column = (bl.where(at < 0, at % gap, at) for at, gap in zip(starts, gaps))
    best, place = bl.full(out[0].shape, -math.inf, x.dtype), row[:, None] * image[1] + column
    for offset in itertools.product(*(range(0, n * gap, gap) for n, gap in zip(sizes, gaps))):
        steps = zip(offset, counts, strides)
        value = x[(..., *(slice(at, at + (n - 1) * step + 1, step) for at, n, step in steps))]
        wins = (value > best) | bl.isnan(value)
        here = (starts[0] + offset[0])[:, None] * image[1] + starts[1] + offset[1]
        best, place = bl.where(wins, value, best), bl.where(wins, here, place)
    return best, place


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(out: Tensor, grad: Any, x: Any, *options: Any) -> Any:
    flat = lambda each: bl.reshape(each, (*each.shape[:-2], math.prod(each.shape[-2:])))
    total = scatter("add", flat(bl.zeros_like(x)), -1, flat(options[-1]), flat(grad))
    return bl.reshape(total, x.shape)


@rule("avg_pool2d")
def _avg_pool(out: Any, x: Any, size: Any, stride=(), padding=0, *options: Any) -> Any:
    if options[2:] and options[2] is not None:
        raise Unsupported("with divisor_override")
    return nn.avg_pool2d(x, size, stride or size, padding, *options[:2])


@rule("avg_pool2d_backward")
def _avg_pool_backward(out: Tensor, grad: Any, x: Any, *options: Any) -> Any:
    return _adjoint(lambda x: _avg_pool(None, x, *options), x.shape, grad)
