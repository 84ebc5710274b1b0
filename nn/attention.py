"""Scaled dot-product attention."""

import math
from numbers import Real

import numpy as np

from ..frontend import api as bl
from ..frontend.attention import attend
from ..frontend.tracing import staged
from ._precision import round_like, widen
from .activations import dropout as drop


@staged
def attention(
    q: bl.ArrayLike,
    k: bl.ArrayLike,
    v: bl.ArrayLike,
    mask: bl.ArrayLike = None,
    causal: bool = False,
    *,
    bias: bl.ArrayLike = None,
    scale: bl.ArrayLike = None,
    dropout: bl.ArrayLike = 0,
    key: bl.ArrayLike = None,
) -> bl.Tensor:
    """softmax(q @ k.mT * scale + bias) @ v, over arrays of (..., heads, length, features).

    A query attends where `mask` is true and, if `causal`, to keys up to its own position.
    One that attends to nothing gives 0. `scale` defaults to 1 / sqrt(features). `dropout` is the
    rate at which attention weights are dropped, and needs the random `key`.

    Leading axes broadcast. If `k` or `v` has a divisor of `q`'s number of heads, each of its heads
    serves a group of neighbouring query heads. No array of length by length is stored.
    """
    q, k, v = bl.asarray(q), bl.asarray(k), bl.asarray(v)
    types = f"the queries {q.type}, the keys {k.type} and the values {v.type}"
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise bl.program_error(
            f"attention got {types}",
            hint="pass the shapes (..., L, E), (..., S, E) and (..., S, V)",
        )
    drops = not (isinstance(dropout, Real) and dropout == 0)
    if drops and key is None:
        raise bl.program_error("attention with dropout needs a key", hint="pass key=...")
    extras = {name: bl.asarray(x) for name, x in (("bias", bias), ("mask", mask)) if x is not None}
    if "mask" in extras and extras["mask"].dtype != bl.bool:
        raise bl.program_error(
            f"attention's mask is {extras['mask'].type}",
            hint="pass a boolean mask, or pass numbers to add to the scores as bias=...",
        )

    dtype = bl.result_type(q, k, v)
    dtype = dtype if bl.isdtype(dtype, "real floating") else bl.float32
    wide = bl.float64 if dtype == bl.float64 else bl.float32
    queries = q
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif not (isinstance(scale, Real) and math.isfinite(scale)):
        queries, scale = widen(q) * scale, 1
    matrices = [bl.astype(x, dtype) for x in (queries, _per_head(k, q), _per_head(v, q))]

    lengths = q.shape[-2], k.shape[-2]
    shape = _broadcast([*((*x.shape[:-2], *lengths) for x in matrices)])
    if shape is None:
        hint = "their leading axes must broadcast, or the keys' heads must divide the queries'"
        raise bl.program_error(f"attention got {types}", hint=hint)
    for name, x in extras.items():
        if (grown := _broadcast([shape, x.shape])) is None or grown[-2:] != lengths:
            problem = f"attention's {name} is {x.type}, but its scores have the shape {shape}"
            raise bl.program_error(problem, hint=f"pass a {name} that broadcasts to the scores")
        shape = grown
    if "bias" in extras:
        extras["bias"] = bl.astype(extras["bias"], wide)
    extras = {name: bl.broadcast_to(x, shape) for name, x in extras.items()}
    if drops:
        extras["dropout"] = drop(key, bl.ones(shape, dtype=wide), dropout)
    queries, k, v = (bl.broadcast_to(x, (*shape[:-2], *x.shape[-2:])) for x in matrices)
    return round_like(attend(queries, k, v, float(scale), bool(causal), **extras), q)


def _per_head(x: bl.Tensor, q: bl.Tensor) -> bl.Tensor:
    """Keys or values with each head repeated for its group of query heads, if they have groups."""
    if min(x.ndim, q.ndim) < 3 or not 1 < x.shape[-3] < q.shape[-3] or q.shape[-3] % x.shape[-3]:
        return x
    *batch, heads, length, width = x.shape
    grouped = (*batch, heads, q.shape[-3] // heads, length, width)
    repeated = bl.broadcast_to(bl.expand_dims(x, axis=-3), grouped)
    return bl.reshape(repeated, (*batch, q.shape[-3], length, width))


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
