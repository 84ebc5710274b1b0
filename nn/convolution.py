"""Convolutions over one to three axes, and their transposes. Each is one `ten.conv`."""

from typing import Any

from ..dialects.sizes import surely
from ..frontend import api as bl
from ..frontend.array.convolution import convolve
from .windows import Sizes, each_axis, image_axes, windows_of


def conv1d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> bl.Tensor:
    """As `conv2d`, with a `weight` of (outputs, channels / groups, length)."""
    return _conv(1, x, weight, bias, stride, padding, dilation, groups, precision)


def conv2d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> bl.Tensor:
    """Cross-correlates `x` with `weight`, which is (outputs, channels / groups, height, width).

    `padding` is a count of zeros on each side, "valid" or "same". With `precision="highest"` the
    sums are done as they are written, and never by [Winograd's algorithm](convolutions.md).
    """
    return _conv(2, x, weight, bias, stride, padding, dilation, groups, precision)


def conv3d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    precision: str | None = None,
) -> bl.Tensor:
    """As `conv2d`, with a `weight` of (outputs, channels / groups, depth, height, width)."""
    return _conv(3, x, weight, bias, stride, padding, dilation, groups, precision)


def conv_transpose1d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    precision: str | None = None,
) -> bl.Tensor:
    """The transpose of `conv1d`. `weight` is (channels, outputs / groups, length)."""
    options = stride, padding, output_padding, groups, dilation, precision
    return _conv_transpose(1, x, weight, bias, *options)


def conv_transpose2d(
    x: bl.ArrayLike,
    weight: bl.ArrayLike,
    bias: bl.ArrayLike = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    precision: str | None = None,
) -> bl.Tensor:
    """The transpose of `conv2d`. `weight` is (channels, outputs / groups, height, width)."""
    options = stride, padding, output_padding, groups, dilation, precision
    return _conv_transpose(2, x, weight, bias, *options)


def _conv(rank: int, x: Any, weight: Any, bias: Any, *options: Any) -> bl.Tensor:
    layer, (stride, padding, dilation, groups, precision) = f"conv{rank}d", options
    x, weight = _of_one_type(x, weight)
    if x.ndim == rank + 1:
        return _conv(rank, x[None], weight, bias, *options)[0]
    has_ranks = x.ndim == weight.ndim == rank + 2 and groups >= 1
    if not has_ranks or x.shape[1] != weight.shape[1] * groups or weight.shape[0] % groups:
        raise _mismatch(layer, x, weight, groups, "outputs", "channels", rank)
    windows = windows_of(layer, x, rank, weight.shape[2:], stride, padding, dilation)
    shape = x.shape[0], weight.shape[0], *(window.count for window in windows)
    steps = zip(*((window.stride, window.dilation, window.before) for window in windows))
    y = convolve("output", x, weight, shape, *steps, groups, direct=_is_direct(layer, precision))
    return _with_bias(layer, y, weight, bias)


def _conv_transpose(rank: int, x: Any, weight: Any, bias: Any, *options: Any) -> bl.Tensor:
    layer, (stride, padding, extra, groups, dilation, precision) = f"conv_transpose{rank}d", options
    x, weight = _of_one_type(x, weight)
    if x.ndim == rank + 1:
        return _conv_transpose(rank, x[None], weight, bias, *options)[0]
    has_ranks = x.ndim == weight.ndim == rank + 2 and groups >= 1
    if not has_ranks or x.shape[1] != weight.shape[0] or weight.shape[0] % groups:
        raise _mismatch(layer, x, weight, groups, "channels", "outputs", rank)
    strides = each_axis(layer, "stride", stride, 1, rank)
    gaps = each_axis(layer, "dilation", dilation, 1, rank)
    lows = each_axis(layer, "padding", padding, 0, rank)
    extras = each_axis(layer, "output_padding", extra, 0, rank)
    if any(n >= max(steps) for n, *steps in zip(extras, strides, gaps)):
        raise bl.program_error(
            f"{layer} got output_padding={extra} with stride={stride} and dilation={dilation}",
            hint="make it less than the stride or the dilation",
        )
    axes = zip(x.shape[2:], weight.shape[2:], strides, gaps, lows, extras)
    image = [
        (n - 1) * step + (k - 1) * gap + 1 - 2 * low + more for n, k, step, gap, low, more in axes
    ]
    if any(surely(n < 1) for n in image):
        raise bl.program_error(
            f"{layer}'s padding={padding} leaves nothing of its result for the input {x.type}",
            hint="use less padding",
        )
    shape, direct = (x.shape[0], weight.shape[1] * groups, *image), _is_direct(layer, precision)
    y = convolve("input", weight, x, shape, strides, gaps, lows, groups, direct=direct)
    return _with_bias(layer, y, weight, bias)


def _of_one_type(x: bl.ArrayLike, weight: bl.ArrayLike) -> tuple[bl.Tensor, bl.Tensor]:
    x, weight = bl.asarray(x), bl.asarray(weight)
    dtype = bl.result_type(x, weight)
    return bl.astype(x, dtype), bl.astype(weight, dtype)


def _mismatch(
    layer: str, x: bl.Tensor, weight: bl.Tensor, groups: int, first: str, second: str, rank: int
) -> Exception:
    image = image_axes(rank)
    return bl.program_error(
        f"{layer} got the input {x.type} and the weight {weight.type}, with groups={groups}",
        hint=f"pass (batch, channels, {image}) and ({first}, {second} / groups, {image}), "
        f"where groups divides {first}",
    )


def _is_direct(layer: str, precision: str | None) -> bool:
    if precision not in (None, "default", "highest"):
        raise bl.program_error(
            f"{layer} got precision={precision!r}", hint='pass "highest", "default" or None'
        )
    return precision == "highest"


def _with_bias(layer: str, y: bl.Tensor, weight: bl.Tensor, bias: bl.ArrayLike) -> bl.Tensor:
    if bias is None:
        return y
    if (bias := bl.asarray(bias)).shape != y.shape[1:2]:
        raise bl.program_error(
            f"{layer} got the weight {weight.type} and the bias {bias.type}",
            hint=f"give the bias the shape {y.shape[1:2]}",
        )
    return y + bl.reshape(bias, (y.shape[1], *[1] * (y.ndim - 2)))
