"""What NVRTC makes of generated CUDA: registers, spills and instructions, kernel by kernel."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import nvidia

from backlit.runtime.cuda.compilers import Nvrtc

CAPABILITIES = (80, 90)
_REPORT = re.compile(
    r"Function properties for (\w+)\s+(?:ptxas\s+\.\s+)?(\d+) bytes stack frame, (\d+) bytes spill "
    r"stores.*?(?:Used (\d+) registers|(?=Function properties)|\Z)",
    re.DOTALL,
)


class Resources(NamedTuple):
    registers: int
    stack_bytes: int
    spilled_bytes: int


def tool(name):
    """A program from NVIDIA's pip packages."""
    return next(path for root in nvidia.__path__ for path in Path(root).glob(f"*/bin/{name}"))


def compile_cubin(source, capability):
    """The cubin, and the resources of each kernel in it."""
    cubin, log = Nvrtc().compile_with_log(source, capability, ["--ptxas-options=-v"])
    kernels = re.findall(r"__launch_bounds__\([^)]*\)\s*(\w+)\(", source)
    found = {
        name: Resources(int(registers or 0), int(stack), int(spilled))
        for name, stack, spilled, registers in _REPORT.findall(log)
    }
    return cubin, {name: found[name] for name in kernels}


def instructions(cubin):
    """For each kernel, how often each machine instruction, with its modifiers, stands in it."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([tool("nvdisasm"), "-c", file.name], text=True)
    _, *parts = re.split(r"\n\.text\.(\w+):\n", listing)
    return {
        name: Counter(re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)", code))
        for name, code in zip(parts[::2], parts[1::2])
    }
