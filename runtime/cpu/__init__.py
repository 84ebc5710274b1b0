"""The target `cpu`: C kernels from the system's compiler, on a pool of threads."""

from __future__ import annotations

import ctypes
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device import ALIGNMENT, Binary, Buffer, Device, Executor, view
from ..plan import Plan, Spec
from ..recycler import Recycler
from . import memory

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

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

    def build(self, module: ModuleOp) -> Binary:
        from ...codegen.c import print_c
        from ...dialects.target import target_of
        from ..native import split_into_units
        from .executor import pool_source
        from .toolchain import find_compiler

        source = print_c(module)
        units = {f"unit{i}.so": names for i, names in enumerate(split_into_units(source.kernels))}
        texts = [
            "\n".join([source.header, *(source.kernels[name] for name in names)])
            for names in units.values()
        ]
        libraries = find_compiler().build_all([*texts, pool_source()])  # the pool, to cache it
        here = self.target()  # the module may be scheduled for a machine with more cores
        threads = min((target_of(module) or here).threads, here.threads)
        manifest = {"threads": threads, "units": units}
        files = dict(zip(units, libraries)) | {"manifest": json.dumps(manifest).encode()}
        return Binary(source.text, files)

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
