"""Compiles a program's C kernels, on the cores that the passes leave idle.

    one core    | the passes | lowering and printing   | half of the rest |
    the other   | pool.c |         | the first kernels | half of the rest |

The compilers are processes that the calling thread starts and later awaits. A thread that did so
would wait for the interpreter's lock at each of its system calls.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack

from xdsl.dialects.builtin import ModuleOp

from ...codegen.c import CPrinter
from ...codegen.c_header import definitions, header_for
from ...codegen.source import Source
from ...dialects import shared, simd
from ...dialects.target import target_of
from ..cores import usable_cores
from ..device import Binary, Build
from ..native import SMALLEST_UNIT, split_into_units
from .hardware import thread_count
from .kernel_cache import KernelCache, Unit
from .toolchain import Compiler

_COMPILE_COST = 3  # the C compiler's time for a kernel, over that of lowering and printing it


class CpuBuild(Build):
    def __init__(self, compiler: Compiler, stack: ExitStack) -> None:
        """`stack` stops the compilers, and removes their files."""
        self._compiler, self._stack = compiler, stack
        self._printer = CPrinter()
        self._cache = KernelCache(self._compiler.fingerprint, definitions())
        self._keys: dict[str, str] = {}  # of each kernel, by its name
        self._found: dict[str, Unit] = {}  # by key
        self._waiting: dict[str, str] = {}  # the texts that no compiler has yet, by name
        self._running: list[tuple[list[str], Callable[[], bytes]]] = []
        self._spare_cores = usable_cores() - 1
        self._source, self._threads = "", thread_count()

    def add(self, kernel: shared.KernelOp, progress: float) -> None:
        self._take(kernel.sym_name.data, self._printer.text_of(kernel))
        # The spare cores get as much as they will finish while the other kernels are lowered.
        is_time = progress * _COMPILE_COST >= (1 - progress) * self._spare_cores
        is_enough = sum(map(len, self._waiting.values())) >= SMALLEST_UNIT
        if self._spare_cores and not self._running and is_time and is_enough and progress < 1:
            self._start_waiting(self._spare_cores)

    def start(self, module: ModuleOp) -> None:
        texts = self._printer.kernels(module, simd.KernelOp)
        for name, text in texts.items():
            if name not in self._keys:
                self._take(name, text)
        self._start_waiting(self._spare_cores + 1)
        self._source = Source(header_for(texts.values()), texts).text
        if target := target_of(module):  # it may be a machine with more cores
            self._threads = min(self._threads, target.threads)

    def finish(self) -> Binary:
        for names, library in self._running:
            unit = Unit(library(), {self._keys[name]: name for name in names})
            self._cache.add(unit)
            self._found |= dict.fromkeys(unit.symbols, unit)
        self._cache.write_index()
        libraries: dict[bytes, dict[str, str]] = {}
        for name, key in self._keys.items():
            unit = self._found[key]
            libraries.setdefault(unit.code, {})[name] = unit.symbols[key]
        files = {f"unit{i}.so": code for i, code in enumerate(libraries)}
        manifest = {"threads": self._threads, "units": dict(zip(files, libraries.values()))}
        return Binary(self._source, files | {"manifest": json.dumps(manifest).encode()})

    def _take(self, name: str, text: str) -> None:
        key = self._keys[name] = self._cache.key_of(name, text)
        if unit := self._cache.find(key):
            self._found[key] = unit
        else:
            self._waiting[name] = text

    def _start_waiting(self, cores: int) -> None:

        for names in split_into_units(self._waiting, cores):
            texts = [self._waiting.pop(name) for name in names]
            started = self._compiler.start("\n".join([header_for(texts), *texts]))
            self._running.append((names, self._stack.enter_context(started)))
