"""Hopper's warpgroup products, against the `numpy` target. The simulator plays a Hopper here."""

import numpy as np
import pytest
from test_cuda_schedules import BF16, F16, LAYOUTS, check, operands, product
from test_kernels import normal

import backlit as bl
from backlit.passes.targets.cuda.matmul import choice
from backlit.runtime.targets import open_device


@pytest.fixture
def hopper(cuda_target, monkeypatch):
    driver = open_device(cuda_target).driver
    if cuda_target == "cuda-sim":
        monkeypatch.setattr(driver, "capability", 90)
    elif driver.capability != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(choice, "GROUP_RESULTS", 0)
    return cuda_target


@pytest.mark.parametrize("tile", choice.GROUP_TILES, ids=str)
def test_every_tile_in_every_layout(hopper, tile, monkeypatch):
    """With more steps than stages, and no whole tiles."""
    monkeypatch.setattr(choice, "GROUP_TILES", [tile])
    pattern = f"group_product.*columns = {tile[1]}"
    cases = [
        (pattern, product(layout), *operands(layout, 136, max(tile) + 16, 456, dtype))
        for layout, dtype in zip(LAYOUTS, (BF16, F16, F16, BF16))
    ]
    assert "simt.group_mma" in check(hopper, cases).ir("simt")


def test_odd_sizes_epilogues_and_shares(hopper):
    gelu = lambda a, b, c: bl.nn.gelu(a @ b + c).T
    cases = [
        *(("group", product(each), *operands(each, 131, 133, 67, BF16)) for each in ("nn", "tt")),
        ("group", product("tn"), *operands("tn", 128, 136, 2056, BF16)),
        ("group.*swap = 1", gelu, *(normal(*s, dtype=F16) for s in ((136, 72), (72, 144), (144,)))),
    ]
    check(hopper, cases)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "head", "causal"),
    [(BF16, 328, 328, 64, True), (F16, 70, 261, 40, False), (F16, 200, 200, 128, True)],
)
def test_attention_and_its_gradient(hopper, dtype, queries, keys, head, causal):
    def attend(q, k, v, upstream):
        y, pullback = bl.vjp(lambda *qkv: bl.nn.attention(*qkv, causal=causal), q, k, v)
        return y, pullback(upstream)

    random = np.random.default_rng(0)
    arrays = [
        random.normal(size=(2, n, head)).astype(dtype) for n in (queries, keys, keys, queries)
    ]
    check(hopper, [("attention.tensor = 2", attend, *arrays)])


def test_attention_with_a_mask_a_bias_dropout_and_shared_heads(hopper):
    def attend(q, k, v, upstream, mask, bias):
        options = {"bias": bias, "dropout": 0.25, "key": bl.random.key(1)}
        y, pullback = bl.vjp(lambda *qkv: bl.nn.attention(*qkv, mask, True, **options), q, k, v)
        return y, pullback(upstream)

    random = np.random.default_rng(0)
    arrays = [random.normal(size=(heads, 270, 64)).astype(F16) for heads in (2, 1, 1, 2)]
    mask, bias = random.random((2, 1, 270)) < 0.8, random.normal(size=270).astype(F16)
    check(hopper, [("attention.tensor = 2", attend, *arrays, mask, bias)])


def test_block_sparse_attention(hopper):
    def attend(q, k, v, upstream, doc):
        same = lambda b, h, i, j: doc[i] == doc[j]
        y, pullback = bl.vjp(lambda *qkv: bl.nn.attention(*qkv, mask_mod=same), q, k, v)
        return y, pullback(upstream)

    arrays = np.random.default_rng(0).normal(size=(4, 270, 64)).astype(F16)
    check(hopper, [("attention.tensor = 2", attend, *arrays, np.arange(270) // 128 % 2)])


@pytest.mark.parametrize("cuda_target", ["cuda-sim"])
@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("simt.publish", "", "has not published"),
        ("group_wait 1", "group_wait 2", "not yet arrived|shared-memory race"),
        ("async_wait 3", "async_wait 4", "not yet arrived"),
    ],
)
def test_the_simulator_finds_a_missing_wait(hopper, right, wrong, fault):
    a, b = operands("nn", 128, 128, 1024, BF16)
    text = bl.jit(product("nn"), target=hopper).compile(a, b).ir("simt")
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16)
    np.testing.assert_array_equal(bl.compile(text, target=hopper)(a, b), expected)
    assert right in text
    with pytest.raises(bl.Error, match=fault):
        bl.compile(text.replace(right, wrong), target=hopper)(a, b)
