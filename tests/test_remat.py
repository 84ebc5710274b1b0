"""Checkpoints, automatic recomputation and memory budgets."""

import gc

import numpy as np
import pytest
from loop_cases import LOSSES
from staging import assert_trees_close, normal, ops_named, run_module, staged_module
from xdsl.dialects.func import FuncOp

import backlit as bl
from backlit.dialects.parsing import new_context, verify
from backlit.passes.flops import count_flops
from backlit.passes.fuse.stored import MAX_DEPTH
from backlit.passes.pipelines import PASSES
from backlit.passes.plan_memory import lay_out
from backlit.passes.remat import Remat
from backlit.passes.remat.tiling import tilings
from backlit.runtime.interpreter import interpret, run_block

BEFORE_REMAT = "recover-attention,autodiff,decompose-attention,simplify,optimize-loops"
MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_collections():
    """As in the compile driver: the collector would take longer than the passes."""
    gc.disable()
    yield
    gc.enable()


def placeholder(*shape):
    """An argument that is only traced, and so needs no memory."""
    return np.broadcast_to(np.float32(0), shape)


def rematerialized(module, budget=None):
    module = module.clone()
    Remat(budget).apply(new_context(), module)
    verify(module)
    return module


def measure(module):
    """The arena's bytes and the contractions' flops."""
    module = module.clone()
    function = next(op for op in module.ops if isinstance(op, FuncOp))
    flops = count_flops(function.body.block)
    for name in ("fuse", "schedule"):
        PASSES[name]()().apply(new_context(), module)
    return lay_out(function).arena_bytes, flops


def least_budget(module):
    with pytest.raises(bl.BudgetError) as error:
        rematerialized(module, 0)
    return error.value.minimum_bytes


def weights(*shapes):
    scale = lambda shape: np.float32(np.prod(shape[1:] or shape) ** -0.5)
    return [normal(*s, seed=n, dtype=np.float32) * scale(s) for n, s in enumerate(shapes)]


def gelu(x):
    return bl.nn.gelu(x, approximate="tanh")


def mlp(params, x, key):
    for n, w in enumerate(params):
        x = bl.nn.dropout(bl.random.fold_in(key, n), gelu(x @ w), 0.1)
    return bl.mean(x * x)


def cnn(params, x, key):
    for n, (first, second) in enumerate(zip(params[::2], params[1::2])):
        inner = bl.tanh(bl.nn.conv2d(x, first, padding=1))
        x = x + bl.nn.conv2d(
            bl.nn.dropout(bl.random.fold_in(key, n), inner, 0.2), second, padding=1
        )
    return bl.mean(bl.nn.max_pool2d(x, 2) ** 2)


def gpt(params, tokens, key):
    table, *blocks = params
    x = bl.nn.embedding(tokens, table)
    norm = lambda x: bl.nn.layer_norm(x, bl.ones(x.shape[-1]), bl.zeros(x.shape[-1]))
    heads = lambda x: bl.permute_dims(bl.reshape(x, (*x.shape[:2], 2, -1)), (0, 2, 1, 3))
    for n, (qkv, out, up, down) in enumerate(blocks):
        keys = bl.random.split(bl.random.fold_in(key, n), 2)
        q, k, v = map(heads, bl.split(norm(x) @ qkv, 3, axis=-1))
        mixed = bl.nn.attention(q, k, v, causal=True, dropout=0.1, key=keys[0])
        x = x + bl.reshape(bl.permute_dims(mixed, (0, 2, 1, 3)), x.shape) @ out
        x = x + bl.nn.dropout(keys[1], gelu(norm(x) @ up) @ down, 0.1)
    return bl.nn.cross_entropy(norm(x) @ table.T, tokens)


def gpt_params(layers, width, vocabulary):
    block = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    return [*weights((vocabulary, width)), *[weights(*block)] * layers]


KEY = np.asarray(bl.random.key(3))
MODELS = {
    "mlp": (mlp, weights(*[(16, 16)] * 6), normal(300, 16, dtype=np.float32), KEY),
    "cnn": (cnn, weights(*[(3, 3, 3, 3)] * 8), normal(6, 3, 18, 22, dtype=np.float32), KEY),
    "gpt": (gpt, gpt_params(2, 16, 19), np.arange(24 * 21).reshape(24, 21) * 7 % 19, KEY),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "mlp")) for x in MODELS]
)
def test_ten_budgets_are_met_and_change_no_result(name):
    loss, *args = MODELS[name]
    module = staged_module(bl.value_and_grad(loss), *args, passes=BEFORE_REMAT)
    expected = run_module(module, *args)
    least, (most, _) = least_budget(module), measure(rematerialized(module))
    assert least < 0.7 * most
    for budget in np.linspace(least, most, 10).astype(int).tolist():
        fitted = rematerialized(module, budget)
        assert measure(fitted)[0] <= budget
        assert_trees_close(interpret(fitted, bl.tree.leaves(args)), expected, 1e-6)


def check_compiled(name, target, shares):
    loss, *args = MODELS[name]
    step = lambda budget: bl.jit(bl.value_and_grad(loss), target=target, memory_budget=budget)
    with pytest.raises(bl.BudgetError, match=r"largest tensors(.|\n)*test_remat.py") as error:
        step(1)(*args)
    expected = bl.jit(bl.value_and_grad(loss), target="numpy")(*args)
    least, most = error.value.minimum_bytes, step(None).compile(*args).stats.arena_bytes
    for budget in (int(least + share * (most - least)) for share in shares):
        executable = step(budget).compile(*args)
        assert executable.stats.arena_bytes <= budget
        assert_trees_close(executable(*args), expected, 1e-5)


def test_the_least_budget_compiles():
    check_compiled("mlp", "cpu", [0])


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_ten_budgets_compile(name, compiled_target):
    check_compiled(name, compiled_target, np.linspace(0, 1, 10))


def deep_mlp(run):
    def loss(params, x):
        layers = [lambda x, w=w, b=b: bl.tanh(x @ w + b) for w, b in params]
        return bl.mean(run(layers, x) ** 2)

    params = [(placeholder(256, 256), placeholder(256))] * 64
    return staged_module(bl.grad(loss), params, placeholder(4096, 256), passes=BEFORE_REMAT)


def test_64_layers_fit_in_30_percent_for_35_percent_more_work():
    module = deep_mlp(lambda layers, x: bl.checkpoint_sequential(layers, 1, x))
    plain_bytes, plain = measure(rematerialized(module))
    lean_bytes, lean = measure(rematerialized(module, int(0.3 * plain_bytes)))
    assert lean_bytes <= 0.3 * plain_bytes and lean.total <= 1.35 * plain.total
    assert lean.recomputed == lean.total - plain.total


def test_64_layers_in_8_segments_keep_about_16_activations_and_a_budget_takes_more():
    module = deep_mlp(lambda layers, x: bl.checkpoint_sequential(layers, 8, x))
    arena, flops = measure(rematerialized(module))
    assert 14 <= arena / (4 * MIB) <= 18
    assert flops.recomputed == 56 * 2 * 4096 * 256 * 256
    assert measure(rematerialized(module, 48 * MIB))[0] <= 48 * MIB


def test_a_deep_gpt_meets_its_budgets():
    args = gpt_params(12, 256, 4096), np.zeros((8, 512), np.int32), KEY
    module = staged_module(bl.grad(gpt), *args, passes=BEFORE_REMAT)
    arena, plain = measure(rematerialized(module))
    assert arena <= 700 * MIB
    for budget, work in ((400, 1.15), (200, 1.35)):
        arena, flops = measure(rematerialized(module, budget * MIB))
        assert arena <= budget * MIB and flops.total <= work * plain.total


def test_without_a_budget_the_inside_of_gelu_is_not_stored():
    def loss(params, x):
        for w in params:
            z = x @ w
            x = 0.5 * z * (1 + bl.tanh(0.8 * (z + 0.045 * z * z * z)))
        return bl.sum(x)

    args = [placeholder(64, 64)] * 16, placeholder(4096, 64)
    module = staged_module(bl.grad(loss), *args, passes=BEFORE_REMAT)
    (before, work), (after, same_work) = measure(module), measure(rematerialized(module))
    assert after <= 36 * MIB < 45 * MIB <= before and work == same_work


def test_under_a_budget_each_weight_is_updated_as_soon_as_its_gradient_exists():
    def step(params, x):
        gradients = bl.grad(lambda params: mlp(params, x, KEY))(params)
        return [w - g / bl.max(g) for w, g in zip(params, gradients)]

    module = staged_module(
        step, [placeholder(512, 512)] * 16, placeholder(2, 512), passes=BEFORE_REMAT
    )
    arena, flops = measure(rematerialized(module, 4 * MIB))
    assert arena <= 4 * MIB and flops.recomputed == 0


@pytest.mark.parametrize("steps", [36, 37])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loop_in_chunks_gives_the_same_gradients(name, steps):
    from backlit.passes.remat.tiling import tilings

    loss, params, xs = LOSSES[name]
    args = params, normal(steps, *xs.shape[1:])
    module = staged_module(bl.value_and_grad(loss, (0, 1)), *args, passes=BEFORE_REMAT)
    expected, (function,) = run_module(module, *args), module.ops
    tiled = next(tilings(function.body))
    function.body.erase_block(0)
    tiled.move_blocks(function.body)
    assert max(loop.length.data for loop in ops_named(module, "ten.scan")) < 10
    assert_trees_close(run_module(module, *args), expected, 1e-11)


def over_microbatches(params, x):
    step = lambda total, x: (total + bl.grad(lambda w: mlp([w] * 12, x, KEY))(params[0]), None)
    return bl.scan(step, bl.zeros_like(params[0]), bl.reshape(x, (2, -1, 16)))[0]


def over_layers(params, x):
    layer = lambda x, w: (x + gelu(bl.tanh(x @ w) @ w.T), None)
    return bl.grad(lambda ws: bl.sum(bl.scan(layer, x, ws)[0]))(bl.stack(params * 3))


@pytest.mark.parametrize("step", [over_microbatches, over_layers])
def test_a_budget_reaches_into_loops_of_large_steps(step):
    args = MODELS["mlp"][1], normal(2048, 16, dtype=np.float32)
    module = staged_module(step, *args, passes=BEFORE_REMAT)
    budget = measure(rematerialized(module))[0] // 2
    fitted = rematerialized(module, budget)
    assert measure(fitted)[0] <= budget
    assert_trees_close(run_module(fitted, *args), run_module(module, *args), 1e-6)


@pytest.mark.parametrize("moves", range(MAX_DEPTH - 1, MAX_DEPTH + 2))
def test_a_barrier_whose_result_is_stored(moves):
    """That happens where the barrier makes an expression too deep for one kernel."""

    def loss(w, x):
        for n in range(moves):
            x = bl.flip(x, 0) if n % 2 else x.T
        return bl.sum(bl.checkpoint(lambda w, x: bl.sin(x @ w))(w, x))

    args = normal(6, 6), normal(6, 6, seed=1)
    module = staged_module(bl.grad(loss), *args, passes=BEFORE_REMAT)
    lean = rematerialized(module, least_budget(module))
    assert_trees_close(run_module(lean, *args), run_module(module, *args), 0)


def recurrent_loss(params, x, key):
    output, _ = bl.nn.lstm(params, bl.permute_dims(x, (1, 0, 2)), dropout=0.1, key=key)
    return bl.mean(output * output) + bl.sum(output[-1])


@pytest.mark.parametrize(("layers", "steps"), [(1, 10_000), (3, 10_007)])
def test_a_long_lstm_fits_in_a_tenth(layers, steps):
    params = bl.nn.init.lstm(KEY, 256, 256, num_layers=layers)
    args = params, placeholder(32, steps, 256), KEY
    module = staged_module(bl.grad(recurrent_loss), *args, passes=BEFORE_REMAT)
    plain_bytes, plain = measure(rematerialized(module))
    lean_bytes, lean = measure(rematerialized(module, plain_bytes // 10))
    assert lean_bytes <= plain_bytes // 10 and lean.total <= 1.4 * plain.total


def test_remat_over_time_runs(compiled_target):
    params = bl.nn.init.lstm(KEY, 3, 5, num_layers=2)
    args = params, normal(2, 103, 3, dtype=np.float32), KEY
    gradient = bl.grad(recurrent_loss, (0, 1))
    executable = bl.jit(gradient, target=compiled_target, memory_budget="24KiB").compile(*args)
    assert executable.stats.recomputed_flops > 0
    assert_trees_close(executable(*args), gradient(*args), 1e-5)


def test_a_convolution_before_a_loop_runs_in_chunks_with_it():
    def loss(kernel, u, frames):
        features = bl.tanh(bl.nn.conv2d(bl.reshape(frames, (128, 2, 6, 6)), kernel))
        step = lambda h, x: (bl.tanh(x + h @ u), None)
        return bl.sum(
            bl.scan(step, bl.zeros((2, 64), dtype=u.dtype), bl.reshape(features, (64, 2, 64)))[0]
            ** 2
        )

    gradient = bl.grad(loss, (0, 1))
    arguments = normal(4, 2, 3, 3) / 4, normal(64, 64) / 8, normal(64, 2, 2, 6, 6)
    (function,) = (module := staged_module(gradient, *arguments, passes="autodiff,simplify")).ops
    expected = run_module(module, *arguments)
    tiled = next(tilings(function.body))
    assert not [op for op in tiled.block.ops if op.name == "ten.compute"]
    assert_trees_close(run_block(tiled.block, arguments), expected, 1e-12)
