"""Layers and losses, as functions of their inputs and weights. They follow PyTorch."""

from ..frontend.array.attention import attention
from . import init
from .activations import dropout, gelu, log_softmax, logsumexp, relu, sigmoid, silu, softmax
from .convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d
from .lookup import embedding, one_hot
from .losses import cross_entropy, nll_loss
from .normalization import batch_norm, group_norm, layer_norm, rms_norm
from .pooling import adaptive_avg_pool2d, avg_pool2d, avg_pool3d, max_pool2d, max_pool3d
from .recurrent import gru, lstm, rnn
from .resampling import interpolate

__all__ = [
    "adaptive_avg_pool2d",
    "attention",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "group_norm",
    "gru",
    "init",
    "interpolate",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "lstm",
    "max_pool2d",
    "max_pool3d",
    "nll_loss",
    "one_hot",
    "relu",
    "rms_norm",
    "rnn",
    "sigmoid",
    "silu",
    "softmax",
]
