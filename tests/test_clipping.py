"""Clipped per-example gradients come from their factors, and equal those that are made whole."""

import random

import numpy as np
import pytest
from staging import assert_trees_close, normal

import backlit as bl


def mlp_loss(params, x, label):
    for w, b in params:
        x = bl.tanh(x @ w + b)
    return bl.nn.cross_entropy(x, label)


def norm_of(tree):
    return bl.sqrt(sum(bl.sum(g**2) for g in bl.tree.leaves(tree)))


def clipped_inside(clip):
    def total(params, x, labels):
        def one(*example):
            norm = norm_of(gradients := bl.grad(mlp_loss)(params, *example))
            return bl.tree.map(lambda g: clip(g, norm), gradients)

        return bl.tree.map(lambda g: bl.mean(g, axis=0), bl.vmap(one)(x, labels))

    return total


def clipped_outside(params, x, labels):
    each = bl.vmap(bl.grad(mlp_loss), (None, 0, 0))(params, x, labels)
    flat = [g.reshape(len(x), -1) for g in bl.tree.leaves(each)]
    scale = bl.minimum(1, 0.5 / bl.sqrt(sum(bl.vecdot(g, g) for g in flat)))
    return bl.tree.map(lambda g: bl.tensordot(scale, g, 1), each)


CLIPPINGS = {
    "times": clipped_inside(lambda g, norm: g * bl.minimum(1, 0.5 / norm)),
    "divided": clipped_inside(lambda g, norm: g / bl.maximum(norm / 0.5, 1)),
    "selected": clipped_inside(lambda g, norm: bl.where(norm < 0.5, g, g / norm * 0.5)),
    "outside": clipped_outside,
}


@pytest.mark.parametrize("tokens", [(), (3,)])
@pytest.mark.parametrize("spelling", CLIPPINGS)
def test_clipping_makes_no_per_example_gradients(spelling, tokens):
    params = [(normal(m, n) / 8, normal(n)) for m, n in [(70, 90), (90, 80)]]
    arguments = (
        params,
        normal(50, *tokens, 70),
        np.arange(50 * (tokens or [1])[0]).reshape(50, *tokens) % 80,
    )
    step = bl.jit(CLIPPINGS[spelling], target="cpu").compile(*arguments)
    assert_trees_close(step(*arguments), CLIPPINGS[spelling](*arguments), 1e-12)
    assert step.stats.arena_bytes < 50 * 70 * 90 * 8 / 2


NORMS = {
    "abs": lambda g: bl.sum(bl.abs(-2 * g) ** 2.0) / 4,
    "as if complex": lambda g: bl.sum(g * g + 0.0),
    "product": lambda g: bl.einsum("ij,ij", g, g),
    "difference": lambda g: bl.sum(bl.square(3 * g - g)) / 4,
}


@pytest.mark.parametrize("name", NORMS)
def test_spellings_of_the_norm(name):
    x, d = normal(5, 61), normal(5, 67)
    step = bl.jit(bl.vmap(lambda x, d: NORMS[name](x[:, None] @ d[None])), target="cpu")
    assert_trees_close(step(x, d), (x * x).sum(1) * (d * d).sum(1), 1e-12)
    assert "5x61x67" not in step.compile(x, d).ir("ten")


def test_signs_are_kept_where_they_count():
    x, d = normal(5, 61), normal(5, 67)
    for use in (lambda g: abs(g).sum(0), lambda g: (abs(g) * g).sum((1, 2))):
        step = bl.jit(lambda x, d, use=use: use(bl.einsum("ti,tj->tij", x, d)), target="cpu")
        assert_trees_close(step(x, d), use(np.einsum("ti,tj->tij", x, d)), 1e-12)


def clipped_sum(loss):
    def one(params, example):
        norm = norm_of(gradients := bl.grad(loss)(params, example))
        return bl.tree.map(lambda g: g * bl.minimum(1, 0.5 / norm), gradients), norm

    def total(params, examples):
        each, norms = bl.vmap(one, (None, 0))(params, examples)
        return bl.tree.map(lambda g: bl.sum(g, axis=0), each), norms

    return total


def check(loss, params, examples, target, whole, tolerance=1e-11, **options):
    """No tensor of the shape `whole` is made. The target numpy does not run the pass."""
    step = bl.jit(clipped_sum(loss), target=target, **options).compile(params, examples)
    wanted = bl.jit(clipped_sum(loss), target="numpy")(params, examples)
    assert_trees_close(step(params, examples), wanted, tolerance)
    for shape in (whole, (whole[0], *whole[:0:-1])):
        assert "x".join(map(str, shape)) not in step.ir("ten")


def language_model(params, tokens):
    table, weight = params
    hidden = bl.tanh(bl.tanh(table[tokens[:-1]] @ weight) @ weight)
    return bl.nn.cross_entropy(hidden @ table.T, tokens[1:])


def test_a_tied_embedding_and_a_shared_layer(compiled_target):
    tokens = np.random.default_rng(0).integers(0, 4, (7, 6))  # they repeat within an example
    params = normal(101, 48) / 4, normal(48, 48) / 7
    check(language_model, params, tokens, compiled_target, (7, 101, 48))


def test_a_length_that_varies():
    params = normal(101, 48) / 4, normal(48, 48) / 7
    axes = {1: {0: bl.Dim("b", max=9), 1: bl.Dim("t", min=2, max=6)}}
    step = bl.jit(clipped_sum(language_model), target="cpu", dynamic_axes=axes)
    whole = bl.jit(clipped_sum(language_model), target="numpy")
    for shape in ((9, 6), (1, 2), (4, 3)):
        tokens = np.random.default_rng(0).integers(0, 4, shape)
        assert_trees_close(step(params, tokens), whole(params, tokens), 1e-11)
    assert step.compile(params, tokens).stats.arena_bytes < 9 * 101 * 48 * 8


USES = [
    lambda w, i: w[i - 2],  # some count from the end
    lambda w, i: w[:, i].T,
    lambda w, i: w[i[0]],
    lambda w, i: w[i.reshape(2, 2)],
    lambda w, i: w.at[i * 30 - 70].get(mode="drop"),
    lambda w, i: w.at[i * 30 - 70].get(mode="clamp"),
    lambda w, i: w.T[i],
    lambda w, i: bl.sin(i[:, None] + bl.arange(61.0, dtype=w.dtype)) @ w,
    lambda w, i: bl.sin(i[:2, None] + bl.arange(67.0, dtype=w.dtype)) @ w.T,
    lambda w, i: w @ bl.cos(i[1] * bl.arange(67.0, dtype=w.dtype)),
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 80))]
)
def test_any_mix_of_uses(seed):
    rng = random.Random(seed)
    uses = [USES[seed % len(USES)], *rng.choices(USES, k=rng.randrange(4))]
    loss = lambda w, i: sum(bl.sum(bl.sin(use(w, i) + n)) for n, use in enumerate(uses))
    indices = np.random.default_rng(seed).integers(0, 6, (5, 4))
    check(loss, normal(61, 67), indices, "cpu", (5, 61, 67))


@pytest.mark.parametrize("use", [0, 7])
def test_where_keeps_out_an_example_that_is_not_finite(use):
    def step(w, indices, counts):
        loss = lambda w, i, count: bl.sum(USES[use](w, i)) / count
        each = bl.vmap(bl.grad(loss), (None, 0, 0))(w, indices, counts)
        kept = bl.where(counts[:, None, None] > 0, 2 * each, 0)
        large = bl.where(counts[:, None, None] < 2, 0, kept)
        flat = kept.reshape(5, -1)
        return kept.sum(0), (large + kept).sum(0), (kept * large).sum((1, 2)), bl.vecdot(flat, flat)

    arguments = normal(61, 67), np.arange(20).reshape(5, 4), np.array([1.0, 2, 0, 3, 1])
    executable = bl.jit(step, target="cpu").compile(*arguments)
    wanted = bl.jit(step, target="numpy")(*arguments)
    assert all(np.isfinite(x).all() for x in wanted) and "5x61x67" not in executable.ir("ten")
    assert_trees_close(executable(*arguments), wanted, 1e-12)


def test_an_index_out_of_range_is_still_an_error():
    norms = bl.jit(lambda *xs: clipped_sum(lambda w, i: bl.sum(w[i]))(*xs)[1], target="cpu")
    with pytest.raises(IndexError, match=r"test_clipping\.py"):
        np.asarray(norms(normal(61, 67), np.full((5, 4), 61)))
