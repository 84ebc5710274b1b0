"""The CPU's thin products and its products of integers and of bf16, against NumPy.

The operands are small whole numbers, so every order of summing gives exactly the same.
"""

import itertools

import ml_dtypes
import numpy as np
import pytest

import backlit as bl


def whole(*shape, dtype=np.float32, most=3, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-most, most + 1, shape).astype(dtype)


def exactly(function, *arguments, strategy):
    """`function` takes its array library first. Gives the executable."""
    executable = bl.jit(lambda *xs: function(bl, *xs), target="cpu").compile(*arguments)
    assert f"schedule {strategy}(" in executable.ir("kern")
    executable.fill_arena()
    for got, wanted in zip(executable(*arguments), function(np, *arguments), strict=True):
        np.testing.assert_array_equal(got, wanted)
    return executable


SHAPES = [(1, 75, 101), (5, 4203, 37), (8, 64, 1100)]
GRID = itertools.product([1, 2, 3, 4, 7], [32, 257, 2049], [33, 47, 4099])


@pytest.mark.parametrize(
    ("m", "k", "n"), [*SHAPES, *(pytest.param(*each, marks=pytest.mark.slow) for each in GRID)]
)
def test_few_rows_in_either_layout_and_on_either_side(m, k, n):
    def products(xp, x, w, turned, bias):
        return xp.maximum(x @ w + bias, 0), x @ turned.T, turned @ (x + 1).T

    arguments = whole(m, k), whole(k, n), whole(n, k, seed=1), whole(n)
    text = exactly(products, *arguments, strategy="thin").ir("kern")
    assert "along_k = 0" in text and "along_k = 1" in text and "schedule product" not in text


def test_work_on_the_matrix_is_fused_and_never_sees_past_its_edges():
    """Past the edges a load gives 0, and 1 / 0 would spoil the sums."""

    def products(xp, x, w, turned):
        return (4 / x) @ (4 / w.astype(np.float32)), (4 / x) @ (4 / turned.astype(np.float32)).mT

    x, w, turned = 2 ** (whole(3, 1, 45) % 3), whole(3, 45, 51) % 2 + 1, whole(3, 51, 45) % 2 + 1
    exactly(products, x, w.astype(np.int8), turned.astype(ml_dtypes.bfloat16), strategy="thin")


@pytest.mark.parametrize("rows", [1, 3])
def test_gates_share_a_kernel(rows):
    def gated(xp, x, w):
        both = x @ w.T
        return (both[:, :50] * both[:, 50:],)

    assert exactly(gated, whole(rows, 40), whole(100, 40), strategy="thin").stats.launches == 1


@pytest.mark.parametrize("turned", [False, True])
def test_one_program_for_a_prompt_and_for_a_token(turned):
    def layer(x, w, bias):
        return x @ (w.T if turned else w) + bias

    fast = bl.jit(layer, target="cpu", dynamic_axes={0: {0: bl.Dim("rows", max=300)}})
    w, bias = whole(*(523, 260)[:: 1 if turned else -1]), whole(523)
    for rows in (1, 5, 8, 9, 300):
        x = whole(rows, 260)
        fast.compile(x, w, bias).fill_arena()
        np.testing.assert_array_equal(fast(x, w, bias), layer(x, w, bias))
    assert "schedule thin_or_product(" in fast.compile(x, w, bias).ir("kern")


def test_a_cache_and_rows_that_vary():
    def decode(q, keys, values):
        return (q @ keys.mT) @ values

    rows, length = bl.Dim("rows", max=6), bl.Dim("length", max=2500)
    axes = {0: {1: rows}, 1: {1: length}, 2: {1: length}}
    fast = bl.jit(decode, target="cpu", dynamic_axes=axes)
    for m, t in [(1, 1), (6, 37), (4, 2500)]:
        arguments = whole(2, m, 40), whole(2, t, 40), whole(2, t, 33, most=1)
        np.testing.assert_array_equal(fast(*arguments), decode(*arguments))
    assert fast.compile(*arguments).ir("kern").count("schedule thin(") == 2


@pytest.mark.parametrize(
    ("dtype", "k", "in_pairs"),
    [
        (np.int8, 1400, True),
        (np.int16, 21, True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(np.uint8, 70, True), (np.int16, 6, True), (np.uint16, 64, False)]
        ),
    ],
)
def test_integers_sum_in_32_bits(dtype, k, in_pairs):
    def products(xp, a, b, turned):
        a, b, turned = (x.astype(np.int32) for x in (a, b, turned))
        return a @ b, a @ turned.T

    def any_numbers(*shape):
        limits = np.iinfo(dtype)
        numbers = np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape, dtype)
        numbers[:2] = limits.min
        return numbers

    arguments = any_numbers(19, k), any_numbers(k, 35), any_numbers(43, k)
    executable = exactly(products, *arguments, strategy="product")
    assert ("simd.dot_pairs" in executable.ir("simd")) == in_pairs


def in_f32(a, b):
    return bl.matmul(a, b, dtype=bl.float32)


@pytest.mark.parametrize("k", [2700, 37, pytest.param(4, marks=pytest.mark.slow)])
def test_bf16_in_pairs_in_every_layout(k, cpu_with):
    def products(xp, a, b, turned_a, turned_b):
        pairs = itertools.product([a, turned_a.T], [b, turned_b.T])
        shifted = (a[:, 1:], b[1:]), (a + 1, b + 2)  # the zero that ends an odd K must stay 0
        multiply = in_f32 if xp is bl else lambda x, y: np.float32(x) @ np.float32(y)
        return [multiply(x, y) for x, y in (*pairs, *shifted)]

    cpu_with(bf16_pairs=1)
    shapes = (19, k), (k, 35), (k, 21), (43, k)
    arguments = [whole(*shape, dtype=ml_dtypes.bfloat16) for shape in shapes]
    text = exactly(products, *arguments, strategy="product").ir("simd")
    assert "simd.dot_pairs" in text and "math.fma" not in text
    assert ("simd.view" in text) == (k % 2 == 0)


def test_a_pair_of_bf16_is_not_read_as_a_number(cpu_with):
    """As an f32, a pair with an infinity is a signalling NaN, and one with a zero is subnormal."""
    cpu_with(bf16_pairs=1)
    a, b = np.ones((16, 8), ml_dtypes.bfloat16), np.ones((8, 16), ml_dtypes.bfloat16)
    a[0, 1], a[1, 2], a[2, 3], b[5, 3] = np.inf, -np.inf, 0, 0

    def products(xp, a, b):
        multiply = in_f32 if xp is bl else lambda x, y: np.float32(x) @ np.float32(y)
        return multiply(a, b), multiply(b.T, a.T), multiply(xp.full(a.shape, np.inf, a.dtype), b)

    with np.errstate(invalid="ignore"):
        exactly(products, a, b, strategy="product")


def test_bf16_in_pairs_over_a_k_that_varies_and_rows_that_are_gathered(cpu_with):
    cpu_with(bf16_pairs=1)
    length = bl.Dim("length", max=700)

    def products(a, b, table, rows):
        return in_f32(a.T, b), in_f32(table[rows - 100].T, b)

    axes = {n: {0: length} for n in (0, 1, 3)}
    compiled = bl.jit(products, target="cpu", dynamic_axes=axes)
    table = whole(9, 24, dtype=ml_dtypes.bfloat16)
    for k in (1, 2, 33, 699, 700):
        a, b = (whole(k, n, dtype=ml_dtypes.bfloat16) for n in (20, 48))
        rows = whole(k, dtype=np.int32) + 103
        executable = compiled.compile(a, b, table, rows)
        executable.fill_arena()
        for got, left in zip(executable(a, b, table, rows), (a, table[rows - 100]), strict=True):
            np.testing.assert_array_equal(got, np.float32(left).T @ np.float32(b))
    assert "pairs = 1" in executable.ir("kern")


def test_a_transposed_left_operand_in_panels_for_rows_and_a_k_that_vary():
    rows, length = bl.Dim("rows", max=400), bl.Dim("length", max=700)
    axes = {0: {0: length, 1: rows}, 1: {0: length}}
    fast = bl.jit(lambda a, b: a.T @ b, target="cpu", dynamic_axes=axes)
    for m, k in [(1, 1), (47, 300), (56, 9), (400, 700)]:
        a, b = whole(k, m), whole(k, 1100)
        fast.compile(a, b).fill_arena()
        np.testing.assert_array_equal(fast(a, b), a.T @ b)


def test_narrow_integers_wrap():
    a, b = whole(20, 64, dtype=np.int8, most=127), whole(64, 40, dtype=np.int8, most=127)
    exactly(lambda xp, a, b: (a @ b, a[:2] @ b), a, b, strategy="thin")


def test_an_index_in_the_epilogue_leaves_the_product_its_lanes():
    def looked_up(xp, x, w, table, places):
        return (x @ w + table[places],)

    arguments = whole(20, 24), whole(24, 35), whole(9), whole(20, 35, dtype=np.int64)
    narrow = exactly(looked_up, *arguments, strategy="product").ir("kern")
    plain = bl.jit(bl.matmul, target="cpu").compile(*arguments[:2]).ir("kern")
    assert narrow.split("lanes = ")[1][:2] == plain.split("lanes = ")[1][:2]
