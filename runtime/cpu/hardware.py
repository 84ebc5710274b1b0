"""Finds out what the schedules need to know about this machine."""

from __future__ import annotations

import os

from ...dialects.diagnostics import Error
from ...dialects.target import Target
from ..cores import usable_cores
from .toolchain import find_compiler

_MAX_THREADS = 1024


def host_target() -> Target:
    """The vectors are those that the C compiler will use, so `CC="gcc -march=..."` sets them."""
    compiler = find_compiler()
    if compiler.defines("__AVX512BW__"):
        vector_bytes, registers = 64, 32
    elif compiler.defines("__AVX2__"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 32 if compiler.defines("__aarch64__") else 16
    is_xeon = vector_bytes == 64 and not compiler.defines("__SSE4A__")  # only AMD has SSE4a
    return Target("cpu", vector_bytes, registers, thread_count(), slow_l3=int(is_xeon))


def thread_count() -> int:
    """OMP_NUM_THREADS, or else this process's share of the cores."""
    if setting := os.environ.get("OMP_NUM_THREADS", "").strip():
        outermost = setting.split(",")[0].strip()
        if not outermost.isdecimal() or int(outermost) < 1:
            raise Error(f"OMP_NUM_THREADS is {setting!r}; set it to a number from 1 up")
        return min(int(outermost), _MAX_THREADS)
    return min(usable_cores(), _MAX_THREADS)
