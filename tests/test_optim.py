"""The optimizers against PyTorch and MXNet, and their schedules, masks and mixed precision."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import backlit as bl
from backlit import optim

rng = np.random.default_rng(0)
SHAPES = [(), (19,), (5, 7), (0, 3)]
LAMB_CASES = json.loads(Path(__file__).with_name("data").joinpath("lamb.json").read_text())["cases"]


def random_tree(dtype=np.float32):
    return [rng.standard_normal(shape).astype(dtype) for shape in SHAPES]


def same(a, b):
    listed = lambda tree: bl.tree.map(lambda x: (x.dtype, x.tolist()), tree)
    return listed(a) == listed(b)


def step_all(optimizers, target):
    """One program that takes a step with each optimizer, on its own (params, state)."""

    def step(runs, grads):
        return [each.update(w, g, s) for each, (w, s), g in zip(optimizers, runs, grads)]

    return bl.jit(step, target=target, donate_argnums=(0,))


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_100_steps_match_pytorch(target, dtype, tolerance):
    settings = [
        ("SGD", {"lr": 0.02}),
        ("SGD", {"lr": 0.02, "momentum": 0.8, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
        ("Adam", {"lr": 0.02, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.02}),
    ][:: 1 if dtype is np.float32 else 4]
    start = random_tree(dtype)
    ours = [getattr(optim, name)(**options) for name, options in settings]
    tensors = [[torch.tensor(x) for x in start] for _ in settings]
    theirs = [getattr(torch.optim, n)(ws, **options) for (n, options), ws in zip(settings, tensors)]
    step, runs = step_all(ours, target), [(start, each.init(start)) for each in ours]
    for _ in range(100):
        grads = random_tree(dtype)
        runs = step(runs, [grads] * len(ours))
        for each, weights in zip(theirs, tensors):
            for weight, grad in zip(weights, grads):
                weight.grad = torch.tensor(grad)
            each.step()
    for (params, _), weights in zip(runs, tensors):
        for param, weight in zip(params, weights):
            np.testing.assert_allclose(param, weight, tolerance, tolerance)


@pytest.mark.parametrize("multi_tensor", [True, False])
def test_lamb_matches_mxnet(target, multi_tensor):
    arrays = lambda lists: [np.float32(each) for each in lists]
    optimizers = [optim.LAMB(**case["options"], multi_tensor=multi_tensor) for case in LAMB_CASES]
    starts = [arrays(case["weights"]) for case in LAMB_CASES]
    step, runs = step_all(optimizers, target), [(w, o.init(w)) for o, w in zip(optimizers, starts)]
    for number in range(3):
        runs = step(runs, [arrays(case["grads"][number]) for case in LAMB_CASES])
    for (params, _), case in zip(runs, LAMB_CASES):
        for param, expected in zip(params, case["expected"], strict=True):
            np.testing.assert_allclose(param, expected, rtol=1e-5, atol=1e-6)


def test_lamb_can_switch_paths_at_any_step():
    case = LAMB_CASES[2]
    params = [np.float32(each) for each in case["weights"]]
    state = optim.LAMB().init(params)
    for grads, multi_tensor in zip(case["grads"], [True, False, True]):
        lamb = optim.LAMB(**case["options"], multi_tensor=multi_tensor)
        params, state = lamb.update(params, [np.float32(each) for each in grads], state)
    for param, expected in zip(params, case["expected"], strict=True):
        np.testing.assert_allclose(param, expected, rtol=1e-5, atol=1e-6)


def test_master_weights_collect_updates_that_16_bits_would_lose(target):
    params = {name: bl.ones(3, name) for name in ("bfloat16", "float16", "float32")}
    optimizer = optim.SGD(lr=2.0**-13)
    step, state = bl.jit(optimizer.update, target=target), optimizer.init(params)
    grads = params
    for _ in range(32):
        params, state = step(params, grads, state)
    assert same(params, bl.tree.map(lambda x: x - 2.0**-8, grads))
    assert state["master"]["float32"] is None and state["master"]["float16"].dtype == np.float32
    assert {x.dtype.name for x in optim.Adam().init(params)["v"].values()} == {"float32"}


def test_a_schedule_sees_the_steps_taken_and_a_mask_spares_tensors():
    params = {"weight": bl.ones(2), "bias": bl.ones(2)}
    mask = lambda params: {key: key == "weight" for key in params}
    optimizer = optim.AdamW(lambda step: 0.25 * (step + 1), weight_decay=1, decay_mask=mask)
    state = optimizer.init(params)
    for _ in range(2):
        params, state = optimizer.update(params, bl.tree.map(bl.zeros_like, params), state)
    assert (params["weight"].tolist(), params["bias"].tolist()) == ([0.75 * 0.5] * 2, [1, 1])


def test_a_traced_learning_rate():
    step = lambda w, lr: optim.SGD(lr).update(w, w, {"step": 0})[0]
    assert bl.jit(step, target="numpy")(np.float32([2]), 0.25).tolist() == [1.5]


def test_schedules():
    values = lambda schedule: [float(schedule(step)) for step in (0, 1, 2, 3, 6, 9)]
    cosine = 2 + math.cos(math.pi / 4)
    assert values(optim.warmup_cosine(3, 2, 6, final=1)) == pytest.approx([1.5, 3, 3, cosine, 1, 1])
    assert values(optim.warmup_linear(4, 2, 6)) == [2, 4, 4, 3, 0, 0]
    assert values(optim.step_decay(8, 3, 0.5)) == [8, 8, 8, 4, 2, 1]


def test_clip_by_global_norm(target):
    clip = bl.jit(optim.clip_by_global_norm, target=target)
    grads = {"a": np.float16([3072, 0]), "b": np.float32([[4096]])}  # its square overflows float16
    assert same(clip(grads, 5.0), {"a": np.float16([3, 0]), "b": np.float32([[4]])})
    assert same(clip(grads, 6000.0), grads)
    zeros = bl.tree.map(np.zeros_like, grads)
    assert same(clip(zeros, 1.0), zeros)


@pytest.mark.parametrize("size", [1e-30, 1e25, 8e37])
def test_the_global_norm_of_gradients_whose_squares_leave_float32(target, size):
    both = lambda grads, limit: (optim.global_norm(grads), optim.clip_by_global_norm(grads, limit))
    grads = [np.float32([3 * size, 0]), np.float32([[4 * size]]), np.float16(0)]
    limit = min(10, size)
    norm, clipped = bl.jit(both, target=target)(grads, float(limit))
    assert norm.dtype == np.float32
    assert float(norm) == (pytest.approx(5 * size, 1e-6, 0) if size < 1e37 else math.inf)
    np.testing.assert_allclose(clipped[0], [0.6 * limit, 0], rtol=1e-6)
    np.testing.assert_allclose(clipped[1], [[0.8 * limit]], rtol=1e-6)


def test_loss_scale(target):
    optimizer = optim.LossScale(optim.SGD(lr=1, momentum=0.5), initial=2.0**20, interval=2)

    @bl.jit(target=target)
    def step(w, state, slope):
        loss = lambda w: optimizer.scale((w.astype(bl.float32) * slope).sum(), state)
        return optimizer.update(w, bl.grad(loss)(w), state)

    tiny = 2.0**-30  # unscaled, this gradient would be 0 in float16
    w, state = step(w := bl.zeros(2, bl.float16), optimizer.init(w), tiny)
    assert state["optimizer"]["master"].tolist() == [-tiny] * 2
    after, skipped = step(w, state, 1.0)  # 2 ** 20 overflows
    assert same((after, skipped["optimizer"]), (w, state["optimizer"]))
    scales = [float(skipped["scale"])]
    for _ in range(3):
        after, skipped = step(after, skipped, tiny)
        scales.append(float(skipped["scale"]))
    assert scales == [2.0**19, 2.0**19, 2.0**20, 2.0**20]


def test_loss_scale_clips_after_unscaling():
    optimizer = optim.LossScale(optim.SGD(lr=1), initial=8, max_norm=2.5)
    w, _ = optimizer.update(w := bl.zeros(2), np.float32([24, 32]), optimizer.init(w))
    assert w.tolist() == [-1.5, -2]


PARAMS = {"a": [np.ones(2, np.float32)], "b": np.ones((2, 3), np.float32)}


def update(grads=PARAMS, state=None, **options):
    optimizer = optim.Adam(**options)
    return optimizer.update(PARAMS, grads, state or optimizer.init(PARAMS))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda: optim.SGD(lr=-1), "SGD got lr=-1"),
        (lambda: optim.SGD(lr="0.1"), "SGD got lr='0.1'"),
        (lambda: optim.SGD(nesterov=True), "a positive momentum"),
        (lambda: optim.Adam(beta2=1), "Adam got beta2=1"),
        (lambda: optim.AdamW(weight_decay=math.nan), "weight_decay=nan"),
        (lambda: optim.LAMB(lower_bound=2, upper_bound=1), "upper_bound=1"),
        (lambda: optim.LAMB(lower_bound=np.float32(2), upper_bound=1), "upper_bound=1"),
        (lambda: optim.clip_by_global_norm(PARAMS, np.float32(-1)), "max_norm is -1"),
        (lambda: optim.LAMB(clip_value=0), "clip_value=0"),
        (lambda: optim.LossScale(optim.SGD(), backoff=2), "backoff=2"),
        (lambda: optim.LossScale(1024), "wraps an optimizer"),
        (lambda: optim.warmup_cosine(1, 10, 5), "warmup_steps < total_steps"),
        (lambda: optim.Adam().init({"count": np.int32([1])}), "params['count'] has type int32"),
        (lambda: update(PARAMS | {"a": []}), "grads['a'][0] is missing"),
        (lambda: update(PARAMS | {"c": 1.0}), "grads['c'] is extra"),
        (lambda: update(PARAMS | {"b": np.ones(3)}), "grads['b'] has shape (3,), but params['b']"),
        (lambda: update(state=optim.SGD().init(PARAMS)), "the keys ['m', 'step', 'v']"),
        (lambda: update(decay_mask={"a": [True]}), "decay_mask['b'] is missing"),
    ],
)
def test_faults(function, message):
    with pytest.raises(bl.Error, match=re.escape(message)) as caught:
        function()
    assert str(caught.value).startswith(__file__)


def test_a_bad_option_is_a_value_error_as_in_pytorch():
    with pytest.raises(ValueError, match=r"test_optim.py:\d+.* Adam got lr=-1"):
        optim.Adam(lr=-1)
    with pytest.raises(ValueError, match=r"Adam got betas=0\.9"):
        optim.Adam(betas=0.9)
    with pytest.raises(ValueError, match="multi_tensor='no'"):
        optim.LAMB(multi_tensor="no")
    with pytest.raises(ValueError, match=r"nesterov=0\.01"):
        optim.SGD(0.1, 0.9, 0.01)  # PyTorch has dampening in this place


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}]
)
def test_muon_matches_pytorch(target, options):
    """To the rounding of bfloat16, which the iteration magnifies: compare the distances moved."""
    matrices = lambda: [rng.standard_normal(shape, np.float32) for shape in [(24, 7), (5, 19)]]
    start, ours = matrices(), optim.Muon(0.02, **options)
    weights = [torch.tensor(x) for x in start]
    theirs = torch.optim.Muon(weights, 0.02, **options)
    step, (params, state) = bl.jit(ours.update, target=target), (start, ours.init(start))
    for _ in range(5):
        params, state = step(params, grads := matrices(), state)
        for weight, grad in zip(weights, grads):
            weight.grad = torch.tensor(grad)
        theirs.step()
    for first, param, weight, velocity in zip(start, params, weights, state["velocity"]):
        moved = np.linalg.norm(weight.numpy() - first)
        assert np.linalg.norm(np.asarray(param) - weight.numpy()) < 0.02 * moved
        np.testing.assert_allclose(velocity, theirs.state[weight]["momentum_buffer"], 1e-5, 1e-7)


def test_muon_refuses_a_vector():
    with pytest.raises(bl.CompileError, match=r"params\['b'\] has shape \(3,\)"):
        optim.Muon().init({"w": np.ones((3, 3), np.float32), "b": np.ones(3, np.float32)})
