"""The table's rules for attention. The gradient takes the forward pass's result and statistics."""

import math
from typing import Any

from ....dialects import ten
from ....dialects.sizes import bound
from ....dialects.ten.attention_region import region_of_operands
from ....frontend import api as bl
from ....frontend.array.attention import attention, dropout_factors
from ....frontend.tracing import Tracer, builder, value_of
from ....passes.attention.decomposition import PlainAttention
from .table import Unsupported, rule

SMALL_SCORES = 4
"""Scores of up to this many times the operands' elements are stored for the gradient of a bias.

That takes the five products of any gradient. Going through them in chunks takes nine.
"""


def _scoring(
    q: Any, k: Any, mask: Any, seed: Any, rate: float, causal: bool, scale: Any, is_gradient: bool
) -> ten.Scoring:
    scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
    if not math.isfinite(scale):
        raise Unsupported("with a scale that is not finite")
    shape, wide, extras = (*q.shape[:-1], k.shape[-2]), q.element.accumulator, dict[str, Any]()
    if mask is not None and mask.element.is_float:
        extras["bias"] = bl.broadcast_to(bl.astype(mask, wide.numpy), shape)
    elif mask is not None:
        extras["mask"] = bl.broadcast_to(mask, shape)
    if seed is not None:
        extras["dropout"] = dropout_factors(bl.random.key(seed), shape, wide.numpy, rate)
    values = {name: value_of(x) for name, x in extras.items()}
    return ten.Scoring(scale, causal, False, region_of_operands(values, shape, wide, is_gradient))


@rule("backlit::attention")
def _attention(out: Any, q: Any, k: Any, v: Any, *options: Any) -> Any:
    scoring = _scoring(q, k, *options[:5], is_gradient=False)
    op = ten.AttentionOp(value_of(q), value_of(k), value_of(v), scoring, zeroing=True)
    return list(map(Tracer, builder().insert(op).results))


@rule("backlit::attention_backward")
def _attention_backward(out: Any, grad: Any, q: Any, k: Any, v: Any, mask: Any, *rest: Any) -> Any:
    (*options, result, peak, total, of_mask), b = rest, builder()
    if of_mask:
        operands = sum(bound(x.size) for x in (q, k, v, mask))
        if bound(peak.size * k.shape[-2]) > SMALL_SCORES * operands:
            return _in_chunks(grad, q, k, v, mask, *options)
    delta = bl.sum(bl.astype(grad, peak.dtype) * result, axis=-1)
    tensors = list(map(value_of, (q, k, v, grad, peak, total, delta)))
    op = b.insert(ten.AttentionGradOp(tensors, _scoring(q, k, mask, *options, is_gradient=True)))
    if not of_mask:
        return *map(Tracer, op.results), bl.zeros((), q.dtype)
    plain = PlainAttention(b, op, tensors[:3], op.arrays)
    d_scores = Tracer(plain.cotangents(*tensors[3:])[2])
    sum_to_size = bl.vjp(lambda x: bl.broadcast_to(x, d_scores.shape), bl.astype(mask, peak.dtype))
    return *map(Tracer, plain.backward(*tensors[3:])), *sum_to_size[1](d_scores)


def _in_chunks(grad: Any, q: Any, k: Any, v: Any, bias: Any, seed: Any, *options: Any) -> Any:
    (rate, causal, scale), key = options, None if seed is None else bl.random.key(seed)

    def attend(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return attention(q, k, v, causal=causal, bias=bias, scale=scale, dropout=rate, key=key)

    return bl.vjp(attend, q, k, v, bias)[1](grad)
