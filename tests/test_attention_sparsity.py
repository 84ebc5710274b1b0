"""Blocks that a mask rules out are skipped, forward and backward."""

import numpy as np
import pytest

import backlit as bl

LENGTH = 512
LOWEST = float(np.finfo(np.float32).min)
# Each score from `s`, positions, and the documents' numbers. No query before 128 sees key 256.
MASKS = {
    "window": lambda s, i, j, doc: bl.where(abs(i - j) < 30, s, -bl.inf),
    "finite_window": lambda s, i, j, doc: bl.where(abs(i - j) < 30, s, -1e9),
    "padding": lambda s, i, j, doc: s + bl.where(doc[j] < 1, 0.0, LOWEST),
    "documents": lambda s, i, j, doc: bl.where(doc[i] == doc[j], bl.tanh(s), -bl.inf),
    "both_ends": lambda s, i, j, doc: bl.where((doc[j] == 0) | (j > 500), s, -bl.inf),
}


def compiled(mask, target):
    def step(q, k, v, upstream, doc):
        i, j = bl.arange(LENGTH)[:, None], bl.arange(LENGTH)
        out, pullback = bl.vjp(
            lambda q, k, v: bl.nn.softmax(mask(q @ k.mT, i, j, doc)) @ v, q, k, v
        )
        return out, *pullback(upstream)

    arrays = np.random.default_rng(0).standard_normal((4, LENGTH, 4), np.float32)
    arguments = *arrays, np.arange(LENGTH) // 128
    return bl.jit(step, target=target).compile(*arguments), arguments


@pytest.mark.parametrize("name", MASKS)
def test_a_cpu_never_multiplies_by_skipped_values(name):
    """If it did, their NaN would spread, since 0 * NaN is NaN."""
    (step, arguments), (oracle, _) = (compiled(MASKS[name], x) for x in ("cpu", "numpy"))
    expected = oracle(*arguments)
    for found, wanted in zip(step(*arguments), expected, strict=True):
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=5e-5)
    q, k, v, upstream, doc = (x.copy() for x in arguments)
    v[256:384] = np.nan
    for found, wanted in zip(step(q, k, v, upstream, doc)[:2], expected):
        np.testing.assert_allclose(np.asarray(found)[:128], np.asarray(wanted)[:128], atol=5e-5)


def shared_requests(mask):
    step, arguments = compiled(mask, "cuda-sim")
    kernels = [each for each in step.profile(*arguments) if each.name.startswith("attention")]
    return np.array([each.counters["shared_requests"] for each in kernels])


@pytest.fixture(scope="module")
def dense():
    return shared_requests(lambda s, *_: s)


@pytest.mark.parametrize("name", ["window", "padding", "documents"])
def test_a_gpu_does_less_than_half_the_work(dense, name):
    """They leave at most 22 of the 64 tiles."""
    sparse = shared_requests(MASKS[name])
    assert len(sparse) == 2 and (sparse < 0.45 * dense).all()


def test_heads_share_a_block_mask():
    def attend(q, doc):
        same = lambda b, h, i, j: doc[b, i] == doc[b, j]
        alibi = lambda s, b, h, i, j: s - (h + 1) * abs(i - j)
        return bl.nn.attention(q, q, q, score_mod=alibi, mask_mod=same)

    arguments = np.ones((3, 5, LENGTH, 4), np.float32), np.ones((3, LENGTH), np.int32)
    step = bl.jit(attend, target="cpu").compile(*arguments)
    assert step.stats.launches == 2 and f"memref<{3 * 16 * 16}xf32>" in step.ir("kern")
