"""`jit` with `dynamic_axes`: one compile, the static program's quality, and clear errors."""

import inspect
import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from loop_cases import BATCH, INPUT, LOSSES
from staging import assert_trees_close, normal, ops_named

import backlit as bl
from backlit.dialects.sizes import VaryingSizeError

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from on_backlit import Layers
from plain import PlainLayers
from workloads import Gpt

B, T = bl.Dim("b", max=4), bl.Dim("t", max=20)


def ones(*shape):
    return np.ones(shape, np.float32)


def along_time(fn, target="numpy", **options):
    return bl.jit(fn, target=target, dynamic_axes={0: {0: T}}, **options)


def centered(x):
    return x - x.mean(0)


@pytest.mark.filterwarnings("error")
def test_one_program_serves_every_size(target):
    fn = along_time(centered, target)
    executable = fn.compile(ones(3, 2))
    for n in range(1, 21):
        x = normal(n, 2, dtype=np.float32)
        for argument in (x, bl.device_put(x, target)):
            assert fn.compile(argument) is executable
            assert_trees_close(fn(argument), centered(x), 1e-6)
    assert fn.compile(ones(3, 5)) is not executable


def test_axes_are_declared_by_name_from_the_end_and_for_parts_of_a_tree():
    def shapes(batch, longer, *, pair):
        seen.append(bl.tree.map(lambda x: str(list(x.shape)), (batch, longer, pair)))
        return bl.concat([batch["ids"], longer], axis=1)

    axes = {"batch": {0: B, 1: T}, -1: {0: B, -1: 2 * T + 1}, "pair": {1: {0: T}}}
    seen, fn = [], bl.jit(shapes, target="numpy", dynamic_axes=axes)
    for b, t in [(1, 1), (4, 7)]:
        batch = {"ids": ones(b, t), "labels": ones(b), "weight": 0.5}
        assert fn(batch, ones(b, 2 * t + 1), pair=(ones(3), ones(t))).shape == (b, 3 * t + 1)
    batch = {"ids": "[{b}, {t}]", "labels": "[{b}]", "weight": "[]"}
    assert seen == [(batch, "[{b}, {2 * t + 1}]", ("[3]", "[{t}]"))]


def test_a_dim_with_no_choice_is_a_fixed_size():
    n = bl.Dim("n", min=3, max=3)
    fn = bl.jit(lambda x: sum(x) * bl.ones(n), target="numpy", dynamic_axes={0: {0: n}})
    assert fn(ones(3)).tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match=r"axis 0 of argument x has the size 4, but {n} is 3"):
        fn(ones(4))


def test_it_survives_pickling():
    fn = pickle.loads(pickle.dumps(along_time(centered)))
    assert fn.compile(ones(2)) is fn.compile(ones(9))


def test_a_varying_argument_is_donated(target):
    fn = along_time(lambda x: (x * 2, x[1:]), target, donate_argnums=0)
    for n in (20, 3):
        x = bl.device_put(np.arange(n, dtype=np.float32), target)
        doubled, rest = fn(x)
        assert doubled.tolist() == [*range(0, 2 * n, 2)] and rest.tolist() == [*range(1, n)]
        with pytest.raises(RuntimeError, match="donated"):
            x.tolist()


def test_check_nans_finds_the_line(target):
    fn = along_time(lambda x: bl.log(x - x.shape[0]), target, check_nans=True)
    assert fn(ones(2) + 2).tolist() == [0, 0]
    with pytest.raises(FloatingPointError, match=r"test_dynamic_axes\.py"):
        fn(ones(4) + 2)


def test_an_executable_is_traced_at_other_sizes():
    inner = along_time(lambda x: bl.cumsum(x[::-1], axis=0)[1:] / x.shape[0]).compile(ones(2, 3))
    loss = lambda f: bl.grad(lambda x: (f(bl.concat([x, x])) ** 2).sum() + f(x[0][None]).sum())
    expected = loss(lambda x: bl.cumsum(x[::-1], axis=0)[1:] / x.shape[0])
    varying = bl.jit(loss(inner), target="numpy", dynamic_axes={0: {0: B}})
    for n in (1, 4):
        x = normal(n, 3, dtype=np.float32)
        assert_trees_close([varying(x), loss(inner)(x)], [expected(x)] * 2, 1e-6)
    with pytest.raises(bl.CompileError, match=r"argument x .* is from 1 to 20"):
        along_time(loss(inner))(ones(2, 3))


def test_the_report_is_written(tmp_path):
    fn = along_time(lambda x: bl.scan(lambda h, y: (bl.tanh(h + y), h), x[0], x @ x.T @ x), "cpu")
    fn.compile(ones(5, 3)).report(tmp_path / "report.html")
    assert "{t}" in (tmp_path / "report.html").read_text()


def test_foreach_stays_one_op_beside_a_size():
    fn = along_time(lambda x, tree: bl.foreach(lambda w: w / x.shape[0], tree))
    tree = [ones(n) for n in range(2, 9)]
    assert len(ops_named(fn.compile(ones(4), tree).module("grad"), "ten.foreach")) == 1
    assert_trees_close(fn(ones(4), tree), [w / 4 for w in tree], 0)


def gpt(layers, length=48, blocks=1):
    model = Gpt(4, length, 32, 2, blocks, 50)
    nn = layers(bl, bl.scan, bl.checkpoint)
    params, batch = model.data()
    axes = {0: B, 1: bl.Dim("t", max=length)}
    return bl.value_and_grad(lambda p, xs: model.loss(nn, p, *xs)), params, batch, {1: axes}


@pytest.mark.parametrize("layers", [PlainLayers, pytest.param(Layers, marks=pytest.mark.slow)])
def test_a_gpt_gets_the_program_of_the_bound(layers):
    step, params, batch, axes = gpt(layers)
    varying = bl.jit(step, target="cpu", dynamic_axes=axes).compile(params, batch)
    static = bl.jit(step, target="cpu").compile(params, batch)
    attentions = ops_named(varying.module("ten"), "ten.attention")
    assert len(attentions) == 1 and all(op.causal and not op.regions for op in attentions)
    ours, theirs = varying.stats, static.stats
    # One more kernel clears the gradient of the positions beyond the length.
    assert (ours.kernels - 1, ours.launches - 1) == (theirs.kernels, theirs.launches)
    assert ours.flops == theirs.flops
    assert ours.arena_bytes <= 1.05 * theirs.arena_bytes
    for b, t in [(1, 1), (3, 17), (4, 48)]:
        part = tuple(x[:b, :t] for x in batch)
        varying.fill_arena()
        assert_trees_close(varying(params, part), bl.jit(step, target="numpy")(params, part), 1e-5)


def least_budget(fn, *arguments, **options):
    with pytest.raises(bl.BudgetError) as refusal:
        bl.jit(fn, target="cpu", memory_budget=1, **options).compile(*arguments)
    return refusal.value.minimum_bytes


@pytest.mark.slow
def test_a_gpt_meets_the_budget_of_the_static_program():
    step, params, batch, axes = gpt(Layers, 512, 4)
    budget = int(1.1 * least_budget(step, params, batch))
    varying = bl.jit(step, target="cpu", dynamic_axes=axes, memory_budget=budget)
    stats = varying.compile(params, batch).stats
    assert stats.arena_bytes <= budget and stats.recomputed_flops
    part = tuple(x[:3, :70] for x in batch)
    assert_trees_close(varying(params, part), bl.jit(step, target="numpy")(params, part), 1e-5)


def test_a_recurrent_network_keeps_its_products_outside_the_loop():
    loss, params, xs = LOSSES["lstm"]
    varying = bl.jit(bl.grad(loss), target="cpu", dynamic_axes={1: {0: T, 1: B}})
    loops = ops_named(varying.compile(params, xs).module("ten"), "ten.scan")
    assert [len(ops_named(loop, "ten.contract")) for loop in loops] == [1, 1]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "lstm" else pytest.mark.slow) for n in LOSSES]
)
def test_a_loop_of_varying_length_is_cut_into_chunks(name):
    loss, params, _ = LOSSES[name]
    step, xs = bl.value_and_grad(loss), normal(4000, BATCH, INPUT)
    budget = 2 * least_budget(step, params, normal(4001, BATCH, INPUT))  # which has a last chunk
    axes = {1: {0: bl.Dim("t", max=4000)}}
    varying = bl.jit(step, target="cpu", dynamic_axes=axes, memory_budget=budget)
    assert varying.compile(params, xs).stats.arena_bytes <= budget
    for n in (1, 21, 63, 64, 130):
        varying.compile(params, xs).fill_arena()
        assert_trees_close(varying(params, xs[:n]), step(params, xs[:n]), 1e-9)


@pytest.mark.parametrize(
    "sizes, message",
    [
        ((21, 21), r"axis 0 of argument x has the size 21.*'t' is from 1 to 20"),
        ((0, 0), r"axis 0 of argument x has the size 0.*'t' is from 1 to 20"),
        ((3, 4), r"argument y\['w'\] has the size 4.*from 1 to 20\) is 3 by axis 0 of argument x"),
    ],
)
def test_wrong_sizes_raise_before_anything_is_donated(sizes, message, target):
    axes = {"x": {0: T}, "y": {0: T}}
    fn = bl.jit(lambda x, y: x + y["w"], target=target, dynamic_axes=axes, donate_argnums=0)
    x, y = (bl.device_put(ones(n), target) for n in sizes)
    for _ in ("before it is compiled", "and after"):
        with pytest.raises(ValueError, match=message) as refusal:
            fn(x, {"w": y})
        assert "intact" in refusal.value.__notes__[0] and x.tolist() == [1] * sizes[0]
        fn(ones(2), {"w": ones(2)})


def branch(x):
    if x.shape[0] > 5:  # here
        return x


def in_a_loop(x):
    def step(carry, y):
        return carry * math.sqrt(x.shape[0]), y  # here

    return bl.scan(step, 1.0, x)


NEED_ONE_NUMBER = [
    (branch, r"whether {t} > 5 differs(?s:.*)bl\.where"),
    (in_a_loop, r"t \*\* 0\.5"),
    (lambda x: x if x.shape[0] == 1 else -x, "whether {t} == 1"),
    (lambda x: x if x.shape[0] % 2 else -x, "differs from call to call"),
    (lambda x: x if x.shape == (5, 2) else -x, "whether {t} == 5"),
    (lambda x: [x[n] for n in range(x.shape[0])], r"bl\.scan or bl\.arange"),
    (lambda x: int(x.shape[0]), "t is from 1 to 20"),
    (lambda x: x[: min(x.shape[0], 4)], "in place of `min`"),
    (lambda x: x[: int(x.shape[0] / 2)], "// in place of /"),
    (lambda x: ones(20)[: x.shape[0]], r"bl\.asarray\(table\)"),
    (lambda x: len(x), r"write x\.shape\[0\]"),
    (lambda x: sum(row for row in x), r"bl\.scan in place of `for`"),
    (lambda x: np.arange(x.shape[0]), r"bl\.arange"),
    (lambda x: np.zeros(x.shape), "a fixed number is needed"),
    (lambda x: bl.unstack(x), "unstack: a fixed number"),
    (lambda x: x.reshape(4, -1), r"4 \* bl\.Dim"),
    (lambda x: bl.split(x, 2), "in every call"),
    (lambda x: x.squeeze(), "in some calls only"),
    (lambda x: x + ones(20, 2), r"table\[: x\.shape\[1\]\]"),
    (lambda x: bl.zeros(x.shape[0] - 2), "may be negative"),
    (lambda x: bl.zeros(B), "the size of no argument's axis"),
    (lambda x: bl.all_reduce(x), "may differ between them"),
]


@pytest.mark.parametrize("fn, message", NEED_ONE_NUMBER)
def test_what_needs_one_number_is_an_error_at_its_line(fn, message):
    lines, first = inspect.getsourcelines(fn)
    line = first + next((at for at, text in enumerate(lines) if "# here" in text), 0)
    with pytest.raises(bl.CompileError, match=message) as refusal:
        along_time(fn)(ones(5, 2))
    assert f"{__file__}:{line}:" in str(refusal.value)
    assert isinstance(refusal.value, VaryingSizeError)  # so that a caller can fix the size instead


def test_what_depends_on_the_size_is_checked_in_each_call(target):
    third = along_time(lambda x: x[2], target)
    assert third(ones(3)).tolist() == 1
    with pytest.raises(IndexError):
        third(ones(2)).tolist()
    small = along_time(lambda x: x.astype(bl.int8) + 10 * x.shape[0], target)
    assert small(ones(12)).tolist() == [121] * 12
    with pytest.raises(OverflowError, match="130 is no value"):
        small(ones(13))
    norm = along_time(lambda x: bl.nn.batch_norm(x, ones(2), ones(2), training=True), target)
    with pytest.raises(IndexError, match="one value per channel"):
        norm(ones(1, 2))[2].tolist()


@pytest.mark.parametrize(
    "axes, message",
    [
        ([0], "a dict of arguments"),
        ({0: T}, "a Dim for each axis of x"),
        ({0: {0: "t"}}, "a Dim for each axis of x"),
        ({5: {0: T}}, "no such argument"),
        ({0: {0: T}, "x": {1: B}}, "names argument x twice"),
        ({"mode": {0: T}}, "is static"),
        ({0: {2: T}}, "names axis 2 of argument x"),
        ({0: {1: T, -1: B}}, "both {t} and {b}"),
        ({0: {"ids": {0: T}}}, r"x\['ids'\], but the argument has no such part"),
        ({0: {0: T, 1: bl.Dim("t", max=3)}}, "two dims are named 't'"),
        ({0: {0: T * B}}, "no argument tells the value"),
    ],
)
def test_bad_declarations(axes, message):
    with pytest.raises((TypeError, ValueError, bl.Error), match=message):
        fn = bl.jit(lambda x, mode: x, target="numpy", static_argnums=1, dynamic_axes=axes)
        fn(ones(2, 2), "train")
