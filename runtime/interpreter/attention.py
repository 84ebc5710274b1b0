"""Attention on the `numpy` target. It stores the scores, and rounds only its results."""

from collections.abc import Sequence

import numpy as np

from ...dialects import ten
from ...dialects.types import dtype_of
from .numerics import Array, matmul, rounded, widened


def evaluate_attention(op: ten.AttentionOp, *operands: Array) -> list[Array]:
    (q, k, v), extras = _split(op, operands)
    scores = _scores(op, q, k, extras)
    peak = scores.max(axis=-1, initial=-np.inf)
    exps = _exps(scores, peak)
    total = exps.sum(axis=-1)
    divisor = np.where(total == 0, 1, total) if op.zeroing else total
    out = matmul(exps * extras.get("dropout", 1), v) / divisor[..., None]
    return [rounded(out, dtype_of(op.results[0])), peak, total]


def evaluate_attention_grad(op: ten.AttentionGradOp, *operands: Array) -> list[Array]:
    (q, k, v, dout, peak, total, delta), extras = _split(op, operands)
    dropout, scale = extras.get("dropout", 1), op.scale.data
    p = _exps(_scores(op, q, k, extras), peak) / np.where(total == 0, 1, total)[..., None]
    dp = matmul(dout, v.mT) * dropout
    ds = np.where(extras.get("mask", True), p * (dp - delta[..., None]), 0)
    ds = np.tril(ds) if op.causal else ds
    gradients = matmul(ds, k) * scale, matmul(ds.mT, q) * scale, matmul((p * dropout).mT, dout)
    return [rounded(each, dtype_of(op.results[0])) for each in gradients]


def _split(op: ten.Attending, operands: Sequence[Array]) -> tuple[list[Array], dict[str, Array]]:
    count = len(op.ROLES)
    return list(map(widened, operands[:count])), dict(zip(op.extras, operands[count:], strict=True))


def _scores(op: ten.Attending, q: Array, k: Array, extras: dict[str, Array]) -> Array:
    scores = matmul(q, k.mT) * op.scale.data + extras.get("bias", 0)
    if "mask" in extras:
        scores = np.where(extras["mask"], scores, extras.get("fill", -np.inf))
    if op.causal:
        scores = np.where(np.tri(*op.score_shape[-2:], dtype=bool), scores, -np.inf)
    return scores


def _exps(scores: Array, peak: Array) -> Array:
    return np.exp(scores - np.where(peak == -np.inf, 0, peak)[..., None])
