"""How tensors cross between PyTorch and a compiled function: by address or DLPack, uncopied.

A tensor whose axes lie in memory in another order, such as a transposed weight, crosses in that
order, and the permutation is part of the compiled function. So results have PyTorch's strides.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from ...dialects.types import BY_NUMPY_NAME
from ...runtime.array import Array
from ...runtime.cpu.memory import prefer_huge_pages
from ...runtime.device import DLPACK_CUDA, Buffer, Device
from ...runtime.operands import Leaf, as_leaf
from ...runtime.plan import Spec
from .nodes import axis_order

_NUMPY_TYPES = {getattr(torch, name): dtype.numpy for name, dtype in BY_NUMPY_NAME.items()}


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
    if device.name == "cpu" and tensor.is_cpu and not tensor.is_neg():
        # DLPack takes ten times as long, which counts for the many tensors of an optimizer.
        x = tensor if order == sorted(order) else tensor.detach().permute(order)
        # A CPU's kernels read at any address. Weights that are mapped from a file lie at odd ones.
        if x.is_contiguous() and (address := x.data_ptr()):
            return Array(Spec(x.shape, _NUMPY_TYPES[x.dtype]), Buffer(device, address, x))
    return as_leaf(tensor.detach().resolve_neg().permute(order), device)


def overlapping(leaves: Sequence[Leaf]) -> set[int]:
    """The positions of the leaves that share memory with another."""
    starts = [(x.buffer.address, at, x.nbytes) for at, x in enumerate(leaves) if type(x) is Array]
    found, end, longest = set[int](), 0, 0
    for start, at, size in sorted(starts):
        if start < end:
            found |= {at, longest}
        if start + size > end:
            end, longest = start + size, at
    return found


def empty_as(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def can_be_written(like: torch.Tensor, device: Device) -> bool:
    """Whether kernels on `device` can write such a tensor in place."""
    is_there = device.dlpack_device == (DLPACK_CUDA, like.device.index)
    return (
        like.numel() != 0 and is_dense(like) and (device.name == "cpu" if like.is_cpu else is_there)
    )


def memory_of(tensor: torch.Tensor, order: list[int], device: Device) -> Buffer:
    """The memory of a new tensor that `can_be_written`."""
    if tensor.is_cpu:
        prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return Buffer(device, tensor.data_ptr(), tensor)
    array: Any = lent(tensor, order, device)
    return array.buffer


def received(result: Array, like: torch.Tensor, order: list[int], *, copy: bool) -> torch.Tensor:
    """A result with the shape and the strides of `like`; with `copy`, in PyTorch's memory.

    It crosses in `order`, which was chosen for all sizes. Strides that have gaps in some calls may
    be dense in this one, and yet in another order.
    """
    if not like.numel():
        return empty_as(like)
    lies_alike = is_dense(like) and (order != sorted(order) or like.is_contiguous())
    if like.device.type == result.buffer.device.name == "cpu" and lies_alike and not copy:
        memory: Any = (ctypes.c_char * result.nbytes).from_address(result.buffer.address)
        memory.owner = result  # and the tensor keeps `memory` alive
        return torch.frombuffer(memory, dtype=like.dtype).as_strided_(like.shape, like.stride())
    tensor = torch.from_dlpack(result)
    if lies_alike:
        # Autograd forbids writing to a view that a function returns, so hide that it is one.
        tensor = tensor.as_strided(like.shape, like.stride()).detach()
        if tensor.device == like.device and not copy:
            return tensor
    return empty_as(like).copy_(tensor)
