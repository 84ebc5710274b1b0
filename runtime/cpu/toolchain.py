"""The system's C compiler: finding it, what it targets, and building with it."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...dialects.diagnostics import Error
from .. import cache
from ..native import build_library, split_command, usable_cores

# A value computed twice must have the same bits twice, so nothing is contracted or reassociated.
_FLAGS = (
    *("-O2", "-std=gnu11", "-fPIC", "-shared", "-pipe", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"),
)
_NATIVE_FLAGS = (["-march=native"], ["-mcpu=native"], [])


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
        return build_library(self.command, source, "c", ["-lm", "-pthread"])

    def build_all(self, sources: Sequence[str]) -> list[bytes]:
        with ThreadPoolExecutor(usable_cores() + 1) as threads:
            return list(threads.map(self.build, sources))


def find_compiler() -> Compiler:
    """`CC`, which may hold flags such as -march, or else the first usual name that exists."""
    return _probe(os.environ.get("CC", "").strip())


@functools.cache
def _probe(setting: str) -> Compiler:
    if setting:
        command = split_command("CC", setting)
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
