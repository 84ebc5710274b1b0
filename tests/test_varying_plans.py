"""Loops, slices and copies whose sizes vary, against the static program on the `numpy` target."""

import numpy as np
import pytest

import backlit as bl

STEPS, BATCH = bl.Dim("t", min=0, max=9), bl.Dim("b", max=5)


def recurrent(xs, h, w):
    def loss(xs, h, w):
        def step(carry, x):
            h, other = carry
            h = bl.tanh(x + h @ w)
            return (h, bl.flip(other, 1) + h), h

        (h, other), hs = bl.scan(step, (h, h), xs)
        back = bl.scan(lambda h, x: (bl.sin(h * x), h), other, hs, reverse=True)
        return bl.sum(back[0]) + bl.sum(back[1] ** 2) + bl.sum(h), (hs, other)

    return bl.value_and_grad(loss, (0, 1, 2), has_aux=True)(xs, h, w)


def conditional(xs, h, w):
    def loss(h, w):
        step = lambda h: bl.cond(h[0, 0] > 0, lambda: bl.tanh(h @ w) / 2, lambda: h / 2)
        return bl.sum(bl.while_loop(lambda h: bl.max(bl.abs(h)) > 0.1, step, h, max_steps=12) ** 2)

    return bl.grad(loss, (0, 1))(h, w), xs, h  # the last two are copies


def never_run(xs, h, w):
    """With no steps, an index out of range is never used."""
    at = bl.astype(bl.where(bl.sum(bl.abs(xs)) > 0, 1, 99), bl.int32)
    return bl.fori_loop(0, xs.shape[0], lambda i, h: h * i + w[at], h)


@pytest.mark.parametrize("fn", [recurrent, conditional, never_run])
def test_one_program_serves_every_size(compiled_target, fn):
    compiled = bl.jit(
        fn, target=compiled_target, dynamic_axes={0: {0: STEPS, 1: BATCH}, 1: {0: BATCH}}
    )
    random = np.random.default_rng(0)
    for t, b in [(9, 5), (0, 2), (1, 1), (4, 3), (7, 4)]:
        args = [random.standard_normal(shape, np.float32) for shape in [(t, b, 3), (b, 3), (3, 3)]]
        executable = compiled.compile(*args)
        executable.fill_arena()
        actual, expected = executable(*args), bl.jit(fn, target="numpy")(*args)
        for ours, theirs in zip(bl.tree.leaves(actual), bl.tree.leaves(expected), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
