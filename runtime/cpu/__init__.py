"""The target `cpu`: C kernels from the system's compiler, on a pool of threads."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device import ALIGNMENT, Binary, Buffer, Build, Device, Executor, view
from ..plan import Plan, Spec
from ..recycler import Recycler
from . import memory

if TYPE_CHECKING:
    from ...dialects.target import Target


class CpuDevice(Device):
    """Its memory also holds the arrays of `numpy`, so a compiler is sought only to compile."""

    name = "cpu"

    def __init__(self) -> None:
        self.arenas = memory.Arenas()
        self._recycler = Recycler(self, memory.reserve, memory.release)

    def target(self) -> Target:
        from .hardware import host_target

        return host_target()

    def fingerprint(self) -> str:
        from .toolchain import find_compiler

        return find_compiler().fingerprint

    @contextmanager
    def building(self) -> Iterator[Build]:
        from .executor import pool_source
        from .toolchain import find_compiler

        with ExitStack() as stack:
            compiler = find_compiler()
            pool = stack.enter_context(compiler.start_cached(pool_source()))
            from .build import CpuBuild  # only now, so that the pool compiles during its imports

            yield CpuBuild(compiler, stack)
            pool()  # for the executor to find in the cache

    def load(self, plan: Plan, binary: Binary) -> Executor:
        from .executor import CpuExecutor

        return CpuExecutor(self, self.arenas, plan, binary)

    def allocate(self, nbytes: int) -> Buffer:
        return self._recycler.allocate(nbytes)

    def upload(self, array: np.ndarray[Any, Any]) -> Buffer:
        buffer = self.allocate(array.nbytes)
        view(buffer, Spec(array.shape, array.dtype), writable=True)[...] = array
        return buffer

    def borrow(self, array: np.ndarray[Any, Any]) -> Buffer:
        if array.flags.c_contiguous and not (address := memory.address_of(array)) % ALIGNMENT:
            return Buffer(self, address, array)
        return self.upload(array)

    def duplicate(self, buffer: Buffer, nbytes: int) -> Buffer:
        copy = self.allocate(nbytes)
        ctypes.memmove(copy.address, buffer.address, nbytes)
        return copy

    def download(self, buffer: Buffer, spec: Spec) -> np.ndarray[Any, Any]:
        return view(buffer, spec)

    def fill_arena(self, nbytes: int, byte: int) -> None:
        arena = self.arenas.take(nbytes)
        ctypes.memset(arena[0], byte, nbytes)
        self.arenas.idle.append(arena)


def open_device(name: str) -> CpuDevice:
    return CpuDevice()
