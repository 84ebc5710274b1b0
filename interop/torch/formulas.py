"""Decompositions of ops that are a short formula in others, and have none in PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .nodes import aten


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _addbmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """One product, whose inner axis also runs over the batch."""
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


def _trilinear(*args: Any) -> Tensor:
    """A sum over `summed` of a product of three tensors, each of which lacks some axes."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    rank = tensors[0].dim() + len(lacking[0])
    others = lambda axes: [at for at in range(rank) if at not in {axis % rank for axis in axes}]
    letters = lambda axes: "".join(chr(ord("a") + at) for at in others(axes))
    return torch.einsum(f"{','.join(map(letters, lacking))}->{letters(summed)}", *tensors)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norms = _sum_for_each(_wide(v) ** 2, dim).sqrt().reshape(g.shape)
    return (v * (g / norms)).to(v.dtype), norms


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple:
    """w = g v / n  =>  dg = sum(dw v) / n, dv = g / n (dw - v dg / n)"""
    dg = _sum_for_each(_wide(grad) * v, dim).reshape(g.shape) / norms
    return (g / norms * (grad - v * (dg / norms))).to(v.dtype), dg.to(g.dtype)


def _sum_for_each(x: Tensor, dim: int) -> Tensor:
    axes = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    return x.sum(axes) if axes else x


# Distances. The differences of all pairs fuse into their reduction, and are never stored.


def _length(differences: Tensor, p: float) -> Tensor:
    if not differences.shape[-1]:
        return differences.new_zeros(differences.shape[:-1])
    return torch.linalg.vector_norm(differences, p, -1)


def _slopes(grad: Tensor, differences: Tensor, p: float, lengths: Tensor) -> Tensor:
    """The gradient for each difference d: dy sign(d) (|d| / length)^(p - 1), and 0 where d is 0."""
    grad, lengths, size = grad[..., None], lengths[..., None], differences.abs()
    if p == 0:
        return torch.zeros_like(differences)
    if p == 2:
        return differences * torch.where(lengths == 0, 0, grad / lengths)
    share = 1 if p == 1 else size == lengths if p == math.inf else (size / lengths) ** (p - 1)
    return torch.where(differences == 0, 0, grad * differences.sign() * share)


def _cdist(x: Tensor, y: Tensor, p: float, mode: int | None) -> Tensor:
    return _length(x[..., :, None, :] - y[..., None, :, :], p)


def _cdist_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, lengths: Tensor) -> Tensor:
    return _slopes(grad, x[..., :, None, :] - y[..., None, :, :], p, lengths).sum(-2)


def _pair_numbers(x: Tensor) -> tuple[Tensor, Tensor]:
    """For rows i and j, the number of their pair among those with i < j; and whether i < j."""
    steps = torch.arange(x.shape[0], device=x.device)
    low, high = torch.minimum(steps[:, None], steps), torch.maximum(steps[:, None], steps)
    return low * (2 * x.shape[0] - low - 3) // 2 + high - 1, steps[:, None] < steps


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0] * (x.shape[0] - 1) // 2
    numbers, is_upper = _pair_numbers(x)
    places, lengths = torch.where(is_upper, numbers, count).flatten(), _cdist(x, x, p, None)
    return x.new_zeros(count + 1).scatter(0, places, lengths.flatten())[:count].clone()


def _pdist_backward(grad: Tensor, x: Tensor, p: float, lengths: Tensor) -> Tensor:
    if not grad.numel():
        return torch.zeros_like(x)
    numbers, is_upper = _pair_numbers(x)
    square = lambda pairs: torch.where(is_upper | is_upper.T, pairs[numbers], 0)
    return _cdist_backward(square(grad), x, x, p, square(lengths))


def _zeros(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


def _copied(view: Any) -> Callable[..., Any]:
    copy = lambda x: x.clone(memory_format=torch.contiguous_format)

    def decompose(*args: Any) -> Any:
        result = view(*args)
        return copy(result) if isinstance(result, Tensor) else list(map(copy, result))

    return decompose


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.addbmm.default: _addbmm,
    aten._trilinear.default: _trilinear,
    aten._weight_norm_interface.default: _weight_norm,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.dist.default: lambda x, y, p=2: torch.linalg.vector_norm(x - y, p),
    aten._cdist_forward.default: _cdist,
    aten._cdist_backward.default: _cdist_backward,
    aten._pdist_forward.default: _pdist,
    aten._pdist_backward.default: _pdist_backward,
    aten._efficientzerotensor.default: _zeros,
    aten.as_strided_copy.default: _copied(aten.as_strided),
    aten.narrow_copy.default: _copied(aten.narrow),
    aten.permute_copy.default: _copied(aten.permute),
    aten.unbind_copy.int: _copied(aten.unbind),
    aten.view_copy.default: _copied(aten.reshape),
}
