"""`bl.compute`: its values and derivatives, the ops that it becomes, and what it refuses."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from beside_torch import check_together

import backlit as bl

rng = np.random.default_rng(0)
A, B, V = rng.standard_normal((5, 7)), rng.standard_normal((7, 3)), rng.standard_normal(7)
K = bl.reduce_axis(7)


def convolve(x, w, stride=2, padding=3, dilation=2):
    (channels, length), (outputs, _, size) = x.shape, w.shape
    c, k = bl.reduce_axis(channels), bl.reduce_axis(size)

    def element(o, i):
        at = stride * i + dilation * k - padding
        return bl.sum(bl.where((at >= 0) & (at < length), x[c, at], 0) * w[o, c, k], axis=(c, k))

    count = (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
    return bl.compute((outputs, count), element)


def softmax(a):
    def element(i, j):
        top = bl.max(a[i, K], axis=K)
        return bl.exp(a[i, j] - top) / bl.sum(bl.exp(a[i, K] - top), axis=K)

    return bl.compute(a.shape, element)


def nested(a, b):
    n = bl.reduce_axis(3)
    return bl.compute(5, lambda i: bl.mean(bl.tanh(bl.sum(a[i, K] * b[K, n], axis=K)), axis=n))


def joined(v):
    return bl.compute(14, lambda i: bl.where(i < 7, v[i], -v[13 - i]))


def shifted_sums(a):
    return bl.compute(6, lambda i: bl.where(i != 0, bl.sum(a[i - 1, K], axis=K), 2.0))


CASES = {
    "matmul": (
        lambda a, b: bl.compute((5, 3), lambda i, j: bl.sum(a[i, K] * b[K, j], axis=K)),
        *(torch.matmul, A, B),
    ),
    "convolution": (convolve, lambda x, w: F.conv1d(x, w, None, 2, 3, 2), A, rng.random((4, 5, 3))),
    "softmax": (softmax, lambda a: a.softmax(1), A),
    "nested sums": (nested, lambda a, b: (a @ b).tanh().mean(1), A, B),
    "both branches guarded": (joined, lambda v: torch.cat([v, -v.flip(0)]), V),
    "guard round a sum": (shifted_sums, lambda a: F.pad(a.sum(1), (1, 0), value=2), A),
    "guard by exclusion": (
        lambda v: bl.compute(9, lambda i: bl.where((i < 1) | ~(i <= 7), 0, v[i - 1] ** 2)),
        *(lambda v: F.pad(v**2, (1, 1)), V),
    ),
    "triangle": (
        lambda v: bl.compute(7, lambda i: bl.sum(bl.where(i >= K, v[i - K], 0), axis=K)),
        *(lambda v: v.cumsum(0), V),
    ),
    "division and remainder": (
        lambda a: bl.compute(35, lambda i: a[i % 5, i // 5] + a[-1, (i + 3) % 7]),
        *(lambda a: a.T.flatten() + a[-1].roll(-3).repeat(5), A),
    ),
    "indices as numbers, and whole arrays": (
        lambda a: bl.compute((7, 5), lambda i, j: (a.T * 2)[i, j] * (i * j - 3) + a.mean()),
        lambda a: a.T * 2 * (torch.outer(torch.arange(7), torch.arange(5)) - 3) + a.mean(),
        A,
    ),
    "a scalar": (lambda v: bl.compute((), lambda: bl.prod(v[K], axis=K)), torch.prod, V),
}


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_in_float64(name):
    check_together({name: CASES[name]}, "numpy", np.float64, order=2, tolerance=1e-10)


def test_compiled_gradients(compiled_target):
    cases = {name: CASES[name] for name in ("convolution", "triangle", "guard round a sum")}
    check_together(cases, compiled_target, np.float32, order=1, tolerance=1e-5)


@pytest.mark.slow
def test_compiled_second_derivatives(compiled_target):
    check_together(CASES, compiled_target, np.float32, order=2, tolerance=1e-4)


def test_a_convolution_is_one_op_with_a_guarded_read():
    text = bl.jit(convolve, target="numpy").compile(*CASES["convolution"][2:]).ir("grad")
    assert text.count("ten.compute") == 1 and "ten.select" not in text
    assert "[k0, 2 * i1 + 2 * k1 - 3] if 0 <= 2 * i1 + 2 * k1 - 3 < 7" in text


def test_an_unselected_element_is_not_multiplied():
    v = bl.asarray([1.0, math.inf, math.nan])
    k = bl.reduce_axis(3)
    sums = bl.compute(2, lambda i: bl.sum(bl.where(k <= i, v[k] * v[i - k], 0), axis=k))
    assert sums.tolist() == [1, math.inf]


def test_empty_axes_and_long_bodies():
    v, nothing = bl.asarray(V), bl.reduce_axis(0)
    assert bl.compute((0, 2), lambda i, j: v[:0][i]).shape == (0, 2)
    assert bl.compute(2, lambda i: bl.prod(v[:0][nothing], axis=nothing)).tolist() == [1, 1]
    np.testing.assert_allclose(bl.compute(7, lambda i: sum([v[i]] * 1500)), 1500 * V)


@pytest.mark.parametrize(
    "element, message",
    [
        (lambda v, i: v[i + 1], "the index row + 1 can be 7, which is out of range for axis 0"),
        (lambda v, i: bl.sum(v[i - K], axis=K), "can be -6"),
        (lambda v, i: bl.where(i > 0, v[i - 2], 0), "row - 2 can be -1"),
        (lambda v, i: bl.where((i > 0) | (v[i] > 0), v[i - 1], 0), "row - 1 can be -1"),
        (lambda v, i: bl.where(i > 0, 0, v[i - 1]), "row - 1 can be -1"),
        (lambda v, i: v[i, i], "needs 1 indices"),
        (lambda v, i: v[i * i], "depends on an index"),
        (lambda v, i: V[i], "bl.asarray that first"),
        (lambda v, i: v[i] if i else 0, "use bl.where"),
    ],
)
def test_faults(element, message):
    v = bl.asarray(V)
    with pytest.raises(bl.CompileError, match=re.escape(message)) as caught:
        bl.compute(7, lambda row: element(v, row))
    assert str(caught.value).startswith(f"{__file__}:{element.__code__.co_firstlineno}:")


def test_misused_axes():
    v = bl.asarray(V)
    with pytest.raises(bl.CompileError, match="an axis that it does not reduce over"):
        bl.compute(7, lambda i: v[K])
    with pytest.raises(bl.CompileError, match="must take 2 indices"):
        bl.compute((7, 7), lambda i: v[i])
    with pytest.raises(bl.CompileError, match="outside the function given to"):
        v[K]


def test_numpy_arrays_can_be_indexed():
    def product(a, b):
        return bl.compute((5, 3), lambda i, j: bl.sum(a[i, K] * b[K, j], axis=K))

    np.testing.assert_allclose(product(A, B), A @ B)
    np.testing.assert_allclose(bl.grad(lambda a: product(a, B).sum())(A), np.ones((5, 3)) @ B.T)
    params = {"a": A, "scale": np.float64([4, 9])}
    element = lambda i, v=V: params["a"].T[i, 0] * np.sqrt(params["scale"])[1] + v[i] * B[i, 2]
    np.testing.assert_allclose(bl.compute(7, element), A[0] * 3 + V * B[:, 2])
    assert type(params["a"]) is type(B) is np.ndarray
