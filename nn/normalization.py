"""Layer, RMS, group and batch normalization."""

import math
from numbers import Integral
from typing import Any

from ..frontend import api as bl
from ._precision import round_like, widen


def _trailing_axes(layer: str, x: bl.Tensor, *parameters: bl.ArrayLike) -> tuple[int, ...]:
    """The axes of `x` that the parameters cover; the last one if there are none."""
    shapes = [bl.asarray(p).shape for p in parameters if p is not None] or [x.shape[-1:]]
    count = max(len(shapes[0]), 1)
    for shape in shapes:
        if shape != x.shape[-count:] or not shape:
            raise bl.program_error(
                f"{layer} got an input of shape {x.shape} and a weight or bias of shape {shape}",
                hint="give them the shape of the trailing axes to normalize over",
            )
    return tuple(range(-count, 0))


def _affine(y: bl.Tensor, weight: bl.ArrayLike, bias: bl.ArrayLike) -> bl.Tensor:
    if weight is not None:
        y = y * widen(weight)
    return y if bias is None else y + widen(bias)


def layer_norm(
    x: bl.ArrayLike, weight: bl.ArrayLike = None, bias: bl.ArrayLike = None, eps: float = 1e-5
) -> bl.Tensor:
    """Normalizes to mean 0 and variance 1 over the trailing axes that `weight` covers."""
    wide = widen(x)
    axes = _trailing_axes("layer_norm", wide, weight, bias)
    centered = wide - bl.mean(wide, axis=axes, keepdims=True)
    variance = bl.mean(centered * centered, axis=axes, keepdims=True)
    return round_like(_affine(centered * bl.rsqrt(variance + eps), weight, bias), x)


def rms_norm(x: bl.ArrayLike, weight: bl.ArrayLike = None, eps: float | None = None) -> bl.Tensor:
    """Divides by the root mean square over the trailing axes that `weight` covers.

    `eps` defaults to the resolution of the type in which the norm is computed.
    """
    wide = widen(x)
    axes = _trailing_axes("rms_norm", wide, weight)
    eps = float(bl.finfo(wide.dtype).eps) if eps is None else eps
    square = bl.mean(wide * wide, axis=axes, keepdims=True)
    return round_like(_affine(wide * bl.rsqrt(square + eps), weight, None), x)


def group_norm(
    x: bl.ArrayLike,
    num_groups: int,
    weight: bl.ArrayLike = None,
    bias: bl.ArrayLike = None,
    eps: float = 1e-5,
) -> bl.Tensor:
    """Normalizes each group of channels in each example of `x`, which is (batch, channels, ...).

    `weight` and `bias` have an element for each channel.
    """
    wide = widen(x)
    is_count = isinstance(num_groups, Integral) and num_groups > 0
    if wide.ndim < 2 or not is_count or wide.shape[1] % num_groups:
        raise bl.program_error(
            f"group_norm got an input of shape {wide.shape} and num_groups={num_groups!r}",
            hint="pass (batch, channels, ...), and a number of groups that divides the channels",
        )
    batch, channels, *image = wide.shape
    groups = num_groups, channels // num_groups

    def per_channel(name: str, value: bl.ArrayLike) -> Any:
        if value is not None and (shape := bl.asarray(value).shape) != (channels,):
            raise bl.program_error(
                f"group_norm's {name} has shape {shape}, but the input has {channels} channels",
                hint=f"give it the shape {(channels,)}",
            )
        return None if value is None else bl.reshape(value, (*groups, *[1] * len(image)))

    grouped, axes = bl.reshape(wide, (batch, *groups, *image)), tuple(range(2, wide.ndim + 1))
    centered = grouped - bl.mean(grouped, axis=axes, keepdims=True)
    y = centered * bl.rsqrt(bl.mean(centered * centered, axis=axes, keepdims=True) + eps)
    y = _affine(y, per_channel("weight", weight), per_channel("bias", bias))
    return round_like(bl.reshape(y, wide.shape), x)


def batch_norm(
    x: bl.ArrayLike,
    running_mean: bl.ArrayLike = None,
    running_var: bl.ArrayLike = None,
    weight: bl.ArrayLike = None,
    bias: bl.ArrayLike = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalizes each channel of `x`, which is (batch, channels, ...).

    In training it uses the batch's statistics, and otherwise the running ones. Nothing is updated
    in place: in training with running statistics it returns `(y, running_mean, running_var)`,
    and otherwise `y`.
    """
    wide = widen(x)
    if wide.ndim < 2:
        raise bl.program_error(
            f"batch_norm got an input of shape {wide.shape}", hint="pass (batch, channels, ...)"
        )
    channels, axes = wide.shape[1], (0, *range(2, wide.ndim))

    def per_channel(name: str, value: bl.ArrayLike) -> Any:
        if value is None:
            return None
        if (value := widen(value)).shape != (channels,):
            raise bl.program_error(
                f"batch_norm's {name} has shape {value.shape}, "
                f"but the input of shape {wide.shape} has {channels} channels",
                hint=f"give it the shape {(channels,)}",
            )
        return bl.reshape(value, (channels,) + (1,) * (wide.ndim - 2))

    weight, bias = per_channel("weight", weight), per_channel("bias", bias)
    old_mean = per_channel("running_mean", running_mean)
    old_var = per_channel("running_var", running_var)
    if (old_mean is None) != (old_var is None) or (old_mean is None and not training):
        raise bl.program_error(
            "batch_norm lacks a running statistic",
            hint="pass running_mean and running_var, or neither with training=True",
        )
    if not training:
        return round_like(_affine((wide - old_mean) * bl.rsqrt(old_var + eps), weight, bias), x)

    count = math.prod(wide.shape[axis] for axis in axes)
    if count == 1 and channels:
        raise bl.program_error(
            f"batch_norm cannot train on one value per channel (input shape {wide.shape})",
            hint="use a larger batch, or training=False",
        )
    mean = bl.mean(wide, axis=axes, keepdims=True)
    centered = wide - mean
    variance = bl.mean(centered * centered, axis=axes, keepdims=True)
    y = round_like(_affine(centered * bl.rsqrt(variance + eps), weight, bias), x)
    if old_mean is None:
        return y

    def blend(running: bl.ArrayLike, batch: bl.Tensor) -> bl.Tensor:
        batch = bl.reshape(bl.stop_gradient(batch), (channels,))
        return round_like((1 - momentum) * widen(running) + momentum * batch, running)

    unbiased = variance * (count / (count - 1))
    if not isinstance(count, int):  # a look-up that changes nothing, but raises for one value
        hint = "batch_norm cannot train on one value per channel; use a larger batch"
        is_single = bl.astype(bl.equal(count, 1), bl.int32)
        unbiased = unbiased * bl.take(bl.ones(1), is_single, mode="strict", hint=hint)
    return y, blend(running_mean, mean), blend(running_var, unbiased)
