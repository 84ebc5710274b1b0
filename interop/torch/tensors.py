"""How tensors cross between PyTorch and a compiled function: by DLPack, uncopied.

A tensor whose axes lie in memory in another order, such as a transposed weight, crosses in that
order, and the permutation is part of the compiled function. So results have PyTorch's strides.
"""

from typing import Any

import torch

from ...runtime.array import Array
from ...runtime.cpu.memory import prefer_huge_pages
from ...runtime.device import DLPACK_CUDA, Buffer, Device
from ...runtime.operands import Leaf, as_leaf
from .nodes import axis_order


def default_target(device: torch.device) -> str:
    return str(device) if device.type == "cuda" else "cpu"


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill their memory without gaps or repeats."""
    stride = 1
    for axis in reversed(axis_order(tensor)):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != stride:
            return False
        stride *= tensor.shape[axis]
    return True


def crossing_order(tensor: torch.Tensor) -> list[int]:
    is_permuted = is_dense(tensor) and not tensor.is_contiguous()
    return axis_order(tensor) if is_permuted else list(range(tensor.dim()))


def lent(tensor: torch.Tensor, order: list[int], device: Device) -> Leaf:
    if tensor._is_zerotensor():  # a gradient that autograd knows to be zero has no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return as_leaf(tensor.detach().resolve_neg().permute(order), device)


def empty_as(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def can_be_written(like: torch.Tensor, device: Device) -> bool:
    """Whether kernels on `device` can write such a tensor in place."""
    is_there = device.dlpack_device == (DLPACK_CUDA, like.device.index)
    return (
        like.numel() > 0 and is_dense(like) and (device.name == "cpu" if like.is_cpu else is_there)
    )


def memory_of(tensor: torch.Tensor, order: list[int], device: Device) -> Buffer:
    """The memory of a new tensor that `can_be_written`."""
    if tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return Buffer(device, tensor.data_ptr(), tensor)
    array: Any = lent(tensor, order, device)
    return array.buffer


def received(result: Array, like: torch.Tensor, *, copy: bool) -> torch.Tensor:
    """A result with the shape and the strides of `like`; with `copy`, in PyTorch's memory."""
    if not like.numel():
        return empty_as(like)
    tensor = torch.from_dlpack(result)
    if is_dense(like):
        # Autograd forbids writing to a view that a function returns, so hide that it is one.
        tensor = tensor.as_strided(like.shape, like.stride()).detach()
        if tensor.device == like.device and not copy:
            return tensor
    return empty_as(like).copy_(tensor)
