"""Budgets that are met by chunks of rows, and by updates inside the backward pass."""

import numpy as np
import pytest
from staging import assert_trees_close, normal, ops_named, run_module, staged_module
from test_remat import (
    BEFORE_REMAT,
    KEY,
    MIB,
    least_budget,
    measure,
    placeholder,
    rematerialized,
    weights,
)

import backlit as bl
from backlit.passes.remat.axes import follow, makers, row_cuts
from backlit.passes.remat.chunking import Chunking
from backlit.passes.remat.phase import write_phases


def language_loss(params, tokens):
    table, w = params
    logits = bl.nn.dropout(KEY, bl.tanh(table[tokens] @ w), 0.1) @ table.T
    return bl.nn.cross_entropy(logits.reshape(-1, len(table)), tokens.reshape(-1))


def test_a_large_vocabulary_fits_for_no_more_flops():
    args = [placeholder(50257, 128), placeholder(128, 128)], np.zeros((4, 512), np.int32)
    module = staged_module(bl.value_and_grad(language_loss), *args, passes=BEFORE_REMAT)
    arena, flops = measure(rematerialized(module, 20 * MIB))
    assert arena <= 20 * MIB and flops.recomputed == 0
    assert least_budget(module) <= arena


def test_huge_logits_run_in_chunks_without_a_budget():
    args = [placeholder(50257, 128), placeholder(128, 128)], np.zeros((4, 512), np.int32)
    module = staged_module(bl.value_and_grad(language_loss), *args, passes=BEFORE_REMAT)
    arena, flops = measure(rematerialized(module))
    assert arena <= 150 * MIB and flops == measure(module)[1]


@pytest.mark.parametrize("shape", [(2, 256), (3, 211)])
def test_a_loss_in_chunks_gives_the_same_gradients(shape):
    args = weights((1001, 8), (8, 8)), np.arange(np.prod(shape)).reshape(shape) * 7 % 1001
    module = staged_module(bl.value_and_grad(language_loss), *args, passes=BEFORE_REMAT)
    fitted = rematerialized(module, MIB)
    assert ops_named(fitted, "ten.scan") and measure(fitted)[0] <= MIB
    assert_trees_close(run_module(fitted, *args), run_module(module, *args), 1e-5)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_chunk_of_attention_may_have_one_query(steps):
    args = weights((2, 9, 8), (2, 7, 8), (2, 7, 8))
    module = staged_module(bl.nn.attention, *args, passes=BEFORE_REMAT)
    expected, (op,) = run_module(module, *args), ops_named(module, "ten.attention")
    cuts = follow(makers(op.results[0], 1, row_cuts), row_cuts)
    write_phases(Chunking(op.parent, cuts, 9, steps))
    assert ops_named(module, "ten.scan")
    assert_trees_close([bl.compile(module, target="cpu")(*args)], expected, 1e-5)


def test_rows_that_vary_run_in_chunks():
    step = bl.value_and_grad(lambda w, x: bl.mean(bl.tanh(x @ w) @ w.T))
    axes = {"x": {0: bl.Dim("n", max=2000)}}
    lean = bl.jit(lambda w, x: step(w, x), target="cpu", memory_budget=MIB, dynamic_axes=axes)
    (w,) = weights((8, 500))
    for rows in (2000, 777, 3):
        x = normal(rows, 8, dtype=np.float32)
        assert_trees_close(lean(w, x), bl.jit(step, target="numpy")(w, x), 1e-5)


def training_step(optimizer):
    def loss(params, x):
        for w in params:
            x = bl.tanh(x @ w)
        return bl.mean(x * x)

    params = weights(*[(64, 64)] * 8)
    args = params, bl.tree.map(np.asarray, optimizer.init(params)), normal(2, 64, dtype=np.float32)
    step = lambda params, state, x: optimizer.update(params, bl.grad(loss)(params, x), state)
    return staged_module(step, *args, passes=BEFORE_REMAT), args


@pytest.mark.parametrize("optimizer", [bl.optim.SGD(0.1), bl.optim.LAMB(0.1)])
def test_a_gradient_lives_only_until_its_update(optimizer):
    module, args = training_step(optimizer)
    fitted = rematerialized(module, 64 << 10)
    assert measure(fitted)[0] <= 64 << 10
    assert_trees_close(run_module(fitted, *args), run_module(module, *args), 1e-6)


def test_a_refusal_names_the_global_norm():
    module, _ = training_step(bl.optim.LossScale(bl.optim.SGD(0.1)))
    with pytest.raises(bl.BudgetError, match=r"gradients set the floor.*LossScale"):
        rematerialized(module, 64 << 10)


def test_threads_give_way_where_their_scratch_would_break_the_budget(cpu_with):
    params, x = weights(*[(256, 256)] * 3), normal(512, 256, dtype=np.float32)
    loss = lambda params, x: bl.mean(bl.tanh(bl.tanh(x @ params[0]) @ params[1]) @ params[2])
    step = lambda budget: bl.jit(bl.grad(loss), target="cpu", memory_budget=budget)
    cpu_with(threads=2)
    with pytest.raises(bl.BudgetError) as error:
        step(1)(params, x)
    least = error.value.minimum_bytes
    cpu_with(threads=64)
    assert "threads = 64" in step(32 * MIB).compile(params, x).ir("kern")
    lean = step(least).compile(params, x)
    assert lean.stats.arena_bytes <= least and "threads = 64" not in lean.ir("kern")
    assert_trees_close(lean(params, x), bl.jit(bl.grad(loss), target="numpy")(params, x), 1e-5)
