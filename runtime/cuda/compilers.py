"""CUDA C++ to a cubin: by nvcc through PyCUDA where nvcc is installed, and by NVRTC elsewhere."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from typing import Any

from ...dialects.diagnostics import Error

# Without contraction, a value that is computed twice has the same bits twice.
FLAGS = ("--std=c++17", "--fmad=false", "--disable-warnings")
INSTALL_HINT = "run pip install 'backlit[cuda]'"


def _architecture(capability: int) -> str:
    """Hopper's own instructions need the "a"."""
    return f"sm_{capability}{'a' * (capability == 90)}"


def _failure(compiler: str, log: str) -> Error:
    return Error(f"{compiler} could not compile the generated CUDA:\n{log.strip()[:4000]}")


class Nvrtc:
    """Needs neither a toolkit nor a driver."""

    name = "NVRTC"

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc  # pyright: ignore[reportAttributeAccessIssue]

            _, *version = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError):
            raise Error(f"neither nvcc nor NVRTC is installed; {INSTALL_HINT}") from None
        self._api: Any = nvrtc
        self.version: tuple[int, ...] = tuple(version)

    def compile(self, source: str, capability: int) -> bytes:
        return self.compile_with_log(source, capability)[0]

    def compile_with_log(
        self, source: str, capability: int, flags: Sequence[str] = ()
    ) -> tuple[bytes, str]:
        api = self._api
        options = [each.encode() for each in (*FLAGS, f"-arch={_architecture(capability)}", *flags)]
        _, program = api.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
        try:
            (status,) = api.nvrtcCompileProgram(program, len(options), options)
            log = bytearray(api.nvrtcGetProgramLogSize(program)[1])
            api.nvrtcGetProgramLog(program, log)
            text = log.rstrip(b"\0").decode(errors="replace")
            if status != api.nvrtcResult.NVRTC_SUCCESS:
                raise _failure(self.name, text or status.name)
            cubin = bytearray(api.nvrtcGetCUBINSize(program)[1])
            api.nvrtcGetCUBIN(program, cubin)
            return bytes(cubin), text
        finally:
            api.nvrtcDestroyProgram(program)


class Nvcc:
    name = "nvcc"

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        except OSError:
            banner = ""
        release = re.search(r"release (\d+)\.(\d+)", banner)
        self.version: tuple[int, ...] = tuple(map(int, release.groups())) if release else (0, 0)

    def compile(self, source: str, capability: int) -> bytes:
        import pycuda.compiler
        import pycuda.driver

        # ptxas remarks on generated code, which the caller can do nothing about.
        warnings.filterwarnings("ignore", "The CUDA compiler succeeded", module="backlit")
        try:
            return pycuda.compiler.compile(
                source,
                nvcc=self._path,
                options=list(FLAGS),
                no_extern_c=True,
                arch=_architecture(capability),
                cache_dir=False,  # the caller keeps the result
            )
        except pycuda.driver.CompileError as error:
            hint = "\nset BACKLIT_CUDA_COMPILER=nvrtc if this nvcc is at fault"
            raise _failure(self._path, f"{error.stderr or error.stdout}"[:3000] + hint) from None


def choose_compiler(driver_version: tuple[int, int]) -> Nvcc | Nvrtc:
    """nvcc from the PATH if the driver can load its output, else NVRTC.

    A driver loads what any compiler of its own major version, or an older one, has made.
    """
    wanted = os.environ.get("BACKLIT_CUDA_COMPILER", "").lower()
    if wanted not in ("", "nvcc", "nvrtc"):
        raise Error(f"BACKLIT_CUDA_COMPILER is {wanted!r}; it can be nvcc or nvrtc")
    path = None if wanted == "nvrtc" else shutil.which("nvcc")
    nvcc = Nvcc(path) if path else None
    if nvcc is not None and nvcc.version < (12, 0):
        nvcc = None
    if wanted == "nvcc" and nvcc is None:
        raise Error("BACKLIT_CUDA_COMPILER is nvcc, but the PATH has no nvcc from CUDA 12 or later")
    if nvcc is not None and (wanted or nvcc.version[0] <= driver_version[0]):
        compiler = nvcc
    else:
        compiler = Nvrtc()
    if compiler.version[0] > driver_version[0]:
        needed, found = (".".join(map(str, v)) for v in (compiler.version, driver_version))
        raise Error(
            f"the NVIDIA driver supports CUDA {found}, which is too old for {compiler.name} "
            f"{needed}; update the driver, or put an nvcc from CUDA {found} on the PATH"
        )
    return compiler
