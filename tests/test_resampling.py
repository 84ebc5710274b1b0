"""`interpolate` and `one_hot` give PyTorch's results, and refuse what makes no sense."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch.nn.functional as F
from beside_torch import check_together

import backlit as bl
from backlit import nn

RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
RANKS |= {"nearest": 2, "nearest-exact": 1, "area": 3}
RESIZES = [{"size": 3}, {"size": 1}, {"size": 11}, {"scale_factor": 2}, {"scale_factor": 0.6}]
RESIZES += [{"scale_factor": 1.1}, {"scale_factor": 1.7, "recompute_scale_factor": True}]


def case(mode, resize, corners, antialias):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias, **resize}
    x = np.random.default_rng(0).standard_normal((2, 2, *(7, 12, 3)[: RANKS[mode]]))
    return *(functools.partial(f, **options) for f in (nn.interpolate, F.interpolate)), x


CASES = {
    str(options): case(*options)
    for options in itertools.product(RANKS, RESIZES, [None, True], [False, True])
    if ("linear" in options[0] or options[0] == "bicubic" or not options[2])
    and (options[0].startswith("bi") or not options[3])
    # PyTorch's gradient does not match its own result where a scale changes no size.
    and (options[1].get("scale_factor") != 1.1 or (options[0] == "bicubic" and not options[3]))
}


@pytest.mark.parametrize("count", [10, pytest.param(len(CASES), marks=pytest.mark.slow)])
def test_interpolate(target, count):
    chosen = dict(random.Random(1).sample(sorted(CASES.items()), count))
    check_together(chosen, target, np.float32, 1, 1e-5)


def test_a_nan_stays_in_its_window():
    x = np.ones((1, 1, 5), np.float32)
    x[..., 0] = np.nan
    assert np.isnan(np.asarray(nn.interpolate(x, 3, mode="area"))).ravel().tolist() == [1, 0, 0]


def test_one_hot(target):
    encode = bl.jit(lambda x: nn.one_hot(x, 3), target=target)
    result = encode(np.int32([[2, 0]]))
    assert result.dtype == np.int64 and result.tolist() == [[[0, 0, 1], [1, 0, 0]]]
    for index in (3, -1):
        with pytest.raises(IndexError):
            encode(np.int32([[index, 0]])).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.interpolate(x), "needs size or scale_factor"),
        (lambda x: nn.interpolate(x, (2, 2, 2)), "one for each axis"),
        (lambda x: nn.interpolate(x, scale_factor=0.01), "positive integer"),
        (lambda x: nn.interpolate(x, 2, mode="linear"), "in the mode 'linear'"),
        (lambda x: nn.interpolate(x, 2, mode="cubic"), "has no mode"),
        (lambda x: nn.interpolate(x, 2, align_corners=True), "got align_corners"),
        (lambda x: nn.interpolate(x, 2, antialias=True), "got antialias"),
        (lambda x: nn.group_norm(x, 3), "divides the channels"),
        (lambda x: nn.group_norm(x, 2, x), "weight has shape"),
        (lambda x: nn.one_hot(x, 3), "pass integers"),
        (lambda x: nn.one_hot(np.arange(3), -1), "positive count"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bl.CompileError, match=message):
        call(np.ones((1, 4, 5, 5), np.float32))
