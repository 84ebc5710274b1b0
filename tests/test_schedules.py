"""What `fuse` and `schedule` make of whole workloads, counted in their plans."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import backlit as bl
from backlit.dialects import kern, ten
from backlit.dialects.target import CUDA, Target
from backlit.passes.nests import Kernel, volume
from backlit.passes.stages import lower
from backlit.passes.targets.cpu import BACKEND
from backlit.runtime.cpu import hardware

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import on_backlit
import workloads


def scheduled(name, variant, target):
    step = on_backlit.build(workloads.find(name), variant, "numpy")
    module = step.function.compile(*step.arguments).module("grad").clone()
    target.attach(module)
    lower(module, target.kind, "kern")
    return module


def launches(module):
    return sum(isinstance(op, kern.CallOp) for op in module.walk())


def test_plain_code_takes_few_launches_on_cuda():
    assert launches(scheduled("rows", "plain", CUDA)) <= 3
    assert launches(scheduled("gpt", "plain", CUDA)) <= 35 * workloads.find("gpt").layers


@pytest.mark.parametrize("slow_l3", [0, 1])
@pytest.mark.parametrize("name", ["mlp", "gpt", "rows", "lstm"])
def test_each_large_kernel_has_work_for_64_threads(name, slow_l3):
    target = Target("cpu", vector_bytes=64, registers=32, threads=64)
    target = target.with_fields({"slow_l3": slow_l3})
    module = scheduled(name, "nn", target)
    tasks = {}
    for op in (op for op in module.ops if isinstance(op, kern.KernelOp)):
        nests = Kernel.read(op).nests
        points = volume(set(nests[0].axes) - {nests[0].share})
        if op.flops >= 1 << 25 or (not op.flops and points >= 1 << 19):
            tasks[op.sym_name.data] = sum(
                each.tasks for each in BACKEND.read(op, Kernel.read(op), target)
            )
    assert tasks
    assert {name: count for name, count in tasks.items() if count < 64} == {}


@pytest.mark.parametrize("slow_l3", [0, 1])
def test_products_are_exact_with_the_blocks_for_either_kind_of_cache(slow_l3, monkeypatch):
    target = hardware.host_target().with_fields({"slow_l3": slow_l3})
    monkeypatch.setattr(hardware, "host_target", lambda: target)

    def products(a, b, c):
        return a.T @ b, c @ b, c[:, :9] @ b[:9]

    random, shapes = np.random.default_rng(0), [(777, 301), (777, 270), (531, 777)]
    arguments = [random.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    executable = bl.jit(products, target="cpu").compile(*arguments)
    assert ("packs_left = 1" in executable.ir("kern")) == slow_l3
    for got, wanted in zip(executable(*arguments), products(*arguments), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("length", [513, 1024, 1027])
def test_a_product_has_the_same_bits_in_one_step_as_in_several(length):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(531, length), (length, 530)])
    whole = bl.jit(lambda a, b: a @ b, target="cpu").compile(a, b)
    stepped = bl.jit(lambda a, b: a.T @ b, target="cpu").compile(a.T.copy(), b)
    assert [f"depth = {length}" in each.ir("kern") for each in (whole, stepped)] == [True, False]
    np.testing.assert_array_equal(whole(a, b), stepped(a.T.copy(), b))
    np.testing.assert_allclose(whole(a, b), a.astype(np.float64) @ b, atol=1e-4)


def test_a_sum_has_the_same_bits_whatever_it_is_fused_with():
    x = np.random.default_rng(0).standard_normal((37, 203)).astype(np.float32)
    labels = np.arange(x.size).reshape(x.shape) % 3

    def alone(x, labels):
        return bl.sum(x, axis=1)

    def beside_wider_work(x, labels):
        total = bl.sum(x, axis=1, keepdims=True)
        return total[:, 0], bl.where(labels == 1, x / total, 0)

    fused = bl.jit(beside_wider_work, target="cpu")
    assert fused.compile(x, labels).stats.launches == 1
    np.testing.assert_array_equal(fused(x, labels)[0], bl.jit(alone, target="cpu")(x, labels))


def test_a_donated_array_is_updated_in_place_beside_a_split_sum(compiled_target):
    def step(m, g):
        m = 0.9 * m + g
        return m, bl.sum(m * m)

    g = np.linspace(0, 1, 70_000, dtype=np.float32)
    m = bl.device_put(g[::-1], compiled_target)
    compiled = bl.jit(step, target=compiled_target, donate_argnums=0)
    assert compiled.compile(m, g).stats.copies == 0
    m, total = compiled(m, g)
    wanted = np.float32(0.9) * g[::-1] + g
    np.testing.assert_array_equal(m, wanted)
    np.testing.assert_allclose(total, np.sum(wanted.astype(np.float64) ** 2), rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_streamed_results_are_right(dtype):
    def large(x, y):
        return x[:, :1] * y[0], x @ y

    random = np.random.default_rng(0)
    x, y = (random.integers(-3, 4, shape).astype(dtype) for shape in [(4099, 3), (3, 2112)])
    wide_x, wide_y = x.astype(np.float32), y.astype(np.float32)
    for got, wanted in zip(bl.jit(large, target="cpu")(x, y), large(wide_x, wide_y), strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("variant", ["nn", "plain"])
def test_a_recurrent_step_is_one_launch_each_way_on_a_cpu(name, variant):
    module = scheduled(name, variant, Target("cpu", vector_bytes=64, registers=32, threads=2))
    assert [launches(op) for op in module.walk() if isinstance(op, ten.ScanOp)] == [1] * 4


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("steps", "batch", "width"), [(3, 5, 7), (4, 3, 9), (5, 48, 277)])
def test_a_loop_that_ends_in_a_matmul(steps, batch, width, reverse, compiled_target):
    def loop(first, second, w, xs):
        def step(carry, x):
            gates = bl.concat([bl.tanh(carry[0] + x), carry[0] * carry[1]], axis=1)
            product = gates @ w
            return (product + carry[0] * 0.5, bl.sin(product)), gates

        def simple(h, x):
            gates = bl.concat([bl.tanh(h + x), kept := h * 0.5], axis=1)
            return gates @ w + kept, gates

        last, _ = bl.scan(simple, second, xs, reverse=reverse)
        outputs = bl.scan(simple, first, xs, reverse=reverse)[1]
        return last, outputs, bl.scan(step, (first, second), xs, reverse=reverse)[1]

    random = np.random.default_rng(0)
    shapes = [(batch, width), (batch, width), (2 * width, width), (steps, batch, width)]
    arguments = [random.standard_normal(shape, np.float32) for shape in shapes]
    arguments[2] /= width
    results, wanted = (bl.jit(loop, target=each)(*arguments) for each in (compiled_target, "numpy"))
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("features", [9, 70])
def test_pairwise_distances_are_summed_along_the_features(features, compiled_target):
    x, y = (np.random.default_rng(n).random((n, features)) for n in (150, 170))
    distances = lambda x, y: ((x[:, None] - y) ** 2).sum(axis=-1)
    step = bl.jit(distances, target=compiled_target).compile(x, y)
    np.testing.assert_allclose(step(x, y), distances(x, y), rtol=1e-13)
    assert step.stats.arena_bytes == 0
    assert re.search(rf"kern.nest \(.*: {features}\) schedule rows", step.ir("kern"))
