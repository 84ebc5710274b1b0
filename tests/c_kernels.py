"""Builds `simd` kernels with `Code`, compiles them for several instruction sets and runs them."""

import ctypes
import io
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

from backlit.codegen.c import print_c
from backlit.dialects import shared, simd
from backlit.dialects.types import buffer, from_numpy
from backlit.dialects.verifier import verify
from backlit.passes.lowering import Code

FLAGS = ["-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-Werror"]


@dataclass(frozen=True)
class Machine:
    compiler: str
    march: str
    vector_bytes: int
    needs: str = ""
    """A macro that the compiler defines for this CPU if it can run the code."""

    def __str__(self):
        return f"{self.compiler}-{self.march}"

    def require(self):
        if shutil.which(self.compiler) is None:
            pytest.skip(f"{self.compiler} is not installed")
        if self.needs not in _native_macros(self.compiler):
            pytest.skip(f"this CPU cannot run {self.march} code")

    def compile(self, text, *flags):
        self.require()
        command = [self.compiler, *FLAGS, f"-march={self.march}", "-xc", "-", *flags]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:3000]
        return done.stdout

    def run(self, text, launches, path):
        self.compile(text, "-shared", "-fPIC", "-o", path, "-lm")
        library = ctypes.CDLL(path)
        for n, (tasks, arrays) in enumerate(launches):
            table = np.array([each.ctypes.data for each in arrays], np.uint64)
            refs = np.arange(1, len(table), dtype=np.uint64) << np.uint64(44)
            for task in range(tasks):
                words = (table.ctypes.data, refs.ctypes.data, task, 0)
                library[f"k{n}"](*map(ctypes.c_int64, words))


class Emulated(Machine):
    """NEON, by a cross compiler and QEMU. The arrays go in and out through pipes."""

    def require(self):
        if not (shutil.which(self.compiler) and shutil.which("qemu-aarch64")):
            pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")

    def run(self, text, launches, path):
        text += """
        #include <stdio.h>
        #include <stdlib.h>
        static void launch(void (*kernel)(), i64 tasks, int count, const long *sizes) {
          u64 table[count], refs[count];
          for (int n = 0; n < count; n++) {
            table[n] = (u64)malloc(sizes[n]), refs[n] = (n + 1ULL) << 44;
            if (fread((void *)table[n], 1, sizes[n], stdin) != sizes[n]) abort();
          }
          for (i64 task = 0; task < tasks; task++) kernel(table, refs, task, (i64)0);
          for (int n = 0; n < count; n++) fwrite((void *)table[n], 1, sizes[n], stdout);
        }
        int main(void) {
        """
        for n, (tasks, arrays) in enumerate(launches):
            sizes = ", ".join(str(each.nbytes) for each in arrays)
            text += f"launch(k{n}, {tasks}, {len(arrays)}, (long[]){{{sizes}}});\n"
        self.compile(text + "}", "-static", "-o", path, "-lm")
        arrays = [each.reshape(-1).view(np.uint8) for _, group in launches for each in group]
        given = b"".join(each.tobytes() for each in arrays)
        done = subprocess.run(["qemu-aarch64", path], input=given, capture_output=True, check=True)
        results = io.BytesIO(done.stdout)
        for each in arrays:
            results.readinto(each)


@cache
def _native_macros(compiler):
    command = [compiler, "-march=native", "-dM", "-E", "-xc", "/dev/null"]
    return subprocess.run(command, text=True, capture_output=True).stdout


def _machines(compiler):
    if platform.machine() != "x86_64":
        return [Machine(compiler, "native", 16)]
    return [
        Machine(compiler, "skylake-avx512", 64, "__AVX512VL__"),
        Machine(compiler, "haswell", 32, "__AVX2__"),
        Machine(compiler, "x86-64", 16),
    ]


GCC, CLANG = _machines("gcc"), _machines("clang")
MACHINES = [*GCC, *CLANG, Emulated("aarch64-linux-gnu-gcc", "armv8-a", 16)]


def machines(quick=GCC):
    """Parametrizes a test over all machines; those outside `quick` are slow."""
    cases = [
        pytest.param(each, id=str(each), marks=() if each in quick else pytest.mark.slow)
        for each in MACHINES
    ]
    return pytest.mark.parametrize("machine", cases)


class Kernels:
    """Kernels over NumPy arrays, which are compiled together and then run once each."""

    def __init__(self):
        self.bodies = []

    def add(self, *arrays, tasks=1, narrow=False):
        """The builder of a kernel whose buffers are `arrays`."""
        types = [buffer(each.size, from_numpy(each.dtype)) for each in arrays]
        code = Code(simd.SHARED, types, narrow)
        self.bodies.append((code, arrays, tasks))
        return code

    def module(self):
        kernels = [
            simd.KernelOp(f"k{n}", code.finish(), tasks)
            for n, (code, _, tasks) in enumerate(self.bodies)
        ]
        module = ModuleOp(kernels)
        shared.number_failures(module)
        verify(module)
        return module

    def run(self, machine):
        """Gives each kernel's error word."""
        errors = np.zeros(len(self.bodies), np.uint32)
        launches = [
            (tasks, (errors[n : n + 1], *arrays))
            for n, (_, arrays, tasks) in enumerate(self.bodies)
        ]
        with tempfile.TemporaryDirectory() as folder:
            machine.run(print_c(self.module()).text, launches, str(Path(folder, "kernels")))
        return errors
