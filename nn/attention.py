"""Scaled dot-product attention."""

import math

from ..frontend import api as bl
from ._precision import round_like, widen
from .activations import dropout as drop


def attention(
    q: bl.ArrayLike,
    k: bl.ArrayLike,
    v: bl.ArrayLike,
    mask: bl.ArrayLike = None,
    causal: bool = False,
    *,
    bias: bl.ArrayLike = None,
    scale: float | None = None,
    dropout: float = 0,
    key: bl.ArrayLike = None,
) -> bl.Tensor:
    """softmax(q @ k.mT * scale + bias) @ v, over arrays of (..., length, features).

    A query attends where `mask` is true and, if `causal`, to keys up to its own position.
    One that attends to nothing gives 0. `scale` defaults to 1 / sqrt(features). `dropout` is the
    rate at which attention weights are dropped, and needs the random `key`.
    """
    q, k, v = bl.asarray(q), bl.asarray(k), bl.asarray(v)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise bl.program_error(
            f"attention got the queries {q.type}, the keys {k.type} and the values {v.type}",
            hint="pass the shapes (..., L, E), (..., S, E) and (..., S, V)",
        )
    if dropout and key is None:
        raise bl.program_error("attention with dropout needs a key", hint="pass key=...")
    if mask is not None and bl.result_type(mask) != bl.bool:
        raise bl.program_error(
            f"attention's mask is {bl.asarray(mask).type}",
            hint="pass a boolean mask, or pass numbers to add to the scores as bias=...",
        )
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    scores = widen(q) @ widen(k).mT * scale
    if bias is not None:
        scores = scores + bl.astype(bias, scores.dtype)
    if mask is not None:
        scores = bl.where(mask, scores, -math.inf)
    if causal:
        scores = bl.where(bl.tril(bl.ones(scores.shape[-2:], dtype=bl.bool)), scores, -math.inf)
    if k.shape[-2] == 0:
        return round_like(scores @ widen(v), q)
    shift = bl.max(bl.stop_gradient(scores), axis=-1, keepdims=True)
    exps = bl.exp(scores - bl.where(shift == -math.inf, 0, shift))
    total = bl.sum(exps, axis=-1, keepdims=True)
    weights = exps * (1 / bl.where(total == 0, 1, total))
    if dropout:
        weights = drop(key, weights, dropout)
    return round_like(weights @ widen(v), q)
