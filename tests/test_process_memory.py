"""What a process's resident memory does, by the kernel's own count. Each case is a new process."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import ctypes, gc, json, re
import numpy as np
import backlit as bl

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
"""

PEAK = """
def loss(weights, x):
    for w in weights:
        x = bl.tanh(x @ w)
    return bl.sum(x)

random = np.random.default_rng(0)
weights = [random.random((64, 64), "f4") / 64 for _ in range(12)]
arguments = bl.device_put((weights, random.random((32768, 64), "f4")), "cpu")
executable = bl.jit(bl.grad(loss), target="cpu", memory_budget=BUDGET).compile(*arguments)
gc.collect()
ctypes.CDLL(None).malloc_trim(0)
open("/proc/self/clear_refs", "w").write("5")  # forgets the peak so far
before = resident("VmRSS")
results = executable(*arguments)
growth = resident("VmHWM") - before - sum(each.nbytes for each in results)
print(json.dumps([growth, executable.stats.arena_bytes]))
"""

FLAT = """
f = bl.jit(lambda w, x, n: (w * 0.5 + n, bl.exp(x) @ w), target="cpu", donate_argnums=0)
w, x, sizes = np.zeros((64, 64), "f4"), np.zeros((64, 8), "f4").T, []
for calls in (200, 10_000):
    for n in range(calls):
        w, y = f(w, x, n)
        np.from_dlpack(y), float(np.asarray(y)[0, 0])
    sizes.append(resident("VmRSS"))
print(json.dumps(sizes))
"""


def run(script):
    done = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("budget", [pytest.param(None, marks=pytest.mark.slow), 60 << 20])
def test_the_peak_grows_by_the_arena_and_the_results(budget):
    growth, arena_bytes = run(PEAK.replace("BUDGET", str(budget)))
    assert 30 << 20 < arena_bytes <= (budget or arena_bytes)
    assert growth == pytest.approx(arena_bytes, rel=0.1)


def test_ten_thousand_calls_leave_memory_flat():
    early, late = run(FLAT)
    assert late - early < 256 << 10
