"""Scaled dot-product attention, the one layer that is an op. `nn` offers it with the others."""

import math
from collections.abc import Callable
from numbers import Real

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import surely, varies
from ...dialects.types import BOOL, I64, Shape, dtype_of
from ..eager import staged
from ..locations import error
from ..tensor import ArrayLike, DTypeLike, Tensor
from ..tracing import Tracer, builder, value_of
from .attention_functions import traced_into
from .creation import asarray, astype
from .elementwise import divide, where
from .manipulation import broadcast_to, expand_dims, reshape
from .promotion import broadcast
from .random import uniform
from .type_queries import isdtype, result_type


@staged
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike = None,
    causal: bool = False,
    *,
    bias: ArrayLike = None,
    scale: ArrayLike = None,
    dropout: ArrayLike = 0,
    key: ArrayLike = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
) -> Tensor:
    """softmax(q @ k.mT * scale + bias) @ v, over arrays of (..., heads, length, features).

    A query attends where `mask` is true and, if `causal`, to keys up to its own position.
    One that attends to nothing gives 0. `scale` defaults to 1 / sqrt(features). `dropout` is the
    rate at which attention weights are dropped, and needs the random `key`.

    As in FlexAttention, `score_mod(score, batch, head, i, j)` gives a new score after the bias, and
    `mask_mod(batch, head, i, j)` is a further mask. Both work on scalars, and may read arrays.

    Leading axes broadcast. If `k` or `v` has a divisor of `q`'s number of heads, each of its heads
    serves a group of neighbouring query heads. No array of length by length is stored.
    """
    q, k, v = asarray(q), asarray(k), asarray(v)
    types = f"the queries {q.type}, the keys {k.type} and the values {v.type}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise error(
            f"attention got {types}",
            hint="pass the shapes (..., L, E), (..., S, E) and (..., S, V)",
        )
    drops = not (isinstance(dropout, Real) and dropout == 0)
    if drops and key is None:
        raise error("attention with dropout needs a key", hint="pass key=...")
    extras = {name: asarray(x) for name, x in (("bias", bias), ("mask", mask)) if x is not None}
    if "mask" in extras and extras["mask"].dtype != np.bool:
        raise error(
            f"attention's mask is {extras['mask'].type}",
            hint="pass a boolean mask, or pass numbers to add to the scores as bias=...",
        )

    dtype = result_type(q, k, v)
    dtype = dtype if isdtype(dtype, "real floating") else np.float32
    wide = np.float64 if dtype == np.float64 else np.float32
    queries = q
    if scale is None and varies(q.shape[-1]):
        scale = q.shape[-1] ** -0.5
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif not (isinstance(scale, Real) and math.isfinite(scale)):
        queries, scale = astype(q, wide) * scale, 1
    matrices = [astype(x, dtype) for x in (queries, _per_head(k, q), _per_head(v, q))]

    lengths = q.shape[-2], k.shape[-2]
    shape = broadcast([(*x.shape[:-2], *lengths) for x in matrices])
    if shape is None:
        hint = "their leading axes must broadcast, or the keys' heads must divide the queries'"
        raise error(f"attention got {types}", hint=hint)
    for name, x in extras.items():
        if (grown := broadcast([shape, x.shape])) is None or grown[-2:] != lengths:
            problem = f"attention's {name} is {x.type}, but its scores have the shape {shape}"
            raise error(problem, hint=f"pass a {name} that broadcasts to the scores")
        shape = grown
    if "bias" in extras:
        extras["bias"] = astype(extras["bias"], wide)
    if drops:
        extras["dropout"] = dropout_factors(key, shape, wide, dropout)
    queries, k, v = (broadcast_to(x, (*shape[:-2], *x.shape[-2:])) for x in matrices)
    region = None
    if 0 not in shape:
        b = ten.ScoreBuilder(shape, dtype_of(value_of(k)).accumulator, builder().location)
        read = {name: b.at_score(value_of(x)) for name, x in extras.items()}
        region = _score_region(b, shape, read, score_mod, mask_mod)
    scoring = ten.Scoring(float(scale), bool(causal), False, region)
    op = ten.AttentionOp(value_of(queries), value_of(k), value_of(v), scoring, zeroing=True)
    result = Tracer(builder().insert(op).results[0])
    return astype(result, q.dtype) if isdtype(q.dtype, "real floating") else result


def _score_region(
    b: ten.ScoreBuilder,
    shape: Shape,
    read: dict[str, SSAValue],
    score_mod: Callable[..., ArrayLike] | None,
    mask_mod: Callable[..., ArrayLike] | None,
) -> ten.ScoreRegion | None:
    """The bias, then `score_mod`, then the masks. `read` holds the arguments at one score."""
    (score,) = b.inputs
    masks = [read["mask"]] if "mask" in read else []
    if "bias" in read:
        score = b.add(score, read["bias"])
    place = {} if score_mod is None and mask_mod is None else _place(b, shape)
    if score_mod is not None:
        changed = traced_into(b, "score_mod", score_mod, {"score": score, **place})
        if dtype_of(changed) is BOOL:
            raise error("score_mod returns a boolean", hint="pass a condition as mask_mod=...")
        score = b.cast(changed, dtype_of(score))
    if mask_mod is not None:
        masks.append(traced_into(b, "mask_mod", mask_mod, place))
        if dtype_of(masks[-1]) is not BOOL:
            hint = "return a condition, such as i >= j; to change the scores, pass score_mod=..."
            raise error(f"mask_mod returns {masks[-1].type}", hint=hint)
    for mask in masks:
        score = b.select(mask, score, -math.inf)
    return b.finish(score, factor=read.get("dropout"))


def _place(b: ten.ScoreBuilder, shape: Shape) -> dict[str, SSAValue]:
    """The head is the axis before the queries. `batch` counts through all the axes before that."""
    *outer, i, j = b.indices
    head = outer.pop() if outer else b.full((), 0, I64)
    batch = outer[0] if outer else b.full((), 0, I64)
    for index, extent in zip(outer[1:], shape[1:]):
        batch = b.add(b.mul(batch, extent), index)
    return {"batch": batch, "head": head, "i": i, "j": j}


def dropout_factors(key: ArrayLike, shape: Shape, dtype: DTypeLike, rate: ArrayLike) -> Tensor:
    """What `nn.dropout` makes of ones."""
    if isinstance(rate, Real) and not 0 <= float(rate) <= 1:
        raise error(f"the dropout rate is {rate}", hint="pass a rate from 0 to 1")
    kept = astype(divide(1, 1 - rate), dtype)
    return where(uniform(key, shape) >= rate, kept, 0)


def _per_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values with each head repeated for its group of query heads, if they have groups."""
    if min(x.ndim, q.ndim) < 3:
        return x
    *batch, heads, length, width = x.shape
    if heads in (0, 1) or not surely(heads < q.shape[-3]) or q.shape[-3] % heads:
        return x
    grouped = (*batch, heads, q.shape[-3] // heads, length, width)
    repeated = broadcast_to(expand_dims(x, axis=-3), grouped)
    return reshape(repeated, (*batch, q.shape[-3], length, width))
