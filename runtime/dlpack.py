"""Tensors to and from other libraries, without a copy.

NumPy already makes and consumes DLPack capsules, with deleters in native code. It knows neither
bfloat16 nor GPUs, so those two fields are rewritten in the capsule as it passes: on NumPy's side,
a bfloat16 tensor on a GPU is a uint16 array at an address that is never read.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

from .device import ALIGNMENT, DLPACK_CPU, DLPACK_CUDA, Buffer, Device, view
from .plan import Spec, numpy_dtype

_UNSIGNED, _BFLOAT = 1, 4
_PINNED_HOST = 3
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


def elsewhere(kind: int, number: int, device: Device) -> BufferError:
    """The refusal of a tensor that lies on another device than `device`."""
    place = f"another device (DLPack type {int(kind)}, number {number})"
    if kind == DLPACK_CUDA:
        place = f"cuda:{number}"
    target = f"cuda:{device.dlpack_device[1]}" if device.name == "cuda" else device.name
    return BufferError(f"it is on {place}, but the target is {target}; move it there first")


def receive(value: Any, device: Device) -> np.ndarray[Any, Any] | tuple[Buffer, Spec]:
    """Another library's tensor: a NumPy array if it is in host memory, else a buffer of `device`.

    The buffer is lent, so it may only be read.
    """
    if hasattr(value, "resolve_neg"):  # PyTorch would export a lazily negated view without its sign
        value = value.resolve_neg()
    kind, number = value.__dlpack_device__()
    if kind in (DLPACK_CPU, _PINNED_HOST):
        return _consume(value, None)
    if (kind, number) != device.dlpack_device:
        raise elsewhere(kind, number, device)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        with torch.cuda.device(number):  # it exports only the tensors of its current GPU
            lent = _consume(value, device.stream)
    else:
        lent = _consume(value, device.stream)
    spec = Spec(lent.shape, lent.dtype)
    if lent.size == 0:
        return np.empty(*spec)
    if lent.flags.c_contiguous and lent.ctypes.data % ALIGNMENT == 0:
        buffer = Buffer(device, lent.ctypes.data, lent)
        buffer.views = 1
        return buffer, spec
    low, high = np.lib.array_utils.byte_bounds(lent)
    span = device.download(Buffer(device, low, lent), Spec((high - low,), np.dtype(np.uint8)))
    return np.ndarray(*spec, buffer=span, offset=lent.ctypes.data - low, strides=lent.strides)
