"""Stands in for a fake tensor whose sizes vary, so that the rules see backlit's sizes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ...dialects.sizes import Values, VaryingSizeError, bound, evaluated


class Bounded(torch.Tensor):
    """Its `shape`, strides and `numel` may be `Size`s. All else is as at their bounds."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # pyright: ignore[reportAssignmentType]
    _sizes: tuple[int, ...]
    _strides: tuple[int, ...]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        raise VaryingSizeError(f"{op} needs a tensor of one shape")

    @property
    def shape(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._sizes

    def size(self, dim: int | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._sizes if dim is None else self._sizes[dim]

    def stride(self, dim: int | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> int:
        return math.prod(self._sizes)

    def __len__(self) -> int:
        return int(self._sizes[0])

    def is_contiguous(self, *args: Any, **options: Any) -> bool:
        """In every call, and not only at the bounds."""
        pairs = sorted(zip(self._strides, self._sizes), key=lambda pair: bound(pair[0]))
        long = [(stride, size) for stride, size in pairs if size != 1]
        is_dense = all(
            stride == math.prod(size for _, size in long[:at])
            for at, (stride, _) in enumerate(long)
        )
        return is_dense and super().is_contiguous(*args, **options)

    def __repr__(self, **options: Any) -> str:
        return f"Bounded({list(self._sizes)}, {self.dtype})"


@lru_cache(maxsize=1 << 12)
def bounded(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Bounded:
    largest = [*map(bound, sizes)], [*map(bound, strides)]
    like = torch.Tensor._make_wrapper_subclass(Bounded, *largest, dtype=dtype, device=device)
    like._sizes, like._strides = sizes, strides
    return like


def at_sizes(likes: Sequence[Any], values: Values) -> list[Any]:
    """The fakes of some tensors in one call."""
    made: dict[int, Bounded] = {}
    for like in likes:
        if isinstance(like, Bounded) and id(like) not in made:
            real = (tuple(evaluated(n, values) for n in x) for x in (like.shape, like.stride()))
            made[id(like)] = bounded(*real, like.dtype, like.device)
    return [made.get(id(like), like) for like in likes]
