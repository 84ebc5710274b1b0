"""Layers compute in float32 or wider, and round once."""

from ..frontend import api as bl


def widen(x: bl.ArrayLike) -> bl.Tensor:
    """`x` in float32, or in float64 if that is its type."""
    x = bl.asarray(x)
    return x if x.dtype == bl.float64 else bl.astype(x, bl.float32)


def round_like(result: bl.Tensor, x: bl.ArrayLike) -> bl.Tensor:
    """`result` in the type of `x`, if that is a floating type."""
    dtype = bl.result_type(x)
    return bl.astype(result, dtype) if bl.isdtype(dtype, "real floating") else result
