"""The gamma and Bessel functions, which PyTorch's rules and StableHLO's share, against PyTorch."""

import functools
import math

import jax
import numpy as np
import pytest
import torch

import backlit as bl
from backlit.frontend.array import gamma
from backlit.frontend.array.bessel import bessel_i

rng = np.random.default_rng(0)
POSITIVE = np.concatenate([10 ** rng.uniform(-8, 8, 100), rng.uniform(0, 25, 200), [1, 2, 10, 20]])
REALS = np.concatenate([POSITIVE, -rng.uniform(0, 25, 200)])
FUNCTIONS = {
    "lgamma": (gamma.lgamma, torch.lgamma),
    "digamma": (gamma.digamma, torch.digamma),
    "polygamma": (functools.partial(gamma.polygamma, 2), functools.partial(torch.polygamma, 2)),
    "i0": (functools.partial(bessel_i, 0, scaled=False), torch.i0),
    "i1e": (functools.partial(bessel_i, 1, scaled=True), torch.special.i1e),
}


def test_values(target):
    x = np.concatenate([REALS, [0, -0.0, -1, -7, math.inf, math.nan]])
    results = bl.jit(lambda x: [f(x) for f, _ in FUNCTIONS.values()], target=target)(x)
    for (name, (_, theirs)), ours in zip(FUNCTIONS.items(), results):
        expected = theirs(torch.tensor(x)).numpy()
        if name == "polygamma":
            expected[x == math.inf] = 0  # its limit, where PyTorch divides 0 by 0
        np.testing.assert_allclose(ours, expected, 1e-11, 1e-13, err_msg=name)
    assert not np.asarray(results[0])[(x == 1) | (x == 2)].any()


def test_gradients():
    x = np.concatenate([rng.uniform(-25, 25, 200), [1, 2, 10, 0.5, -0.5]])
    for name, (ours, theirs) in FUNCTIONS.items():
        (expected,) = torch.autograd.grad(theirs(t := torch.tensor(x).requires_grad_()).sum(), t)
        got = bl.jit(bl.grad(lambda x, f=ours: f(x).sum()), target="numpy")(x)
        np.testing.assert_allclose(got, expected, 1e-8, 1e-10, err_msg=name)


@pytest.mark.parametrize("upper", [False, True])
def test_the_incomplete_gamma_function(upper):
    a = 10 ** rng.uniform(-3, 5, 4000)
    near = np.abs(a + 2 * np.sqrt(a) * rng.standard_normal(a.size))
    x = np.where(rng.random(a.size) < 0.7, near, 10 ** rng.uniform(-3, 5, a.size))
    ends = np.meshgrid(*[[0, 1, -1, 100, math.inf]] * 2)
    a, x = (np.append(each, more) for each, more in zip((a, x), ends))
    ours = bl.jit(functools.partial(gamma.incomplete_gamma, upper=upper), target="numpy")(a, x)
    theirs = (torch.igammac if upper else torch.igamma)(torch.tensor(a), torch.tensor(x))
    np.testing.assert_allclose(ours, theirs, 1e-7, 1e-8)


def test_from_stablehlo():
    def function(x, n):
        lax = jax.lax
        return (
            lax.lgamma(x),
            lax.digamma(x),
            lax.bessel_i1e(x),
            lax.polygamma(n, x),
            lax.zeta(n + 2, x),
        )

    x, n = np.float32([0.3, 1, 2.5, 40, -1.25, -3.6]), np.float32([0, 1, 2, 3, 1, 2])
    text = jax.jit(function).lower(x, n).as_text()
    assert "chlo.lgamma" in text
    for ours, theirs in zip(bl.compile(text, target="numpy")(x, n), function(x, n), strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 1e-6)
