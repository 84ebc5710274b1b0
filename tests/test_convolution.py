"""Convolutions against PyTorch: in 16 bits, and with gradients or weights that are not finite."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import backlit as bl


def small_integers(*shape):
    """None is 0, and their sums and products are exact."""
    return np.random.default_rng(shape).choice([-2.0, -1.0, 1.0, 2.0], shape)


def ours(x, w, dy, options):
    y, pullback = bl.vjp(lambda x, w: bl.nn.conv2d(x, w, None, *options), x, w)
    return y, *pullback(dy)


def theirs(x, w, dy, options):
    x, w = (torch.tensor(each.astype(np.float64), requires_grad=True) for each in (x, w))
    y = F.conv2d(x, w, None, *options)
    return y.detach(), *torch.autograd.grad(y, (x, w), torch.tensor(dy.astype(np.float64)))


def arrays(channels, outputs, length, size, options, dtype=np.float32):
    x = small_integers(2, channels, length, length + 1)
    w = small_integers(outputs, channels // options[3], size, size)
    dy = small_integers(*F.conv2d(torch.tensor(x), torch.tensor(w), None, *options).shape)
    return [each.astype(dtype) for each in (x, w, dy)]


@pytest.mark.parametrize("dtype", [bl.bfloat16, bl.float16])
def test_a_16_bit_convolution_and_its_gradients_are_products(target, dtype):
    cases = [(3, (1, 1, 1, 1)), (3, (2, 1, 1, 2)), (1, (2, 0, 1, 1))]
    given = [arrays(8, 12, 7, size, options, dtype) for size, options in cases]
    run = lambda given: [ours(*each, options) for each, (_, options) in zip(given, cases)]
    executable = bl.jit(run, target=target).compile(given)
    for found, each, (_, options) in zip(executable(given), given, cases, strict=True):
        for got, wanted in zip(found, theirs(*each, options), strict=True):
            assert got.dtype == dtype
            assert got.tolist() == wanted.numpy().astype(dtype).tolist()
    if target != "numpy":
        assert executable.ir("kern").count("kern.dot") == 3 * len(cases)
    if target == "cuda-sim":
        kernels = re.split(r"simt\.kernel ", executable.ir("simt"))
        assert sum("simt.mma" in kernel for kernel in kernels) == 3 * len(cases)


def test_16_bit_products_are_not_rounded_before_they_are_added(target):
    x, w = np.float16([300, -300, 1]), np.float16([300, 300, 1])  # 90,000 is no float16
    x, w = (np.broadcast_to(each[:, None, None], (2, 3, 1, 1)) for each in (x, w))
    assert np.asarray(bl.jit(bl.nn.conv2d, target=target)(x, w)).ravel().tolist() == [1] * 4


def test_an_infinite_gradient_stays_in_its_window(target):
    x, w, dy = (np.float32(each)[None, None, None] for each in ([1] * 7, [1] * 3, [np.inf, 1, 1]))
    _, dx, _ = bl.jit(lambda *xs: ours(*xs, (2,)), target=target)(x, w, dy)
    assert np.asarray(dx).ravel().tolist() == [np.inf, np.inf, np.inf, 1, 2, 1, 1]


def check_input_gradients(target, cases, spoiled):
    """A case is channels, outputs, length, size and options. Array `spoiled` gets inf and NaN."""
    given = [arrays(*case) for case in cases]
    for each in given:
        each[spoiled].flat[[0, each[spoiled].size // 3, -1]] = np.inf, -np.inf, np.nan
    run = lambda given: [ours(*each, case[-1])[1] for each, case in zip(given, cases)]
    for dx, each, case in zip(bl.jit(run, target=target)(given), given, cases, strict=True):
        np.testing.assert_array_equal(dx, theirs(*each, case[-1])[1], err_msg=str(case))


def test_an_input_gradient_is_finite_wherever_pytorchs_is(target):
    cases = [
        (3, 4, 9, 3, (2, 1, 1, 1)),  # phases with two taps and one
        (3, 4, 9, 4, (2, 1, 1, 1)),
        (3, 4, 9, 1, (2, 0, 1, 1)),  # phases with none
        (3, 4, 11, 2, (3, 1, 1, 1)),
        (3, 4, 11, 3, (2, 0, 2, 1)),
        (4, 6, 11, 3, (3, 2, 2, 2)),
        (3, 3, 9, 3, (2, 1, 1, 3)),
        (3, 4, 6, 5, (1, 0, 1, 1)),  # a window longer than the result
        (2, 2, 24, 11, (2, 5, 1, 1)),  # too many taps for col2im
    ]
    check_input_gradients(target, cases, spoiled=2)


@pytest.mark.parametrize("size", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 5))])
def test_input_gradients_at_every_stride_padding_and_dilation(size):
    grid = itertools.product([9, 14], [1, 2, 3, 4], [0, 2], [1, 2], [1, 2])
    cases = [(2, 2, length, size, tuple(options)) for length, *options in grid]
    check_input_gradients("numpy", cases, spoiled=2)


def test_an_infinite_weight_meets_no_zero_in_col2im_or_a_depthwise_gradient(target):
    cases = [(3, 4, 9, 3, (2, 1, 1, 1)), (3, 3, 9, 3, (2, 0, 1, 3)), (3, 3, 6, 3, (1, 1, 1, 3))]
    check_input_gradients(target, cases, spoiled=1)
