"""Attention on the `numpy` target. It stores the scores, and rounds only its results."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import dtype_of
from .numerics import Array, matmul, rounded, widened
from .rules import RULES, rule


@rule(ten.AttentionOp)
def evaluate_attention(op: ten.AttentionOp, *operands: Array) -> list[Array]:
    (q, k, v), arrays = map(widened, operands[:3]), operands[3:]
    (scores,), factor = run_region(op, arrays, matmul(q, k.mT) * op.scale.data)
    peak = scores.max(axis=-1, initial=-np.inf)
    exps = _exps(scores, peak)
    total = exps.sum(axis=-1)
    divisor = np.where(total == 0, 1, total) if op.zeroing else total
    out = matmul(exps * factor, v) / divisor[..., None]
    return [rounded(out, dtype_of(op.results[0])), peak, total]


@rule(ten.AttentionGradOp)
def evaluate_attention_grad(op: ten.AttentionGradOp, *operands: Array) -> list[Array]:
    (q, k, v, dout, peak, total, delta), arrays = map(widened, operands[:7]), operands[7:]
    scale = op.scale.data
    product = matmul(q, k.mT) * scale
    (scores, _), factor = run_region(op, arrays, product, np.zeros((), product.dtype))
    p = _exps(scores, peak) / np.where(total == 0, 1, total)[..., None]
    dscores = p * (matmul(dout, v.mT) * factor - delta[..., None])
    (_, ds), _ = run_region(op, arrays, product, dscores)
    gradients = matmul(ds, k) * scale, matmul(ds.mT, q) * scale, matmul((p * factor).mT, dout)
    return [rounded(each, dtype_of(op.results[0])) for each in gradients]


def run_region(
    op: ten.Attending, arrays: Sequence[Array], *inputs: Array
) -> tuple[list[Array], Array | int]:
    """The outputs of the score region for all the scores, under the causal mask; and its factor."""
    shape, outputs, factor = op.score_shape, inputs, 1
    if (region := op.score_region) and 0 not in shape:
        given = (*inputs, *np.indices(shape, np.int64, sparse=True), *arrays)
        values: dict[SSAValue, Array] = dict(zip(region.block.args, given, strict=True))
        for each in region.ops:
            result, operands = each.results[0], [values[x] for x in each.operands]
            if isinstance(each, ten.Elementwise):
                value = each.evaluate(operands, dtype_of(each.inputs[-1]), dtype_of(result))
            else:  # a constant or a gather
                value = RULES[type(each)](each, *operands[:1], *np.broadcast_arrays(*operands[1:]))
            values[result] = np.asarray(value)
        outputs = [np.broadcast_to(values[x], shape) for x in region.outputs]
        factor = 1 if region.factor is None else values[region.factor]
    if op.causal:
        seen = np.tri(*shape[-2:], dtype=bool)
        outputs = [np.where(seen, x, fill) for x, fill in zip(outputs, (-np.inf, 0))]
    return list(outputs), factor


def _exps(scores: Array, peak: Array) -> Array:
    return np.exp(scores - np.where(peak == -np.inf, 0, peak)[..., None])
