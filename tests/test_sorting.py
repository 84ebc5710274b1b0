"""Sorts and searches beside NumPy, on every path of every strategy."""

import itertools
import re

import numpy as np
import pytest

import backlit as bl
from backlit.passes import decompose_sort

TYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
TYPES += ["float16", bl.bfloat16, "float32", "float64"]


def keys(shape, dtype, seed=0):
    """Any bits, so NaNs of both signs too, with many ties among the type's special values."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind in "iu":
        special = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
    else:
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1], dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), x)


def order_of(x, axis=-1, descending=False):
    """By ranks, which can be negated in any type."""
    with np.errstate(invalid="ignore"):
        ranks = np.unique(x if x.dtype.kind in "biu" else x.astype(float), return_inverse=True)[1]
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def assert_same_bits(actual, expected):
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    is_nan = expected != expected  # a 16-bit NaN may come back quiet
    np.testing.assert_array_equal(actual != actual, is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


def check(target, *cases):
    """A case is an array, an axis, whether to descend, and k or None."""

    def run(arrays):
        return [
            (bl.sort(x, axis, descending=down), bl.argsort(x, axis, descending=down))
            if k is None
            else bl.top_k(x, k, axis, largest=down)
            for x, (_, axis, down, k) in zip(arrays, cases)
        ]

    arrays = [case[0] for case in cases]
    executable = bl.jit(run, target=target).compile(arrays)
    for (x, axis, down, k), (values, indices) in zip(cases, executable(arrays), strict=True):
        order = np.take(order_of(x, axis, down), np.arange(x.shape[axis])[:k], axis)
        np.testing.assert_array_equal(indices, order, f"{x.dtype} {x.shape} {k=}", strict=True)
        with np.errstate(invalid="ignore"):
            assert_same_bits(values, np.take_along_axis(x, order, axis))
    return executable


QUICK = ("uint64", bl.bfloat16)


@pytest.mark.parametrize(
    "dtype", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in TYPES], ids=str
)
def test_each_type_sorts_and_selects(target, dtype):
    x = keys((2, 301), dtype)
    check(target, (x, 1, False, None), (x, 1, True, 37))


def test_rows_along_any_axis_and_at_the_edges(target):
    x, empty = keys((3, 11, 2), "float32"), np.zeros((2, 0), np.float32)
    check(
        target,
        (x, 1, True, None),
        (x, 0, False, 1),
        (x, 1, True, 0),
        (x[:1], 0, False, None),
        (empty, 0, True, None),
        (empty, 1, True, 0),
    )


def test_a_selection_survives_rows_that_keep_improving(target):
    rising, least = np.arange(700, dtype=np.int32), np.full(700, -(2**31), np.int32)
    check(target, (np.stack([rising, rising[::-1], rising // 50, least, ~least]), 1, False, 70))


def test_threads_share_one_long_row():
    """Equal keys are split by position, and the last case puts most keys beside the samples."""
    n = 70_001
    lopsided = np.where(np.isin(np.arange(n), np.arange(256) * n // 256), -1, np.arange(n) % 977)
    text = bl.jit(bl.argsort, target="cpu").compile(np.zeros(n, np.int32)).ir("kern")
    text, edits = re.subn(r"splits = .*tasks = \d+", "splits = 2, parts = 3, tasks = 3", text)
    run = bl.compile(text, target="cpu")
    assert edits == 1
    for x in (keys((n,), "int32"), np.zeros(n), np.arange(n)[::-1], lopsided):
        np.testing.assert_array_equal(run(x.astype(np.int32)), np.argsort(x, stable=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_half_of_a_long_row(dtype):
    check("cpu", (keys((70_001,), dtype), 0, True, 35_000))


def test_a_gpu_sorts_long_rows_by_a_network(cuda_target, monkeypatch):
    monkeypatch.setattr(decompose_sort, "SHORT_ROW", 8)
    monkeypatch.setattr(decompose_sort, "FEW_PAIRS", 0)
    x = keys((21, 3), "float32", seed=5)
    executable = check(cuda_target, (x, 0, False, None), (x, 0, True, 4))
    assert "ten.argsort" not in executable.ir("ten")


def test_a_gpu_selects_from_long_rows_in_rounds(cuda_target, monkeypatch):
    """The padding must lose even to a row that has only the worst key."""
    monkeypatch.setattr(decompose_sort, "SHORT_ROW", 8)
    monkeypatch.setattr(decompose_sort, "FEW_PAIRS", 0)
    x = keys((4, 41), "float32", seed=6)
    x[0], x[1] = np.nan, -np.inf
    text = check(cuda_target, (x, 1, False, 2), (x, 1, True, 2)).ir("ten")
    assert text.count("ten.argsort") == 6 and "ten.scan" not in text

    function = lambda x: (bl.top_k(x, 2)[1], bl.argsort(x, descending=True))
    run = bl.jit(function, target=cuda_target, dynamic_axes={0: {1: bl.Dim("t", min=2, max=41)}})
    for part in (x[:, :2], x[:, :17], x):
        order = order_of(part, descending=True)
        assert [each.tolist() for each in run(part)] == [order[:, :2].tolist(), order.tolist()]


def test_the_gradient_follows_each_value(target):
    x, scale = np.float32([[3, 1, 3, 2], [0, 5, -0.0, 4]]), np.float32([1, 10, 100])
    loss = lambda x: bl.sum(bl.top_k(x, 3)[0] * scale)
    assert bl.jit(bl.grad(loss), target=target)(x).tolist() == [[1, 0, 10, 100], [100, 1, 0, 10]]


@pytest.mark.parametrize("k", [-1, 5, 1.5])
def test_a_wrong_k_is_refused(k):
    with pytest.raises(bl.CompileError, match="top_k"):
        bl.top_k(np.zeros((2, 4)), k)


def test_searches_of_long_tables(target):
    table, values = np.sort(keys((257,), "float32")), keys((3, 50), "float32", seed=1)
    values[0] = table[::5][:50]
    wide = np.arange(200, dtype=np.int64) * 3 + 2**60

    def search(table, values, wide):
        sides = [bl.searchsorted(table, values, side=side) for side in ("left", "right")]
        return *sides, bl.isin(values, table[::-1]), bl.isin(wide + wide % 2, wide, invert=True)

    expected = [np.searchsorted(table, values, side) for side in ("left", "right")]
    expected += [np.isin(values, table), wide % 2 == 1]
    for actual, wanted in zip(bl.jit(search, target=target)(table, values, wide), expected):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 7, 8, 9, 48, 96, 97, 256, 1000, 9000])
def test_each_length(compiled_target, length):
    arrays = [keys((3, length), dtype, length) for dtype in ("float32", "int64")]
    counts = {None, 1, min(length, 5), length // 5}
    check(compiled_target, *((x, 1, True, k) for x, k in itertools.product(arrays, counts)))


def test_one_program_sorts_every_size(target):
    b, t = bl.Dim("b", max=5), bl.Dim("t", min=3, max=400)

    def function(x):
        row = bl.sort(x[0])
        return bl.argsort(x), bl.top_k(x, 3)[1], bl.searchsorted(row, x), bl.isin(x, row)

    run = bl.jit(function, target=target, dynamic_axes={0: {0: b, 1: t}})
    for shape in [(2, 3), (5, 400), (1, 97), (3, 33)]:
        x = keys(shape, "float32")
        expected = order_of(x), order_of(x, descending=True)[:, :3]
        expected += np.searchsorted(np.sort(x[0]), x), np.isin(x, x[0])
        for actual, wanted in zip(run(x), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


def test_k_may_vary(target):
    lower_half = lambda x: bl.top_k(x, (x.shape[1] + 1) // 2, largest=False)[1]
    run = bl.jit(lower_half, target=target, dynamic_axes={0: {1: bl.Dim("t", max=300)}})
    for length in (1, 2, 131, 300):
        x = keys((2, length), "int16")
        np.testing.assert_array_equal(run(x), order_of(x)[:, : (length + 1) // 2])
