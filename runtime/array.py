"""`bl.Array`: an immutable tensor in a target's memory.

The frontend adds the operators, indexing and methods that it shares with traced arrays.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from . import dlpack
from .device import ANY_STREAM, DLPACK_CUDA, Buffer, Device, Lease
from .hooks import array_namespace
from .plan import Spec
from .targets import host_device


class Array:
    """A result of a compiled function, or of `device_put`.

    `np.asarray` reads it (in host memory, as a read-only view), and DLPack shares it.
    """

    __slots__ = ("__weakref__", "_buffer", "_lease", "spec")

    def __init__(self, spec: Spec, buffer: Buffer) -> None:
        self.spec = spec
        self._buffer: Buffer | None = buffer

    @staticmethod
    def from_numpy(value: Any, device: Device | None = None) -> Array:
        """A copy of `value`, in host memory unless a device is given."""
        array = np.asarray(value)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return Array(Spec(array.shape, array.dtype), (device or host_device()).upload(array))

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            raise RuntimeError(
                f"this {self.spec} array was donated to a compiled function, which took its "
                "memory; use that call's result, or leave the argument out of donate_argnums"
            )
        return self._buffer

    def is_deleted(self) -> bool:
        """Whether the array was donated or deleted, and so can no longer be read."""
        return self._buffer is None

    def delete(self) -> None:
        """Gives up the array's memory now. Views that were exported stay valid."""
        self._buffer = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return math.prod(self.spec.shape)

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    @property
    def device(self) -> str:
        """The target in whose memory the array lies, such as "cuda:1". That of `numpy` is "cpu"."""
        return self.buffer.device.label

    def block_until_ready(self) -> Array:
        """Waits for the call that computes the array. Only `cuda` returns before it is done."""
        self.buffer.device.wait(self.buffer)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        buffer = self.buffer
        if copy is False and buffer.device.dlpack_device[0] == DLPACK_CUDA:
            raise ValueError("an array on a GPU cannot become a NumPy array without a copy")
        return np.array(buffer.device.download(buffer, self.spec), dtype=dtype, copy=copy)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"a {self.spec} array is not one number; reduce or index it first")
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"a {self.spec} array is not an integer")
        return self.item()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(<donated or deleted>, {self.spec})"
        values = np.array2string(np.asarray(self), separator=", ", prefix="Array(")
        return f"Array({values}, dtype={self.dtype.name})"

    def __str__(self) -> str:
        return repr(self) if self.is_deleted() else str(np.asarray(self))

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else str(self)

    def __copy__(self) -> Array:
        device = self.buffer.device
        return Array(self.spec, device.duplicate(self.buffer, self.nbytes))

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (np.asarray(self),)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.buffer.device.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != host_device().dlpack_device:
                raise BufferError(f"cannot share an array on '{self.device}' with {dl_device}")
            return dlpack.export(Array.from_numpy(self).buffer, self.spec, max_version)
        buffer = (self.__copy__() if copy else self).buffer
        buffer.device.hand_over(buffer, stream)
        return dlpack.export(buffer, self.spec, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        buffer = self.buffer
        if buffer.device.dlpack_device[0] != DLPACK_CUDA:
            raise AttributeError("only an array on a GPU has __cuda_array_interface__")
        buffer.device.hand_over(buffer, ANY_STREAM)
        # A consumer holds on to this object, so the memory must last as long, even once donated.
        self._lease = Lease(buffer)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (buffer.address if self.size else 0, False),
            "stream": buffer.device.stream,
        }

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _unpickled(elements: np.ndarray[Any, Any]) -> Array:
    """By way of the namespace, which gives `Array` its operators if nothing has used it yet."""
    return array_namespace.Array.from_numpy(elements)
