"""A Python number or an integer scalar beside a 16-bit float: only the result is rounded."""

import operator

import numpy as np
import pytest
import torch

import backlit as bl

NUMBERS = [1e-8, 65536.0, 0.1, -1.3, 70000, 2049]
ARITHMETIC = [
    *(operator.add, operator.sub, operator.mul, operator.truediv),
    *(operator.mod, operator.floordiv, operator.pow, bl.atan2, bl.hypot, bl.logaddexp),
    lambda x, n: n / x,
    lambda x, n: n - x,
    lambda x, n: abs(n) ** x,
    lambda x, n: bl.asarray(x).at[1:].multiply(n),
    lambda x, n: bl.asarray(x).at[np.array([0, 2, 0])].add(n),
]
VALUES = np.array([60000, 1e-3, -60000, 0.5, 1000, 3])


def test_a_mean_over_a_large_integer_mask(target):
    loss, mask = np.full(70000, 0.5, np.float16), np.ones(70000, np.int32)
    mean = lambda loss, mask: bl.sum(loss * mask) / bl.sum(mask)
    value, gradient = bl.jit(bl.value_and_grad(mean), target=target)(loss, mask)
    assert value.dtype == np.float16 and float(value) == 0.5
    assert (np.asarray(gradient) == np.float16(1 / 70000)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_scaling_has_pytorchs_bits(target, dtype):
    x = torch.tensor(VALUES, dtype=dtype)
    scale = lambda x, given: [(x * n, x / n) for n in (*NUMBERS, *given)]
    given = [*NUMBERS, torch.tensor(70000)]
    found = bl.tree.leaves(bl.jit(scale, target=target)(x, given))
    for got, wanted in zip(found, bl.tree.leaves(scale(x, given)), strict=True):
        assert got.dtype.itemsize == 2 and got.tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", [bl.float16, bl.bfloat16])
@pytest.mark.parametrize("as_argument", [False, True])
def test_arithmetic_with_a_number_is_that_of_float32_rounded_once(dtype, as_argument):
    def everything(x, given):
        numbers = [*given, bl.asarray(np.int32(70001))] if as_argument else NUMBERS
        return [f(x, n) for f in ARITHMETIC for n in numbers]

    x, run = VALUES.astype(dtype), bl.jit(everything, target="numpy")
    for got, wide in zip(run(x, NUMBERS), run(x.astype(np.float32), NUMBERS), strict=True):
        assert got.dtype == dtype
        wanted = np.asarray(bl.astype(wide, dtype))
        np.testing.assert_array_equal(np.asarray(got, np.float32), wanted.astype(np.float32))


def test_outside_jit_too():
    x = bl.asarray(np.float16([60000, 1e-3]))
    assert (x * 1e-8).tolist()[0] == np.float16(6e-4) and (x * 65536.0).tolist()[1] == 65.5625


def test_comparisons_and_choices_round_the_number_as_pytorch_does():
    x = torch.tensor([0, 0.1, 2048, np.inf], dtype=torch.float16)
    ours = bl.asarray(x)
    for n in (0.1, 1e-8, 2049):
        for compare in (operator.eq, operator.lt, operator.ge):
            assert compare(ours, n).tolist() == compare(x, n).tolist()
        assert bl.clip(ours, n).tolist() == x.clamp(n).tolist()
        assert bl.where(ours > 0, ours, n).tolist() == torch.where(x > 0, x, n).tolist()


def test_a_number_that_16_bits_hold_adds_no_cast():
    text = bl.jit(lambda x: x * 0.5 + 1, target="numpy").compile(np.float16([1])).ir("ten")
    assert "ten.mul" in text and "ten.cast" not in text
