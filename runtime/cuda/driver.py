"""The little that differs between a GPU and its simulation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...dialects.errors import Error
from ..plan import Plan

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

LEGACY_STREAM = 1  # as both DLPack and the driver API number it
NON_BLOCKING = 1  # the flag of a stream that does not wait for that one


class DriverError(Error):
    """A call into the driver failed. After a kernel's fault, all further calls do."""


class OutOfMemoryError(Error, MemoryError):
    pass


def checked(result: Sequence[Any]) -> Any:
    """The value, if any, of a call to cuda-bindings."""
    status, *values = result
    if status:
        raise DriverError(f"CUDA error: {status.name}")
    return values[0] if values else None


class KernelLaunch(NamedTuple):
    function: Any  # from `Driver.load`
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int, ...]
    is_cooperative: bool = False


@dataclass(eq=False)
class Conditional:
    """A node of a graph that runs `body` if a kernel has set its condition, or while it has."""

    body: Sequence[KernelLaunch | Conditional]
    repeats: bool
    handle: int | None = None
    """What a kernel gives to `cudaGraphSetConditional`. `Driver.graph` fills it in."""


class Place(NamedTuple):
    """Where an address lies."""

    gpu: int | None  # None for pinned and managed memory, which the host can write too
    context: int | None  # None if it is the driver's own, or none


class Event(Protocol):
    def record(self) -> None:
        """Marks the work that has been queued so far."""

    def is_done(self) -> bool: ...

    def wait(self) -> None: ...


class Driver(ABC):
    """Memory, code and one stream of work. All but compiling happens inside `current()`."""

    gpu: int | None = None  # the device's number; None when its memory is the host's
    stream: int | None = None  # None when all work is done by the time that it is queued
    multiprocessors: int
    capability: int
    has_conditionals = True  # in graphs, which came with CUDA 12.4
    memory_system: Mapping[str, int] = {}  # the fields of a target that differ from an H100's

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Gives this thread sole use of the driver. Failures inside become `DriverError`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """The compiler, its version and its flags."""

    @abstractmethod
    def compile(self, source: str) -> bytes: ...

    @abstractmethod
    def load(self, image: bytes, source: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        """The kernels in `image`, each allowed the shared memory given under its name."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """The address of new device memory. Raises `MemoryError`."""

    @abstractmethod
    def release(self, address: int) -> None:
        """Frees memory, once the queued work is done."""

    @abstractmethod
    def pinned(self, nbytes: int) -> Bytes:
        """Host memory that copies read asynchronously, and that kernels see at its own address."""

    @abstractmethod
    def upload(self, address: int, data: Bytes) -> None:
        """Queues a copy. `data` is from `pinned`, and is read when the copy runs."""

    @abstractmethod
    def download(self, address: int, data: Bytes) -> None:
        """Copies into `data` after the queued work, and waits for that."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int) -> None: ...

    def locate(self, address: int) -> Place | None:
        """None if the driver does not know the address."""
        return None

    def fetch(self, destination: int, source: int, nbytes: int, place: Place) -> None:
        """Copies from memory that is not this context's alone, and waits for that."""
        self.copy(destination, source, nbytes)

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for the work now on the stream `first`."""

    @abstractmethod
    def wait_for_all_streams(self) -> None: ...

    @abstractmethod
    def graph(self, nodes: Sequence[KernelLaunch | Conditional]) -> Callable[[], None]:
        """A function that queues all of `nodes`, in order."""

    def describe_call(self, plan: Plan, slots: Sequence[int]) -> None:  # noqa: B027
        """Follows the copy of a call's table, for a driver that checks what kernels access."""

    @abstractmethod
    def exchanges(self, plan: Plan) -> AbstractContextManager[Any]:
        """For one call, what carries out `Send` and `Wait` steps in the order of the stream.

        It has the methods of `collectives.Exchanges`, and is given device addresses.
        """

    @abstractmethod
    def measure(self, launch: KernelLaunch) -> dict[str, float]:
        """Runs one kernel, and gives what can be counted of it."""
