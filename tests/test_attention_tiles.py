"""The CPU's attention where its tiles do not divide the lengths, at each width of vector."""

from dataclasses import replace

import numpy as np
import pytest

import backlit as bl
from backlit.runtime.cpu import hardware

MACHINES = [(32, 16), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(16, 16), (64, 32)])]


def with_gradients(q, k, v, seen):
    def total(q, k, v):
        padded = bl.nn.attention(q, k, v, seen[:, None])
        return bl.sum(bl.sin(padded + bl.nn.attention(q, k, v, causal=True)))

    return bl.value_and_grad(total, (0, 1, 2))(q, k, v)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("vector_bytes", "registers"), MACHINES)
def test_any_lengths(vector_bytes, registers, dtype, monkeypatch):
    machine = replace(hardware.host_target(), vector_bytes=vector_bytes, registers=registers)
    monkeypatch.setattr(hardware, "host_target", lambda: machine)
    i, j = bl.Dim("i", max=150), bl.Dim("j", max=200)
    axes = {0: {1: i}, 1: {1: j}, 2: {1: j}, 3: {1: j}}
    fast, random = bl.jit(with_gradients, target="cpu", dynamic_axes=axes), np.random.default_rng(0)
    for queries, keys in [(1, 1), (2, 17), (7, 9), (9, 34), (33, 131), (67, 50), (150, 200)]:
        shapes = [(17, queries, 12), (17, keys, 12), (17, keys, 21)]
        q, k, v = (random.standard_normal(shape).astype(dtype) for shape in shapes)
        seen = (np.arange(keys) // 40 + np.arange(17)[:, None]) % 3 > 0
        executable = fast.compile(q, k, v, seen)
        executable.fill_arena()
        got, wanted = fast(q, k, v, seen), bl.jit(with_gradients, target="numpy")(q, k, v, seen)
        for a, b in zip([got[0], *got[1]], [wanted[0], *wanted[1]], strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)
