"""Tensors to and from other libraries, without a copy.

NumPy already makes and consumes DLPack capsules, with deleters in native code. It knows neither
bfloat16 nor GPUs, so those two fields are rewritten in the capsule as it passes: on NumPy's side,
a bfloat16 tensor on a GPU is a uint16 array at an address that is never read.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Any

import numpy as np

from .device import DLPACK_CPU, DLPACK_CUDA, Buffer, Device, Loan, view
from .plan import Spec, numpy_dtype

_UNSIGNED, _BFLOAT = 1, 4
_PINNED_HOST, _MANAGED = 3, 13
_VERSIONED_HEADER_BYTES = 32


class _Tensor(ctypes.Structure):
    """The first fields of a `DLTensor`."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    ]


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    name = _name_of(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Tensor.from_address(_pointer_of(capsule, name) + header)


def export(buffer: Buffer, spec: Spec, max_version: tuple[int, int] | None) -> object:
    """A capsule that keeps `buffer` alive, and counts as a view of it."""
    bfloat = spec.dtype.name == "bfloat16"
    array = view(buffer, spec, writable=True)
    capsule = (array.view(np.uint16) if bfloat else array).__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = buffer.device.dlpack_device
    if bfloat:
        tensor.type_code = _BFLOAT
    return capsule


class _Producer:
    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self.capsule


def _consume(value: Any, stream: int | None) -> np.ndarray[Any, Any]:
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = value.__dlpack__(**options)
    tensor = _tensor_in(capsule)
    device_type, type_code = tensor.device_type, tensor.type_code
    tensor.device_type = DLPACK_CPU
    if type_code == _BFLOAT:
        tensor.type_code = _UNSIGNED
    array = np.from_dlpack(_Producer(capsule))  # pyright: ignore[reportArgumentType]
    tensor.device_type, tensor.type_code = device_type, type_code
    return array.view(numpy_dtype("bfloat16")) if type_code == _BFLOAT else array


def _stream_of(value: Any) -> int | None:
    """DLPack does not say on which stream a producer works. Its other interface may."""
    with contextlib.suppress(AttributeError, BufferError, RuntimeError, TypeError):
        return value.__cuda_array_interface__.get("stream")
    return None


def receive(value: Any, device: Device) -> np.ndarray[Any, Any] | Loan:
    """Another library's tensor: a NumPy array if it is in host memory, else a loan to `device`."""
    if hasattr(value, "resolve_neg"):  # PyTorch would export a lazily negated view without its sign
        value = value.resolve_neg()
    kind, number = value.__dlpack_device__()
    if kind in (DLPACK_CPU, _PINNED_HOST):
        return _consume(value, None)
    is_managed = kind == _MANAGED and device.dlpack_device[0] == DLPACK_CUDA
    if (kind, number) != device.dlpack_device and not is_managed:
        other = f"another device (DLPack type {int(kind)}, number {number})"
        raise device.refusal(f"cuda:{number}" if kind == DLPACK_CUDA else other)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        with torch.cuda.device(number):  # it exports only the tensors of its current GPU
            array, stream = _consume(value, device.stream), torch.cuda.current_stream().cuda_stream
    else:
        array, stream = _consume(value, device.stream), _stream_of(value)
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    return Loan(array, stream or None, is_located=not is_managed)
