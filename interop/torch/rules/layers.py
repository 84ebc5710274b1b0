"""The table's rules for random numbers and attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .... import nn
from ....frontend import api as bl
from ..operators import random_numbers
from .table import rule


@rule("backlit::random")
def _random(out: Tensor, seed: Any, size: Sequence[int], normal: bool, device: Any) -> Any:
    return random_numbers(seed, tuple(size), normal)


@rule("backlit::attention")
def _attention(out: Any, q: Any, k: Any, v: Any, mask: Any, seed: Any, *options: Any) -> Any:
    rate, causal, scale = options[:3]
    mask, bias = (None, mask) if mask is not None and mask.element.is_float else (mask, None)
    key = None if seed is None else bl.random.key(seed)
    return nn.attention(q, k, v, mask, causal, bias=bias, scale=scale, dropout=rate, key=key)


@rule("backlit::attention_backward")
def _attention_backward(out: Any, grad: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Any:
    if mask is not None and mask.element.is_float:
        return bl.vjp(lambda *inputs: _attention(None, *inputs, *rest), q, k, v, mask)[1](grad)
    gradients = bl.vjp(lambda *inputs: _attention(None, *inputs, mask, *rest), q, k, v)[1](grad)
    return *gradients, bl.zeros((), q.dtype)
