"""The machine's name, and its measured peak arithmetic and memory bandwidth."""

import ctypes
import os
import platform
import re
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Machine(NamedTuple):
    name: str
    flops: float  # a second
    bandwidth: float  # bytes a second

    def floor(self, workload):
        """The seconds below which no implementation can go."""
        return max(workload.flops / self.flops, workload.traffic / self.bandwidth)

    def __str__(self):
        return f"{self.name}: {self.flops / 1e9:,.0f} GFLOP/s, {self.bandwidth / 1e9:,.0f} GB/s"


def best_rate(work, clock=time.perf_counter, repeats=25):
    """`work()` returns how much it did."""
    rates = []
    for _ in range(repeats):
        start = clock()
        rates.append(work() / (clock() - start))
    return max(rates)


def cpu(threads, clock=time.perf_counter, reads_only=False):
    """The bandwidth is that of an update in place, which counts its writes, or of reading alone."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        source, built = Path(__file__).with_name("limits.c"), Path(folder, "limits.so")
        compiler, *extra = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([compiler, *flags, *extra, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))

    def rate(loop, count, floats):
        loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_long, ctypes.c_void_p]
        with ThreadPoolExecutor(threads) as pool:
            arrays = list(pool.map(lambda _: np.full(floats, 0.5, np.float32), range(threads)))
            aligned = [-(-x.ctypes.data // 64) * 64 for x in arrays]
            return best_rate(lambda: sum(pool.map(lambda data: loop(count, data), aligned)), clock)

    share = max((1 << 28) // threads, 1 << 23)  # together 1 GiB, far more than any cache
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = f"{model[1] if model else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
    flops = rate(library.multiply_add, 8_000_000, 1024)
    return Machine(
        name, flops, rate(library.scan if reads_only else library.stream, share, share + 16)
    )


def gpu():
    """The rates of cuBLAS in bfloat16, and of a copy."""
    import torch

    def repeated(operation, amount):
        for _ in range(20):
            operation()
        torch.cuda.synchronize()
        return 20 * amount

    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    x, y = torch.zeros(2, 1 << 28, device="cuda")
    flops = best_rate(lambda: repeated(lambda: a @ b, 2 * 8192**3))
    bandwidth = best_rate(lambda: repeated(lambda: x.copy_(y), 2 * x.nbytes))
    return Machine(torch.cuda.get_device_name(), flops, bandwidth)
