"""The strategies on Hopper's pipelines, against the `numpy` target."""

import re

import numpy as np
import pytest
from cuda_resources import compile_cubin, instructions
from cuda_workloads import lowered
from test_cuda_schedules import (
    BF16,
    F16,
    LAYOUTS,
    TOLERANCES,
    check,
    operands,
    product,
    schedules_alone,
)
from test_kernels import normal

import backlit as bl
from backlit.dialects.target import HOPPER
from backlit.passes.targets.cuda.attention import one_pass
from backlit.passes.targets.cuda.matmul import choice, persistent
from backlit.runtime.targets import open_device

SELECTED = HOPPER.with_fields({"tma_products": 1, "tma_attention": 1})


@pytest.fixture
def pipelined(cuda_target, monkeypatch):
    """A Hopper of two multiprocessors, so that each block has several tiles."""
    if cuda_target != "cuda-sim" and open_device(cuda_target).driver.capability != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("BACKLIT_CUDA_TARGET", "sm=90,threads=2,tma_products=1,tma_attention=1")
    monkeypatch.setattr(choice, "GROUP_RESULTS", 0)
    return cuda_target


def with_gradient(**options):
    def attend(q, k, v, upstream):
        y, pullback = bl.vjp(lambda *qkv: bl.nn.attention(*qkv, **options), q, k, v)
        return y, pullback(upstream)

    return attend


def heads(count, queries, keys, head, dtype, value_head=None):
    random, e = np.random.default_rng(0), value_head or head
    shapes = (queries, head), (keys, head), (keys, e), (queries, e)
    return [random.normal(size=(count, *shape)).astype(dtype) for shape in shapes]


def check_attention(target, shares, function, *arrays):
    executable = check(target, [(f"one_pass_attention_grad.shares = {shares}", function, *arrays)])
    assert "schedule persistent_attention" in executable.ir("kern")
    return executable


@pytest.mark.parametrize(("columns", "width"), [(128, 264), (256, 496)])
def test_products_in_every_layout(pipelined, columns, width, monkeypatch):
    """With more steps than stages, and no whole tiles."""
    monkeypatch.setattr(persistent, "LONG", 0 if columns == 256 else persistent.LONG)
    cases = [
        (
            f"persistent_product.*columns = {columns}.*cluster = {cluster}",
            product(layout),
            *operands(layout, 136 if cluster == 2 else 264, width, 200, dtype),
        )
        for layout, dtype, cluster in zip(LAYOUTS, (BF16, F16, F16, BF16), (2, 2, 1, 2))
    ]
    check(pipelined, cases)


def test_epilogues_batches_slices_and_shares(pipelined):
    half = lambda *shape: normal(*shape, dtype=F16)
    gelu = lambda a, b, x: bl.vjp(bl.nn.gelu, x)[1](a @ b)[0]
    residual = lambda a, b, c, x: (bl.matmul(a, b, dtype=bl.float32) + c + x).T
    cases = [
        ("persistent", gelu, half(131, 72), half(72, 144), half(131, 144)),
        ("persistent.*swap = 1", residual, half(133, 72), half(72, 136), half(136), half(133, 136)),
        ("persistent", lambda a, b: a[:, 3:, 8:] @ b.mT, half(2, 133, 72), half(2, 129, 64)),
        ("persistent", product("tn"), *operands("tn", 128, 128, 2056, BF16)),
        ("persistent.*cluster = 2", product("nt"), *operands("nt", 1030, 128, 64, BF16)),
        ("persistent", lambda a, b: a @ bl.pad(b, ((0, 5), (0, 0))), half(128, 72), half(67, 128)),
        (
            "persistent",
            lambda a, b: a @ bl.pad(b, ((0, 5), (0, 0))).T,
            half(128, 64),
            half(131, 64),
        ),
        ("group_product", product("nn"), *operands("nn", 131, 133, 67, BF16)),
    ]
    check(pipelined, cases)


@pytest.mark.parametrize(
    ("shares", "causal", "arrays"),
    [
        (1, True, heads(2, 328, 328, 64, BF16)),
        (2, True, heads(1, 400, 400, 128, F16)),
        (1, False, heads(2, 70, 261, 40, F16, value_head=72)),
    ],
)
def test_attention_and_its_gradient(pipelined, shares, causal, arrays):
    check_attention(pipelined, shares, with_gradient(causal=causal), *arrays)


def test_attention_with_a_mask_a_bias_dropout_and_shared_heads(pipelined, monkeypatch):
    def attend(q, k, v, upstream, mask, bias):
        options = {"bias": bias, "dropout": 0.25, "key": bl.random.key(1)}
        return with_gradient(mask=mask, causal=True, **options)(q, k[:1], v[:1], upstream)

    random = np.random.default_rng(0)
    mask, bias = random.random((2, 1, 200)) < 0.8, random.normal(size=200).astype(F16)
    arrays = *heads(2, 200, 200, 64, F16), mask, bias
    small = SELECTED.with_fields({"threads": 2})
    assert "one_pass" not in str(schedules_alone(small, attend, *arrays))
    monkeypatch.setattr(one_pass, "MOST_WORK", 1000)  # it would spill, but must still be right
    check_attention(pipelined, 1, attend, *arrays)


def test_a_window_leaves_tiles_with_no_step(pipelined):
    window = lambda b, h, i, j: (i - j >= 140) & (i - j < 200)
    check_attention(pipelined, 2, with_gradient(mask_mod=window), *heads(1, 450, 450, 64, F16))


def test_the_gradient_repeats_bit_for_bit_with_five_products(pipelined):
    arrays = heads(1, 400, 400, 128, F16)
    executable = bl.jit(with_gradient(causal=True), target=pipelined).compile(*arrays)
    first, second = (bl.tree.leaves(executable(*arrays)) for _ in range(2))
    assert [np.asarray(x).tobytes() for x in first] == [np.asarray(x).tobytes() for x in second]
    assert executable.ir("simt").split("@attention_grad")[1].count("simt.group_commit") == 5


def test_sizes_that_vary(pipelined):
    def step(x, w):
        y = (x @ w).reshape(-1, 2, 64).swapaxes(0, 1)
        return x.T @ x, with_gradient(causal=True)(y, y, y, y)

    dynamic = {0: {0: bl.Dim("t", max=500)}}
    mine, theirs = (bl.jit(step, target=x, dynamic_axes=dynamic) for x in (pipelined, "numpy"))
    w = normal(128, 128, dtype=F16) / 16
    for length in (1, 257):
        x = normal(length, 128, dtype=F16)
        for got, want in zip(*(bl.tree.leaves(each(x, w)) for each in (mine, theirs)), strict=True):
            got, want = np.asarray(got, float), np.asarray(want, float)
            np.testing.assert_allclose(
                got, want, 0, TOLERANCES["float16"] * max(abs(want).max(), 1)
            )
    strategies = re.findall(r"schedule (persistent\w+|one_pass\w+)", mine.compile(x, w).ir("kern"))
    assert len(strategies) == 4 and len(set(strategies)) == 3


def test_each_has_a_launch_of_its_own(pipelined):
    joined = lambda a, b, c: bl.concat([a @ b, c * 2, b.T @ b])
    arrays = (normal(*shape, dtype=F16) for shape in ((128, 64), (64, 128), (5, 128)))
    check(pipelined, [("persistent_product", joined, *arrays)])


@pytest.mark.parametrize("cuda_target", ["cuda-sim"])
@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("group_wait 1", "group_wait 2", "not yet arrived|shared-memory race"),
        ("simt.cluster_barrier", "simt.barrier", "not initialized|no barrier since"),
        ("] for 8", "] for 4", "could count in phase"),
    ],
)
def test_the_simulator_finds_a_fault_in_edited_ir(pipelined, right, wrong, fault):
    a, b = operands("nn", 256, 128, 512, BF16)
    text = bl.jit(product("nn"), target=pipelined).compile(a, b).ir("simt")
    expected = (a.astype(np.float32) @ b.astype(np.float32)).astype(BF16)
    np.testing.assert_array_equal(bl.compile(text, target=pipelined)(a, b), expected)
    assert right in text
    with pytest.raises(bl.Error, match=fault):
        bl.compile(text.replace(right, wrong), target=pipelined)(a, b)


def test_only_the_target_selects_them():
    x = np.zeros((66, 1024, 64), BF16)
    step = lambda x: (x.reshape(-1, 1024) @ x[:16].reshape(-1, 1024), with_gradient()(x, x, x, x))
    chosen = lambda target: {each.split("(")[0] for each in schedules_alone(target, step, x)}
    new = {"persistent_product", "persistent_attention", "one_pass_attention_grad"}
    assert chosen(SELECTED) >= new
    assert not new & (chosen(HOPPER) | chosen(SELECTED.with_fields({"sm": 120})))


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_an_epilogue_with_several_operands_does_not_spill(count):
    """As in a residual network: the gradients of two branches, through a ReLU."""
    step = lambda a, b, y, *others: bl.where(y <= 0, 0, sum(others, a @ b))
    shapes = (6272, 512), (512, 2048), *[(6272, 2048)] * count
    _, source = lowered(step, *((shape, BF16) for shape in shapes), target=SELECTED)
    assert "tensor_copy<2>(" in source.text
    assert not any(used.stack_bytes for used in compile_cubin(source.text, 90)[1].values())


def test_the_disassembly_has_the_new_instructions_and_no_spills():
    def step(a, b, x, q):
        one_wave = (x[:, :2048].T @ x[:, 1024:]).astype(bl.float32)
        return bl.vjp(bl.nn.gelu, x)[1](a @ b.T), one_wave, with_gradient(causal=True)(q, q, q, q)

    shapes = (16384, 768), (3072, 768), (16384, 3072), (192, 1024, 64)
    plan, source = lowered(step, *((shape, BF16) for shape in shapes), target=SELECTED)
    cubin, resources = compile_cubin(source.text, 90)
    assert not any(used.stack_bytes or used.is_serialized for used in resources.values())
    found = [each for name, each in instructions(cubin).items() if plan.kernels[name].block == 384]
    assert len(found) == 4 and any(each["UTMALDG.3D.MULTICAST"] for each in found)
    for each in found:
        assert each["UTMALDG.3D"] and each["SYNCS.PHASECHK.TRANS64.TRYWAIT"]
        assert each["USETMAXREG.DEALLOC.CTAPOOL"] and each["USETMAXREG.TRY_ALLOC.CTAPOOL"]
