"""Arrays of other libraries that have only `__cuda_array_interface__`, such as PyCUDA's."""

from __future__ import annotations

from typing import Any

import numpy as np

from .device import Loan


class _AsIfOnHost:
    """Lets NumPy parse the interface, which is modelled on its own, and keeps `owner` alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(interface["shape"]),
            "typestr": interface["typestr"],
            "strides": tuple(strides) if (strides := interface.get("strides")) else None,
            "data": (int(interface["data"][0] or 0), True),
        }


def receive(value: Any) -> np.ndarray[Any, Any] | Loan:
    """Raises `BufferError` for an array that cannot be taken."""
    try:
        interface = value.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise BufferError("it has a mask; pass its data and its mask apart")
        if 0 in interface["shape"]:  # its address is null
            return np.empty(interface["shape"], interface["typestr"])
        if not interface["data"][0]:
            raise BufferError("its address is null")
        array = np.asarray(_AsIfOnHost(value, interface))
        stream = int(interface.get("stream") or 0) or None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BufferError(f"its description is malformed ({error!r})") from None
    return Loan(array, stream, is_located=False)
