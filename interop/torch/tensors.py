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


def can_be_written(like: torch.Tensor, device: Device) -> bool:
    """Whether kernels on `device` can write such a tensor in place."""
    is_there = device.dlpack_device == (DLPACK_CUDA, like.device.index)
    return (
        like.numel() != 0 and is_dense(like) and (device.name == "cpu" if like.is_cpu else is_there)
    )


class Crossing:
    """One argument or result at the sizes of a call. Fakes are slow to ask, so it asks once.

    It crosses in `order`, which was chosen for all sizes. Strides that have gaps in some calls may
    be dense in this one, and yet in another order.
    """

    __slots__ = (
        "_device",
        "_is_plain",
        "_lies_alike",
        "_order",
        "_spec",
        "_strides",
        "dtype",
        "shape",
    )

    def __init__(self, like: torch.Tensor, order: list[int]) -> None:
        self.shape, self.dtype = torch.Size(like.shape), like.dtype
        self._strides, self._device, self._order = like.stride(), like.device, order
        self._spec = Spec(tuple(self.shape[axis] for axis in order), _NUMPY_TYPES[like.dtype])
        self._lies_alike = is_dense(like) and (order != sorted(order) or like.is_contiguous())
        self._is_plain = self._lies_alike and self._device.type == "cpu" and 0 not in self.shape
        """Whether it is one run of the host's memory, which can cross by its address."""

    def lent(self, tensor: torch.Tensor, device: Device) -> Leaf:
        """`tensor` has the shape and the type of the crossing."""
        if tensor._is_zerotensor():  # a gradient that autograd knows to be zero has no memory
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if device.name == "cpu" and tensor.is_cpu and not tensor.is_neg():
            # DLPack takes ten times as long, which counts for the many tensors of an optimizer.
            is_as_traced = self._is_plain and tensor.stride() == self._strides
            is_run = is_as_traced or tensor.detach().permute(self._order).is_contiguous()
            # A CPU's kernels read at any address. Weights mapped from a file lie at odd ones.
            if is_run and (address := tensor.data_ptr()):
                return Array(self._spec, Buffer(device, address, tensor))
        return as_leaf(tensor.detach().resolve_neg().permute(self._order), device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self._strides, dtype=self.dtype, device=self._device)

    def memory_of(self, tensor: torch.Tensor, device: Device) -> Buffer:
        """The memory of a tensor from `empty`, which `can_be_written`."""
        if tensor.is_cpu:
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
            return Buffer(device, tensor.data_ptr(), tensor)
        array: Any = self.lent(tensor, device)
        return array.buffer

    def received(self, result: Array, *, copy: bool) -> torch.Tensor:
        """A result with the traced shape and strides; with `copy`, in PyTorch's memory."""
        if self._is_plain and not copy and result.buffer.device.name == "cpu":
            memory: Any = (ctypes.c_char * result.nbytes).from_address(result.buffer.address)
            memory.owner = result  # and the tensor keeps `memory` alive
            return torch.frombuffer(memory, dtype=self.dtype).as_strided_(self.shape, self._strides)
        if 0 in self.shape:
            return self.empty()
        tensor = torch.from_dlpack(result)
        if self._lies_alike:
            # Autograd forbids writing to a view that a function returns, so hide that it is one.
            tensor = tensor.as_strided(self.shape, self._strides).detach()
            if tensor.device == self._device and not copy:
                return tensor
        return self.empty().copy_(tensor)
