"""Decomposes the `_foreach_*` ops, which take lists, into one op for each tensor.

`updates` finds the lists again, for a whole optimizer at once, and so treats one that is written
with these ops like one that loops over its parameters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .nodes import aten

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign sin
    sinh sqrt sub tan tanh trunc
"""


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


def _power_sum(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return (x.to(dtype or x.dtype).abs() ** ord).sum()


_PER_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(aten, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "powsum": _power_sum,
    "zero": torch.zeros_like,
}
_UNTRACED = {("addcdiv", "Tensor"), ("addcmul", "Tensor")}
"""They read numbers from a tensor, which Dynamo refuses."""


def _mapped(function: Callable[..., Any]) -> Callable[..., list[Tensor]]:
    def decompose(*args: Any, **options: Any) -> list[Tensor]:
        count = next(len(x) for x in args if isinstance(x, list | tuple))
        columns = (x if isinstance(x, list | tuple) else [x] * count for x in args)
        return [function(*row, **options) for row in zip(*columns, strict=True)]

    return decompose


LISTS: dict[Any, Callable[..., Any]] = {
    getattr(packet, overload): _mapped(function)
    for name, function in _PER_TENSOR.items()
    if (packet := getattr(aten, f"_foreach_{name}", None))  # some are newer than PyTorch 2.9
    for overload in packet.overloads()
    if not overload.endswith("out") and (name, overload) not in _UNTRACED
}
