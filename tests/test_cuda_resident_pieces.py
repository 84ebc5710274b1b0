"""A `foreach` whose passes share one cooperative launch, against the `numpy` target."""

import random
import re

import numpy as np
import pytest
from cuda_resources import compile_cubin
from cuda_workloads import lowered_step, workloads
from test_cuda_schedules import BF16, F16, check, counters

import backlit as bl
from backlit.dialects.target import HOPPER, TURING


@pytest.fixture
def cooperative(cuda_target, monkeypatch):
    """Three blocks, so that there are several rounds, and rows that are too long for them all."""
    setting = "threads=3,shared_limit=65536,cooperative_foreach=1"
    monkeypatch.setenv("BACKLIT_CUDA_TARGET", setting)
    return cuda_target


def arrays(sizes, dtype=np.float32, seed=0):
    return [np.random.default_rng([seed, n]).normal(size=n).astype(dtype) for n in sizes]


def trust_ratio(w, g):
    moment = g * 0.5 + w * 0.25
    step = moment / (abs(moment) + 1)
    ratio = bl.max(abs(w)) / bl.max(abs(step))
    return w - ratio * step, moment, ratio


def three_passes(w, g):
    """A reduction of each width, and one in the last pass."""
    shifted = bl.exp(w - bl.max(w))
    y = bl.where(bl.any(g > 3), shifted / bl.mean(shifted), g)
    return y, bl.sum(y > 1), bl.max(y * g)


def over(function):
    return lambda ws, gs: bl.foreach(function, ws, gs)


SIZES = (40001, 17002, 9000, 515, 3, 1)


@pytest.mark.parametrize("function", [trust_ratio, three_passes])
def test_rounds_of_long_short_and_odd_rows(cooperative, function):
    case = "resident_pieces", over(function), arrays(SIZES), arrays(SIZES, seed=1)
    assert "simt.grid_barrier" in check(cooperative, [case]).ir("simt")


def test_each_type_has_a_launch_and_short_rows_share_one(cooperative):
    ws = [*arrays([20003, 7]), *arrays([30001], BF16), *arrays([100, 9], F16)]
    kern = check(cooperative, [("resident_pieces", over(trust_ratio), ws, ws[:])]).ir("kern")
    assert (kern.count("schedule resident_pieces"), kern.count("schedule pieces")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
def test_random_rows(cooperative, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(16385, 60000), *(round(3e4 ** draw.random()) for _ in range(seed))]
    function, dtype = draw.choice([trust_ratio, three_passes]), draw.choice(["f4", "f8"])
    given = (arrays(sizes, dtype, n) for n in (seed, seed + 1))
    check(cooperative, [("resident_pieces", over(function), *given)])


def test_lamb_updates_in_place(cooperative):
    optimizer, finals = bl.optim.LAMB(0.1), []
    for target in (cooperative, "numpy"):
        step = bl.jit(optimizer.update, target=target, donate_argnums=(0, 2))
        weights = arrays(SIZES)
        state = optimizer.init(weights)
        for seed in (1, 2):
            weights, state = step(weights, arrays(SIZES, seed=seed), state)
        finals.append(np.concatenate([*map(np.asarray, weights)]))
    np.testing.assert_allclose(*finals, atol=1e-5)


def test_rows_that_fit_are_read_once(monkeypatch):
    monkeypatch.setenv("BACKLIT_CUDA_TARGET", "threads=4,cooperative_foreach=1")
    ws = arrays([32768, 24576])
    executable = bl.jit(over(trust_ratio), target="cuda-sim").compile(ws, ws)
    assert 32 * counters(executable, ws, ws)["sectors_read"] < 1.3 * 2 * sum(w.nbytes for w in ws)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("tasks = 3", "tasks = 4"), "more tasks than multiprocessors"),
        ((r"chunk = \d+", "chunk = 100"), "a multiple of 128"),
        ((r"chunk = \d+", "chunk = 16384"), r"shared memory holds \d+ elements"),
        ((r" scratch %\w+", ""), "needs a scratch of 12 i64"),
    ],
)
def test_a_wrong_schedule_is_refused(cooperative, edit, message):
    ws = arrays([20000, 9])
    text = bl.jit(over(trust_ratio), target=cooperative).compile(ws, ws).ir("kern")
    with pytest.raises(bl.Error, match=message):
        bl.compile(re.sub(*edit, text), target=cooperative)


def test_the_simulator_catches_a_missing_barrier(monkeypatch):
    monkeypatch.setenv("BACKLIT_CUDA_TARGET", "threads=3,cooperative_foreach=1")
    ws = arrays([20000, 9])
    text = bl.jit(over(trust_ratio), target="cuda-sim").compile(ws, ws).ir("simt")
    with pytest.raises(bl.Error, match="global-memory race"):
        bl.compile(text.replace("simt.grid_barrier", "simt.barrier"), target="cuda-sim")(*ws, *ws)


@pytest.mark.parametrize("card", [HOPPER, pytest.param(TURING, marks=pytest.mark.slow)])
def test_lamb_does_not_spill(card):
    target = card.with_fields({"cooperative_foreach": 1})
    plan, source = lowered_step(workloads.Lamb(1, 768, 50257), "nn", target)
    assert sum(kernel.is_cooperative for kernel in plan.kernels.values()) == 1
    _, resources = compile_cubin(source.text, card.sm)
    assert not any(used.spilled_bytes or used.stack_bytes for used in resources.values())
