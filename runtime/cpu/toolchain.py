"""The system's C compiler: what it targets, building with it, and loading what it built."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ...dialects.diagnostics import Error
from .. import cache

# A value computed twice must have the same bits twice, so nothing is contracted or reassociated.
_FLAGS = (
    *("-O2", "-std=gnu11", "-fPIC", "-shared", "-pipe", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"),
)
_NATIVE_FLAGS = (["-march=native"], ["-mcpu=native"], [])
_SMALLEST_UNIT = 4000  # characters of kernels that repay starting one more compiler


class Compiler(NamedTuple):
    command: tuple[str, ...]
    macros: str  # its predefined macros, which hold its version and the instruction set

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    @property
    def fingerprint(self) -> str:
        return cache.key_of(*self.command, self.macros)

    def build(self, source: str) -> bytes:
        """A shared library."""
        key = cache.key_of("c", self.fingerprint, source)
        return cache.get_or_build(key, lambda: {"library": self._run(source)})["library"]

    def _run(self, source: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="backlit-") as folder:
            output = Path(folder, "unit.so")
            command = [*self.command, "-x", "c", "-", "-o", str(output), "-lm", "-pthread"]
            done = subprocess.run(command, input=source.encode(), capture_output=True)
            if done.returncode:
                report = done.stderr.decode(errors="replace").strip()[:2000]
                raise Error(f"{self.command[0]} failed (status {done.returncode}):\n{report}")
            return output.read_bytes()

    def build_all(self, sources: Sequence[str]) -> list[bytes]:
        with ThreadPoolExecutor(usable_cores() + 1) as threads:
            return list(threads.map(self.build, sources))


def find_compiler() -> Compiler:
    """`CC`, which may hold flags such as -march, or else the first usual name that exists."""
    return _probe(os.environ.get("CC", "").strip())


@functools.cache
def _probe(setting: str) -> Compiler:
    if setting:
        command = shlex.split(setting)
        if not shutil.which(command[0]):
            raise Error(f"CC names '{command[0]}', which was not found; set CC to gcc or clang")
    elif found := next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        command = [found]
    else:
        raise Error("the target 'cpu' needs a C compiler; install gcc or clang, or set CC")
    chosen = any(flag.startswith(("-march=", "-mcpu=")) for flag in command)
    for native in [[]] if chosen else _NATIVE_FLAGS:
        full = (*command, *native, *_FLAGS)
        done = subprocess.run([*full, "-dM", "-E", "-x", "c", "-"], input=b"", capture_output=True)
        if not done.returncode and b"#define __GNUC__" in done.stdout:
            return Compiler(full, "\n".join(sorted(done.stdout.decode().splitlines())))
    raise Error(f"'{shlex.join(command)}' does not work as a C compiler; set CC to gcc or clang")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def split_into_units(kernels: Mapping[str, str]) -> list[list[str]]:
    """The kernels' names in groups of about equal text, one for each core."""
    total = sum(map(len, kernels.values()))
    count = min(usable_cores(), len(kernels), total // _SMALLEST_UNIT + 1)
    units: list[list[str]] = [[] for _ in range(count)]
    sizes = [0] * count
    for name in sorted(kernels, key=lambda name: -len(kernels[name])):
        smallest = sizes.index(min(sizes))
        units[smallest].append(name)
        sizes[smallest] += len(kernels[name])
    return units


def load_library(code: bytes, loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Loads a shared library from its bytes, through a file that is removed at once."""
    try:
        return _load_in(None, code, loader)
    except OSError:  # such as a temporary folder that is mounted noexec
        try:
            return _load_in(cache.directory(), code, loader)
        except OSError as error:
            raise Error(
                f"cannot load compiled code ({error}); set TMPDIR to a folder that allows it"
            ) from None


def _load_in(folder: Path | None, code: bytes, loader: type[ctypes.CDLL]) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix="backlit-", suffix=".so", dir=folder) as file:
        file.write(code)
        file.flush()
        return loader(file.name)


def unload_library(library: ctypes.CDLL) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
