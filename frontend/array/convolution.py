"""`ten.conv` for traced arrays. The layers of `nn`, and PyTorch's rules, are written with it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...dialects.ten import ConvOp
from ..eager import staged
from ..tensor import ArrayLike, Tensor
from ..tracing import Tracer, builder, value_of


@staged
def convolve(
    gives: str, lhs: ArrayLike, rhs: ArrayLike, shape: Sequence[int], *window: Any, **options: Any
) -> Tensor:
    """The "input", "weight" or "output" of a convolution, from the other two in that order."""
    op = ConvOp(gives, [value_of(lhs), value_of(rhs)], shape, *window, **options)
    return Tracer(builder().value(op))
