"""Infinities, NaN and signed zeros: where they may go, and where they must not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import backlit as bl

X = np.random.default_rng(0).permutation(50).reshape(1, 2, 5, 5).astype(np.float32)
ROWS = np.array([0, 3, 3])

# Each takes one of several elements, or some of them: ours, and PyTorch's.
CHOICES = {
    "max": (lambda x: bl.max(x, axis=3), lambda x: x.max(3).values),
    "min": (lambda x: bl.min(x, axis=2), lambda x: x.min(2).values),
    "sort": (bl.sort, lambda x: x.sort().values),
    "take": (lambda x: x[:, :, ROWS], lambda x: x[:, :, ROWS]),
    "triangle": (bl.tril, torch.tril),
    "diagonal": (lambda x: bl.einsum("abii->abi", x), lambda x: x.diagonal(0, 2, 3)),
    "pad": (
        lambda x: bl.pad(x, [(0, 0), (0, 0), (0, 1), (0, 2)]),
        lambda x: F.pad(x, (0, 2, 0, 1)),
    ),
    "relu": (lambda x: bl.nn.relu(x - 30), lambda x: F.relu(x - 30)),
    "max pool": (lambda x: bl.nn.max_pool2d(x, 3, 2, 1), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "dilated pool": (
        lambda x: bl.nn.max_pool2d(x, 2, 1, 1, 2),
        lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    ),
    "mean pool": (
        lambda x: bl.nn.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    "sparse pool": (lambda x: bl.nn.avg_pool2d(x, 2, 3), lambda x: F.avg_pool2d(x, 2, 3)),
    "scatter max": (
        lambda x: x[0, 0, 0].at[ROWS].max(x[0, 1, 0, :3]),
        lambda x: torch.maximum(
            x[0, 0, 0],
            F.pad(torch.stack([x[0, 1, 0, 0], *torch.zeros(2), x[0, 1, 0, 1:3].max()]), (0, 1)),
        ),
    ),
}


def spoiled(x):
    x = x.copy()
    x.flat[[0, -1]] = np.inf, np.nan
    return x


def test_what_an_op_leaves_out_is_not_spoiled_by_inf_or_nan(target):
    wanted, dys = {}, {}
    for name, (_, theirs) in CHOICES.items():
        y = theirs(x := torch.tensor(X, requires_grad=True))
        dys[name] = spoiled(np.ones(y.shape, np.float32))
        (dx,) = torch.autograd.grad(y, x, torch.tensor(dys[name]))
        wanted[name] = theirs(torch.tensor(spoiled(X))), dx

    def run(x, bad, dys):
        return {n: (f(bad), *bl.vjp(f, x)[1](dys[n])) for n, (f, _) in CHOICES.items()}

    for name, found in bl.jit(run, target=target)(X, spoiled(X), dys).items():
        for got, expected in zip(found, wanted[name], strict=True):
            np.testing.assert_allclose(got, expected, 1e-6, err_msg=name)


def test_a_running_maximum_gives_an_infinite_gradient_to_one_element(target):
    text = """func.func @main(%x: tensor<5xf32>, %dy: tensor<5xf32>) -> tensor<5xf32> {
      %y = ten.cumulate max %x along 0 : tensor<5xf32>
      %dx = grad.of %y given %dy wrt %x : tensor<5xf32>
      func.return %dx : tensor<5xf32>
    }"""
    x, dy = np.float32([1, 0, 2, 1, 3]), np.float32([1, 1, 1, np.inf, 1])
    assert bl.compile(text, target=target)(x, dy).tolist() == [2, 0, np.inf, 0, 1]


def test_a_maximum_that_is_nan_has_a_gradient_of_nan():
    x = np.float32([[1, np.nan], [1, 2], [np.nan, 0]])
    (dx,) = bl.vjp(lambda x: bl.max(x, axis=1), x)[1](np.float32([1, 1, 0]))
    np.testing.assert_array_equal(dx, [[np.nan, np.nan], [0, 1], [0, 0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bl.bfloat16])
def test_minus_zero_is_less_than_zero(target, dtype):
    def run(x, rows):
        first, second = x[:, 0], x[:, -1]
        largest = bl.maximum(first, second), bl.max(x, axis=1), first.at[rows].max(second)
        return largest, (bl.minimum(first, second), bl.min(x, axis=1), first.at[rows].min(second))

    x = np.repeat([[0.0, 0.0], [0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]] * 5, [36, 1], 1).astype(
        dtype
    )
    largest, least = bl.jit(run, target=target)(x, np.arange(20))
    for results, signs in ((largest, [0, 0, 0, 1]), (least, [0, 1, 1, 1])):
        assert [np.signbit(np.asarray(each)).tolist() for each in results] == [signs * 5] * 3
