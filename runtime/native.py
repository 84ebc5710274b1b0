"""Native code for any target: cutting source into units, building a library, and loading it."""

from __future__ import annotations

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..dialects.diagnostics import Error
from . import cache

_SMALLEST_UNIT = 4000  # characters of kernels that repay starting one more compiler


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def split_command(variable: str, setting: str) -> list[str]:
    """The words of a compiler's command, which the environment's `variable` is set to."""
    try:
        return shlex.split(setting)
    except ValueError as error:
        problem = f"{variable} is {setting}, which is no command ({str(error).lower()})"
        raise Error(f"{problem}; set it to a compiler and its flags") from None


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


def build_library(
    command: Sequence[str], source: str, language: str, link_flags: Sequence[str]
) -> bytes:
    """The shared library that a compiler of GCC's kind makes of `source`."""
    with tempfile.TemporaryDirectory(prefix="backlit-") as folder:
        output = Path(folder, "unit.so")
        arguments = ["-x", language, "-", "-o", str(output), *link_flags]
        done = subprocess.run([*command, *arguments], input=source.encode(), capture_output=True)
        if done.returncode:
            report = done.stderr.decode(errors="replace").strip()[:2000]
            raise Error(f"{command[0]} failed (status {done.returncode}):\n{report}")
        return output.read_bytes()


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
