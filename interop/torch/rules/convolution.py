"""The table's rules for convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....dialects.sizes import VaryingSizeError, varies
from ....frontend import api as bl
from ....frontend.array.convolution import convolve
from ....nn import pooling
from ....nn.windows import Window
from .table import Unsupported, in_memory_order, rule


def _window(weight: Any, stride: Any, padding: Any, dilation: Any) -> list[list[int]]:
    """As `ten.conv` takes them. PyTorch lets one number stand for all axes."""
    if varying := list(filter(varies, weight.shape[2:])):
        raise VaryingSizeError("a convolution's window must be fixed", sizes=varying)
    rank = weight.ndim - 2
    return [list(each) * (rank // len(each)) for each in (stride, dilation, padding)]


@rule("convolution")
def _convolution(out: Tensor, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    operands = ("input", weight, x) if transposed else ("output", x, weight)
    y = convolve(*operands, out.shape, *_window(weight, stride, padding, dilation), groups)
    return y if bias is None else y + bl.reshape(bias, (bias.shape[0], *[1] * (x.ndim - 2)))


@rule("convolution_backward")
def _convolution_backward(out: Any, grad: Any, x: Any, weight: Any, _: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, _ = options
    window = *_window(weight, stride, padding, dilation), groups
    if transposed:
        dx = convolve("output", grad, weight, x.shape, *window)
        dw = convolve("weight", grad, x, weight.shape, *window)
    else:
        dx = convolve("input", weight, grad, x.shape, *window)
        dw = convolve("weight", x, grad, weight.shape, *window)
    return dx, dw, bl.sum(grad, axis=(0, *range(2, grad.ndim)))


def _adaptive_average(x: Any, counts: Sequence[int], like: Tensor) -> Any:
    """What it stores between the axes lies in memory as `like` does."""
    x, places = in_memory_order(x, like)
    by_place = dict(zip(places[-len(counts) :], counts))
    return bl.permute_dims(pooling.adaptive_average(x, [*map(by_place.get, range(x.ndim))]), places)


def _pooling_rules(rank: int) -> None:
    def windows(x: Any, size: Any, stride=(), padding=0, dilation=1, ceil=False) -> list[Window]:
        options = stride or size, padding, dilation, ceil
        return pooling.pooling_windows("pooling", x, rank, size, *options)

    @rule(f"max_pool{rank}d_with_indices")
    def max_pool(out: Any, x: Any, *options: Any) -> Any:
        return pooling.maxima(x, windows(x, *options))

    @rule(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(out: Tensor, grad: Any, x: Any, *options: Any) -> Any:
        places = bl.astype(options[-1], bl.int32)
        return pooling.unpooled(grad, places, windows(x, *options[:-1]), x.shape)

    @rule(f"avg_pool{rank}d")
    def avg_pool(
        out: Any, x: Any, size: Any, stride=(), padding=0, ceil=False, padded=True, divisor=None
    ) -> Any:
        if not x.element.is_float:
            raise Unsupported("on integers")
        return pooling.average(x, windows(x, size, stride, padding, 1, ceil), padded, divisor)

    @rule(f"avg_pool{rank}d_backward")
    def avg_pool_backward(out: Tensor, grad: Any, x: Any, *options: Any) -> Any:
        return bl.vjp(lambda x: avg_pool(None, x, *options), x)[1](grad)[0]

    @rule(f"_adaptive_avg_pool{rank}d")
    def adaptive_pool(out: Tensor, x: Any, counts: Any) -> Any:
        return _adaptive_average(x, out.shape[-rank:], out)

    @rule(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_pool_backward(out: Tensor, grad: Any, x: Any) -> Any:
        return bl.vjp(lambda x: _adaptive_average(x, grad.shape[-rank:], out), x)[1](grad)[0]


_pooling_rules(2)
_pooling_rules(3)
