"""Builds CUDA source with the host's C++ compiler, and runs its kernels on the simulated GPU."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shlex
import shutil
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....dialects.errors import Error
from ... import cache
from ...libraries import load_library, unload_library
from ...native import build_library, run_compiler, split_command

COUNTERS = ("sectors_read", "sectors_written", "shared_requests", "bank_conflicts")

_FOLDER = Path(__file__).parent
_CORE = (
    *("threads.cpp", "order.cpp", "memory.cpp", "shared_memory.cpp", "counts.cpp", "warp.cpp"),
    *("warpgroup.cpp", "mbarriers.cpp", "tensor_copies.cpp"),
)
_FLAGS = (
    *("-std=c++17", "-fPIC", "-shared", "-pipe", "-w", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fwrapv"),
)
_KERNEL_FLAGS = ("-Og", "-fno-exceptions", "-nostdlib", "-fno-asynchronous-unwind-tables")
_FEW_BLOCKS = 64
_PRINTED_KERNEL = re.compile(r"^// grid (\d+).*?^}$", re.MULTILINE | re.DOTALL)
_SIGNATURE = re.compile(r"__global__ void (?:__\w+__\([^)]*\)\s*)*(\w+)\(([^)]*)\)")
_CLUSTER = re.compile(r"__cluster_dims__\((\d+), 1, 1\)\s*(?:__\w+__\([^)]*\)\s*)*(\w+)\(")


class KernelFault(Error):
    """The simulator found a kernel doing what CUDA does not allow."""


class _Report(ctypes.Structure):
    _fields_ = [("line", ctypes.c_int), ("message", ctypes.c_char * 508)]


@functools.cache
def _probe(setting: str) -> tuple[tuple[str, ...], str]:
    usual = filter(shutil.which, ("c++", "g++", "clang++"))
    command = split_command("CXX", setting) or [*usual][:1]
    if not command or not shutil.which(command[0]):
        found = f"CXX names '{command[0]}', which was not found" if command else "none was found"
        raise Error(
            f"the target 'cuda-sim' needs a C++ compiler, and {found}; install g++, or set CXX"
        )
    for native in (["-march=native"], []):  # for its FMA instruction
        listing = [*command, *native, "-dM", "-E", "-x", "c++", "-"]
        if macros := run_compiler(listing).stdout:
            command += native
            break
    else:
        raise Error(f"'{shlex.join(command)}' does not work as a C++ compiler; set CXX to g++")
    own = (path.read_bytes() for path in sorted(_FOLDER.iterdir()) if path.suffix in (".h", ".cpp"))
    return (*command, *_FLAGS), cache.key_of(*command, *_FLAGS, *_KERNEL_FLAGS, macros, *own)


def _compiler() -> tuple[tuple[str, ...], str]:
    """The command that builds a shared library, and a hash of all that its output depends on."""
    return _probe(os.environ.get("CXX", "").strip())


def fingerprint() -> str:
    return _compiler()[1]


def _build_library(source: str, flags: Sequence[str]) -> bytes:
    command, _ = _compiler()
    return build_library([*command, *flags, f"-I{_FOLDER}"], source, "c++", ["-lm"])


@functools.cache
def core() -> ctypes.CDLL:
    """The simulated GPU. It is not thread-safe."""
    source = "".join(f'#include "{name}"\n' for name in _CORE)
    key = cache.key_of("simulator", fingerprint())
    files = cache.get_or_build(key, lambda: {"library": _build_library(source, ["-O2"])})
    loader: Any = functools.partial(ctypes.CDLL, mode=ctypes.RTLD_GLOBAL)  # kernels link to it
    library = load_library(files["library"], loader)
    pointer, word = ctypes.c_void_p, ctypes.c_uint64
    for name, result, arguments in (
        ("sim_launch", ctypes.c_bool, [pointer, pointer, *[word] * 5, pointer, pointer]),
        ("sim_allocate", pointer, [word]),
        ("sim_free", None, [pointer]),
        ("sim_is_allocated", ctypes.c_bool, [word, word]),
        ("sim_set_operands", None, [pointer, word]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _arities(source: str) -> dict[str, int]:
    return {name: len(parameters.split(",")) for name, parameters in _SIGNATURE.findall(source)}


def _unless_brief(kernel: re.Match[str]) -> str:
    """Turns optimization off for a kernel that would take longer to optimize than to run."""
    is_brief = int(kernel[1]) <= _FEW_BLOCKS and not re.search(r"\b(fmaf?|mma_\w+)\(", kernel[0])
    return kernel[0].replace("__global__", "SIM_BRIEF __global__") if is_brief else kernel[0]


def build(source: str) -> bytes:
    """A shared library of the kernels in `source`, which take a table and 64-bit words."""
    parts = [_PRINTED_KERNEL.sub(_unless_brief, source)]
    for name, arity in _arities(source).items():
        words = "".join(f", words[{i}]" for i in range(1, arity))
        parts.append(f"SIM_ENTRY({name}) {{ {name}((const u64 *)words[0]{words}); }}")
    return _build_library("\n".join(parts), _KERNEL_FLAGS)


class Module:
    """The kernels of one source text, given with what `build` made of it."""

    def __init__(self, image: bytes, source: str) -> None:
        core()
        self.library = load_library(image)
        self.lines = source.split("\n")
        self.arities = _arities(source)
        self.clusters = {name: int(blocks) for blocks, name in _CLUSTER.findall(source)}
        weakref.finalize(self, unload_library, self.library).atexit = False


class Function:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self._entry = ctypes.cast(module.library[f"sim_entry_{name}"], ctypes.c_void_p)

    def launch(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[int],
        counts: np.ndarray[Any, Any] | None = None,
        is_cooperative: bool = False,
    ) -> None:
        """Runs the kernel. `counts` has a row of `COUNTERS` for each line, which is added to."""
        words, report = (ctypes.c_uint64 * len(arguments))(*arguments), _Report()
        by_line = None if counts is None else counts.ctypes.data
        shape = (
            blocks,
            self.module.clusters.get(self.name, 1),
            threads,
            shared_bytes,
            is_cooperative,
        )
        if core().sim_launch(self._entry, words, *shape, by_line, ctypes.byref(report)):
            return
        problem = report.message.decode()
        if not report.line:
            raise KernelFault(f"kernel {self.name}: {problem}")
        text = self.module.lines[report.line - 1].strip()
        raise KernelFault(f"kernel {self.name}, line {report.line}: {problem}\n  {text}")

    def new_counts(self) -> np.ndarray[Any, Any]:
        return np.zeros((len(self.module.lines) + 1, len(COUNTERS)), np.uint64)
