"""Attention's working memory is linear in the length, however the program around it is written."""

import math

import numpy as np
import pytest
import torch

import backlit as bl

WIDTH = 16


def by_hand(q, k, v, seen, key=None):
    scores = bl.where(seen, q @ k.mT / math.sqrt(WIDTH), -1e9)
    exps = bl.exp(scores - bl.max(scores, axis=-1, keepdims=True))
    weights = exps / bl.sum(exps, axis=-1, keepdims=True)
    return (weights if key is None else bl.nn.dropout(key, weights, 0.1)) @ v


def causal(q, k, v, valid, key):
    return bl.nn.attention(q, k, v, causal=True)


def plain(q, k, v, valid, key):
    return by_hand(q, k, v, bl.tril(bl.ones((len(valid),) * 2, dtype=bl.bool)))


def everything(q, k, v, valid, key):
    """A shared mask, a bias by distance and dropout, in a checkpoint and in a scan."""
    positions = bl.arange(len(valid))
    distance = positions[:, None] - positions
    seen, bias = valid & (distance >= 0), -0.1 * bl.astype(bl.abs(distance), bl.float32)

    def layer(x, key):
        return bl.nn.attention(x, k, v, seen, bias=bias, dropout=0.1, key=key), None

    x = by_hand(q, k, v, seen, key)
    x = bl.checkpoint(lambda x: by_hand(x, k, v, seen, bl.random.fold_in(key, 1)))(x)
    return bl.checkpoint(lambda x: bl.scan(layer, x, bl.random.split(key, 3))[0])(x)


def gradient(program, length, **options):
    rng = np.random.default_rng(0)
    q, k, v, upstream = rng.standard_normal((4, 1, 1, length, WIDTH), np.float32)
    arguments = q, k, v, upstream, rng.random(length) < 0.9, bl.random.key(0)

    def loss(q, k, v, upstream, *others):
        out = program(q, k, v, *others)
        return bl.sum(out * upstream), out

    step = bl.jit(bl.grad(loss, (0, 1, 2), has_aux=True), **options)
    return step.compile(*arguments), arguments


def test_memory_is_linear(compiled_target):
    short, long = (gradient(causal, n, target=compiled_target)[0].stats for n in (512, 8192))
    assert long.arena_bytes <= 2 * 16 * short.arena_bytes  # a long row gets blocks twice as high


@pytest.mark.parametrize("program", [plain, everything])
def test_not_even_a_mask_is_stored(compiled_target, program):
    assert gradient(program, 8192, target=compiled_target)[0].stats.arena_bytes < 8192**2 // 2


@pytest.mark.parametrize("length", [512, pytest.param(8192, marks=pytest.mark.slow)])
def test_long_sequences_match_pytorch(compiled_target, length):
    step, arguments = gradient(causal, length, target=compiled_target)
    gradients, out = step(*arguments)
    tensors = [torch.tensor(x, requires_grad=True) for x in arguments[:3]]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    expected.backward(torch.tensor(arguments[3]))
    for found, wanted in zip((out, *gradients), (expected.detach(), *(x.grad for x in tensors))):
        np.testing.assert_allclose(np.asarray(found), wanted, atol=2e-5)


def test_masks_and_dropout_are_the_same_wherever_they_are_computed(compiled_target):
    (step, arguments), (oracle, _) = (
        gradient(everything, 45, target=x) for x in (compiled_target, "numpy")
    )
    for found, wanted in zip(*(bl.tree.leaves(each(*arguments)) for each in (step, oracle))):
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=2e-5)


def capped_window(q, k, v, valid, key):
    gap = bl.arange(len(valid))[:, None] - bl.arange(len(valid))
    scores = 30 * bl.tanh(q @ k.mT / 120)
    return bl.nn.softmax(bl.where((gap >= 0) & (gap < 256), scores, -bl.inf)) @ v


def relative_positions(q, k, v, valid, key):
    """Its table of biases is learned."""
    table = v[0, 0, 0]
    bias = lambda s, b, h, i, j: s + table[bl.clip(i - j, 0, WIDTH - 1)]
    return bl.nn.attention(q, k, v, valid, score_mod=bias)


@pytest.mark.parametrize("program", [capped_window, relative_positions])
def test_memory_is_linear_with_work_on_the_scores(compiled_target, program):
    short, long = (gradient(program, n, target=compiled_target)[0].stats for n in (2048, 8192))
    assert long.arena_bytes <= 4.2 * short.arena_bytes


def test_a_learned_bias_stores_no_scores_for_the_whole_batch(compiled_target):
    batch, length = 32, 512
    q, bias = np.ones((batch, 1, length, 4), np.float32), np.ones((length, length), np.float32)
    loss = lambda q, bias: bl.sum(bl.nn.attention(q, q, q, bias=bias) ** 2)
    step = bl.jit(bl.grad(loss, (0, 1)), target=compiled_target).compile(q, bias)
    assert step.stats.arena_bytes < batch * bias.nbytes // 2


def test_a_learned_temperature_stores_no_scores(compiled_target):
    """It is a divisor, so each chunk of queries subtracts from its gradient."""
    length = 2048
    q = np.ones((2, 2, length, 4), np.float32)
    loss = lambda q, t: bl.sum(bl.nn.attention(q, q, q, score_mod=lambda s, *_: s / t) ** 2)
    step = bl.jit(bl.grad(loss, (0, 1)), target=compiled_target).compile(q, np.float32(2))
    assert step.stats.arena_bytes < 4 * length**2
