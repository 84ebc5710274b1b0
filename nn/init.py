"""Starting weights with PyTorch's keys, shapes and distributions. Each function returns a dict."""

import math

from ..frontend import api as bl
from .windows import each_axis

__all__ = [
    "batch_norm",
    "conv2d",
    "embedding",
    "gru",
    "layer_norm",
    "linear",
    "lstm",
    "rms_norm",
    "rnn",
]

Params = dict[str, bl.Tensor]


def _uniform(
    key: bl.ArrayLike, shapes: dict[str, tuple[int, ...]], fan: int, dtype: bl.DTypeLike
) -> Params:
    bound = 1 / math.sqrt(fan) if fan > 0 else 0.0
    return {
        name: bl.random.uniform(bl.random.fold_in(key, index), shape, dtype, -bound, bound)
        for index, (name, shape) in enumerate(shapes.items())
    }


def _weight_and_bias(
    key: bl.ArrayLike, shape: tuple[int, ...], bias: bool, dtype: bl.DTypeLike
) -> Params:
    shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return _uniform(key, shapes, math.prod(shape[1:]), dtype)


def linear(
    key: bl.ArrayLike,
    in_features: int,
    out_features: int,
    *,
    bias: bool = True,
    dtype: bl.DTypeLike = "float32",
) -> Params:
    """`weight` and `bias` for `x @ weight.T + bias`, uniform within ±1 / sqrt(in_features)."""
    return _weight_and_bias(key, (out_features, in_features), bias, dtype)


def conv2d(
    key: bl.ArrayLike,
    in_channels: int,
    out_channels: int,
    kernel_size: int | tuple[int, int],
    *,
    groups: int = 1,
    bias: bool = True,
    dtype: bl.DTypeLike = "float32",
) -> Params:
    """`weight` and `bias`, uniform within ±1 / sqrt(the inputs of one output)."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise bl.program_error(
            f"{groups} groups do not divide {in_channels} input and {out_channels} output channels",
            hint="pass a common divisor",
        )
    window = each_axis("conv2d", "kernel_size", kernel_size, 1, 2)
    return _weight_and_bias(key, (out_channels, in_channels // groups, *window), bias, dtype)


def embedding(
    key: bl.ArrayLike, num_embeddings: int, embedding_dim: int, *, dtype: bl.DTypeLike = "float32"
) -> Params:
    """`weight`, from the standard normal distribution."""
    return {"weight": bl.random.normal(key, (num_embeddings, embedding_dim), dtype)}


def layer_norm(shape: int | tuple[int, ...], *, dtype: bl.DTypeLike = "float32") -> Params:
    """`weight` of ones and `bias` of zeros."""
    return {"weight": bl.ones(shape, dtype=dtype), "bias": bl.zeros(shape, dtype=dtype)}


def rms_norm(shape: int | tuple[int, ...], *, dtype: bl.DTypeLike = "float32") -> Params:
    """`weight` of ones."""
    return {"weight": bl.ones(shape, dtype=dtype)}


def batch_norm(channels: int, *, dtype: bl.DTypeLike = "float32") -> Params:
    """`weight` and `running_var` of ones, `bias` and `running_mean` of zeros."""
    return layer_norm(channels, dtype=dtype) | {
        "running_mean": bl.zeros(channels, dtype=dtype),
        "running_var": bl.ones(channels, dtype=dtype),
    }


def _recurrent(
    key: bl.ArrayLike,
    gates: int,
    inputs: int,
    hidden: int,
    layers: int,
    bias: bool,
    bidirectional: bool,
    projection: int,
    dtype: bl.DTypeLike,
) -> Params:
    if min(inputs, hidden, layers) < 1 or not 0 <= projection < hidden:
        raise bl.program_error(
            f"cannot make {layers} layers with input size {inputs}, hidden size {hidden} "
            f"and projection size {projection}",
            hint="pass positive sizes, and a projection smaller than the hidden size",
        )
    output, suffixes = projection or hidden, ["", "_reverse"][: 1 + bidirectional]
    shapes: dict[str, tuple[int, ...]] = {}
    for layer in range(layers):
        for name in (f"l{layer}{suffix}" for suffix in suffixes):
            width = output * len(suffixes) if layer else inputs
            shapes[f"weight_ih_{name}"] = (gates * hidden, width)
            shapes[f"weight_hh_{name}"] = (gates * hidden, output)
            if bias:
                shapes[f"bias_ih_{name}"] = shapes[f"bias_hh_{name}"] = (gates * hidden,)
            if projection:
                shapes[f"weight_hr_{name}"] = (projection, hidden)
    return _uniform(key, shapes, hidden, dtype)


def lstm(
    key: bl.ArrayLike,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bias: bool = True,
    bidirectional: bool = False,
    proj_size: int = 0,
    dtype: bl.DTypeLike = "float32",
) -> Params:
    """The `params` of `bl.nn.lstm`, uniform within ±1 / sqrt(hidden_size)."""
    return _recurrent(
        key, 4, input_size, hidden_size, num_layers, bias, bidirectional, proj_size, dtype
    )


def gru(
    key: bl.ArrayLike,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bias: bool = True,
    bidirectional: bool = False,
    dtype: bl.DTypeLike = "float32",
) -> Params:
    """The `params` of `bl.nn.gru`, uniform within ±1 / sqrt(hidden_size)."""
    return _recurrent(key, 3, input_size, hidden_size, num_layers, bias, bidirectional, 0, dtype)


def rnn(
    key: bl.ArrayLike,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bias: bool = True,
    bidirectional: bool = False,
    dtype: bl.DTypeLike = "float32",
) -> Params:
    """The `params` of `bl.nn.rnn`, uniform within ±1 / sqrt(hidden_size)."""
    return _recurrent(key, 1, input_size, hidden_size, num_layers, bias, bidirectional, 0, dtype)
