"""The rest of the table: reductions, products, indexing, convolution, pooling and attention."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ... import nn
from ...dialects.ten import ScatterOp
from ...frontend import api as bl
from ...frontend.tracing import Tracer, builder, value_of
from .rules import Unsupported, element, rule, widened

LARGEST_POOLING_WINDOW = 64

# Reductions


def _axes(x: Any, dim: Any) -> Any:
    """No axes, or any axis of a scalar, means all of them."""
    return None if dim is None or dim == [] or dim == () or not x.ndim else dim


def _reduction(names: str, function: Callable[..., Any], converts: bool = False) -> None:
    @rule(*names.split())
    def _(out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
        x = widened(x, out.dtype) if converts else x
        return function(x, axis=_axes(x, dim), keepdims=keepdim)


_reduction("sum prims::sum", bl.sum, converts=True)
_reduction("prod", bl.prod, converts=True)
_reduction("mean", bl.mean, converts=True)
_reduction("amax max.default", bl.max)
_reduction("amin min.default", bl.min)
_reduction("argmax", bl.argmax)
_reduction("argmin", bl.argmin)
_reduction("any", bl.any)


def _with_position(name: str, value: Callable[..., Any], position: Callable[..., Any]) -> None:
    @rule(name)
    def _(out: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
        return [each(x, axis=_axes(x, dim), keepdims=keepdim) for each in (value, position)]


_with_position("max.dim", bl.max, bl.argmax)
_with_position("min.dim", bl.min, bl.argmin)


@rule("var.correction", "prims::var")
def _var(
    out: Tensor, x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = 1 if correction is None else correction
    return bl.var(x, _axes(x, dim), correction=correction, keepdims=keepdim)


@rule("cumsum")
def _cumsum(out: Tensor, x: Any, dim: int, **options: Any) -> Any:
    return bl.cumsum(widened(x, out.dtype), dim) if x.ndim else x


@rule("cumprod")
def _cumprod(out: Tensor, x: Any, dim: int, **options: Any) -> Any:
    return bl.cumprod(widened(x, out.dtype), dim) if x.ndim else x


@rule("mm.default", "bmm.default")
def _matmul(out: Tensor, x: Any, y: Any) -> Any:
    return x @ y


@rule("addmm.default")
def _addmm(out: Tensor, bias: Any, x: Any, y: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    product = bl.matmul(x, y, dtype=element(out.dtype).accumulator)
    product, bias = product if alpha == 1 else alpha * product, widened(bias, out.dtype)
    return product + (bias if beta == 1 else beta * bias) if beta else product


@rule("nll_loss_forward")
def _nll_loss(out: Any, scores: Any, labels: Any, weight: Any, reduction: int, ignored: int) -> Any:
    counted = labels != ignored
    labels = bl.where(counted, labels, 0)
    picked = bl.take_along_axis(scores, labels[..., None], -1, mode="strict")[..., 0]
    weights = widened(counted, out[0].dtype)
    weights = weights if weight is None else weights * widened(weight, out[0].dtype)[labels]
    losses, total = bl.where(counted, -widened(picked, out[0].dtype) * weights, 0), bl.sum(weights)
    if reduction == 0:
        return losses, total * (scores.ndim == 1)
    return bl.sum(losses) / (total if reduction == 1 else 1), total


# Indexing


@rule("embedding")
def _embedding(out: Tensor, table: Any, ids: Any, *_: Any, **options: Any) -> Any:
    return bl.take(table, ids, 0, mode="strict")


@rule("embedding_dense_backward")
def _embedding_backward(
    out: Tensor, grad: Any, ids: Any, count: int, skip: int, scale: bool
) -> Any:
    if scale:
        grad = grad / bl.zeros(count, grad.dtype).at[ids].add(1)[ids][..., None]
    rows = bl.where(ids == skip, -1, ids)
    return bl.zeros(out.shape, grad.dtype).at[rows].add(grad, mode="drop")


@rule("index_select")
def _index_select(out: Tensor, x: Any, dim: int, index: Any) -> Any:
    return bl.take(x, bl.reshape(index, (-1,)), dim, mode="strict")


def _key(indices: Sequence[Any]) -> tuple[Any, ...]:
    if any(index is not None and index.element.name in ("i1", "ui8") for index in indices):
        raise Unsupported("with a mask")
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Tensor, x: Any, indices: Sequence[Any]) -> Any:
    return x[_key(indices)]


@rule("index_put", "_unsafe_index_put")
def _index_put(out: Tensor, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    fills_mask = len(indices) == 1 and indices[0].element.name == "i1" and not values.ndim
    place = x.at[indices[0] if fills_mask else _key(indices)]
    return place.add(values) if accumulate else place.set(values)


def _corner(x: Any, shape: Sequence[int], but: int | None = None) -> Any:
    return x[tuple(slice(None if axis == but else size) for axis, size in enumerate(shape))]


@rule("gather")
def _gather(out: Tensor, x: Any, dim: int, index: Any, **options: Any) -> Any:
    return bl.take_along_axis(_corner(x, index.shape, dim % x.ndim), index, dim, mode="strict")


def _scatter(kind: str, x: Any, dim: int, index: Any, source: Any) -> Any:
    dim %= x.ndim
    if isinstance(source, Tracer):
        source = _corner(source, index.shape)
    part, others = _corner(x, index.shape, dim), [axis for axis in range(x.ndim) if axis != dim]
    values, index = (
        value_of(bl.moveaxis(each, dim, -1))
        for each in (bl.full(index.shape, source, x.dtype), index)
    )
    op = ScatterOp(kind, value_of(part), values, [index], [dim], others, "strict")
    return x.at[tuple(map(slice, part.shape))].set(Tracer(builder().value(op)))


@rule("scatter.src", "scatter.value")
def _scatter_set(out: Tensor, *args: Any) -> Any:
    return _scatter("set", *args)


@rule("scatter_add")
def _scatter_add(out: Tensor, *args: Any) -> Any:
    return _scatter("add", *args)


@rule("scatter_reduce")
def _scatter_reduce(out: Tensor, *args: Any, include_self: bool = True) -> Any:
    kind = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}.get(args[-1])
    if kind is None or not include_self:
        raise Unsupported("with a mean, or without the tensor's own elements")
    return _scatter(kind, *args[:-1])


# Convolution and pooling


def _convolve(x: Any, weight: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    if x.ndim == 3:
        options = (1, stride[0]), (0, padding[0]), (1, dilation[0])
        return nn.conv2d(x[:, :, None], weight[:, :, None], None, *options, groups)[:, :, 0]
    if x.ndim != 4:
        raise Unsupported("in three dimensions")
    return nn.conv2d(x, weight, None, stride, padding, dilation, groups)


def _adjoint(linear: Callable[[Any], Any], shape: Sequence[int], grad: Any) -> Any:
    """The transpose of a linear function of a tensor of `shape`, applied to `grad`."""
    return bl.vjp(linear, bl.zeros(shape, grad.dtype))[1](grad)[0]


@rule("convolution")
def _convolution(out: Tensor, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    convolve = lambda x: _convolve(x, weight, stride, padding, dilation, groups)
    y = _adjoint(convolve, out.shape, x) if transposed else convolve(x)
    return y if bias is None else y + bl.reshape(bias, (-1, *[1] * (x.ndim - 2)))


@rule("convolution_backward")
def _convolution_backward(out: Any, grad: Any, x: Any, weight: Any, _: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, _ = options
    convolve = lambda x, weight: _convolve(x, weight, stride, padding, dilation, groups)
    if transposed:
        dx = convolve(grad, weight)
        dw = _adjoint(lambda weight: convolve(grad, weight), weight.shape, x)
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
    total = _scatter("add", flat(bl.zeros_like(x)), -1, flat(options[-1]), flat(grad))
    return bl.reshape(total, x.shape)


@rule("avg_pool2d")
def _avg_pool(out: Any, x: Any, size: Any, stride=(), padding=0, *options: Any) -> Any:
    if options[2:] and options[2] is not None:
        raise Unsupported("with divisor_override")
    return nn.avg_pool2d(x, size, stride or size, padding, *options[:2])


@rule("avg_pool2d_backward")
def _avg_pool_backward(out: Tensor, grad: Any, x: Any, *options: Any) -> Any:
    return _adjoint(lambda x: _avg_pool(None, x, *options), x.shape, grad)


def _averaging(size: int, count: int) -> Any:
    """The matrix that takes `size` elements to the means of `count` windows."""
    at, window = np.arange(size), np.arange(count)[:, None]
    inside = (window * size // count <= at) & (at < -(-(window + 1) * size // count))
    return inside / inside.sum(1, keepdims=True)


@rule("_adaptive_avg_pool2d")
def _adaptive_pool(out: Any, x: Any, counts: Sequence[int]) -> Any:
    x = bl.astype(x, x.element.accumulator)
    rows, columns = (bl.asarray(m, x.dtype) for m in map(_averaging, x.shape[-2:], counts))
    return rows @ x @ columns.T


@rule("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(out: Tensor, grad: Any, x: Any) -> Any:
    pool = lambda x: _adaptive_pool(None, x, grad.shape[-2:])
    return _adjoint(pool, x.shape, widened(grad, out.dtype))


# Our own ops


@rule("backlit::random")
def _random(out: Tensor, seed: Any, size: Sequence[int], normal: bool, device: Any) -> Any:
    return (bl.random.normal if normal else bl.random.uniform)(bl.random.key(seed), tuple(size))


@rule("backlit::attention")
def _attention(out: Any, q: Any, k: Any, v: Any, mask: Any, seed: Any, *options: Any) -> Any:
    rate, causal, scale = options
    mask, bias = (None, mask) if mask is not None and mask.element.is_float else (mask, None)
    key = None if seed is None else bl.random.key(seed)
    return nn.attention(q, k, v, mask, causal, bias=bias, scale=scale, dropout=rate, key=key)


@rule("backlit::attention_backward")
def _attention_backward(out: Any, grad: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Any:
    if mask is not None and mask.element.is_float:
        return bl.vjp(lambda *inputs: _attention(None, *inputs, *rest), q, k, v, mask)[1](grad)
    gradients = bl.vjp(lambda *inputs: _attention(None, *inputs, mask, *rest), q, k, v)[1](grad)
    return *gradients, bl.zeros((), q.dtype)
