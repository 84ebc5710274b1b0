"""A program with varying sizes gives, at each size, what the static program gives."""

import contextlib
import random

import numpy as np
import pytest
import size_cases
from array_cases import GROUPS
from gradient_cases import CASES as GRADIENT_CASES
from loop_cases import LOSSES
from staging import assert_trees_close

import backlit as bl

HEADROOM = 3
"""How far each bound lies above the size at which its case is written."""
NEED_FIXED_SIZES = {
    "cut": "a fixed number is needed",  # `unstack` has a result for each slice
    "all_reduce": "may differ between them",
    "all_gather": "may differ between them",
    "reduce_scatter": "may differ between them",
    "all_reduce_max": "may differ between them",
}
# Rows of 6 fit only some sizes together, and a convolution's window is fixed.
FREE_EXTENTS = {"reshape": {4: 1}, "nn_conv2d": {5: 1}}
COSTLY = {"recurrent_layers", "resizing", "pooling", "convolutions", "transposed_convolutions"}


def is_float(x):
    return bl.isdtype(bl.asarray(x).dtype, "real floating")


def total(results):
    """A loss in which every element has a weight of its own."""
    floats = [bl.asarray(y) for y in bl.tree.leaves(results) if is_float(y)]
    weights = [bl.cos(bl.arange(y.size, dtype=bl.float64)).reshape(y.shape) for y in floats]
    return sum(((bl.sin(y) * w).sum() for y, w in zip(floats, weights)), 0.0)


def with_gradients(fn, order=1):
    def extended(*xs):
        wrt = tuple(at for at, x in enumerate(xs) if is_float(x))
        return fn(*xs), bl.grad(lambda *xs: total(fn(*xs)), wrt)(*xs)

    return with_gradients(extended, order - 1) if order else fn


def loop_case(fn, params, xs):
    return with_gradients(lambda xs, *ws: fn(dict(zip(params, ws)), xs)), (xs, *params.values())


def all_cases():
    for group, cases in GROUPS.items():
        for name, (fn, *inputs) in cases.items():
            yield f"{group}: {name}", (lambda *xs, fn=fn: fn(bl, *xs), inputs)
    for name, case in GRADIENT_CASES.items():
        yield f"gradient: {name}", (with_gradients(case.ours), case.inputs)
        yield f"second gradient: {name}", (with_gradients(case.ours, 2), case.inputs)
    for name, case in LOSSES.items():
        yield f"loop: {name}", loop_case(*case)


TABLES = dict(all_cases())


def resized(inputs, sizes):
    """The inputs with other extents. Where one grows its elements repeat, a little changed."""
    arrays = [np.resize(x, [sizes.get(n, n) for n in x.shape]) for x in inputs]
    noise = lambda x: np.linspace(1, 1.01, x.size, dtype=x.dtype).reshape(x.shape)
    return [np.asarray(x * noise(x)) if x.dtype.kind == "f" else x for x in arrays]


def static(fn, inputs, sizes):
    return bl.jit(fn, target="numpy")(*resized(inputs, sizes))


def free_extents(fn, inputs):
    """The extents for which the static program takes other sizes, each with the least of those."""
    found = {}
    for n in {n for x in inputs for n in x.shape if n > 1}:
        with contextlib.suppress(bl.CompileError, IndexError):
            static(fn, inputs, {n: n + HEADROOM})
            found[n] = n
            static(fn, inputs, {n: 2}), static(fn, inputs, {n: 1})
            found[n] = 1
    return found


def check(fn, inputs, least, target, calls):
    dims = {n: bl.Dim(f"n{n}", min=low, max=n + HEADROOM) for n, low in least.items()}
    axes = [{axis: dims[n] for axis, n in enumerate(x.shape) if n in dims} for x in inputs]
    varying = bl.jit(fn, target=target, dynamic_axes=dict(enumerate(axes)))
    executable = varying.compile(*inputs)
    tolerance = 1e-9 if all(x.dtype != np.float32 for x in inputs) and target == "numpy" else 2e-5
    for sizes in calls:
        executable.fill_arena()
        assert_trees_close(
            executable(*resized(inputs, sizes)), static(fn, inputs, sizes), tolerance
        )


def check_table(name, target):
    fn, inputs = TABLES[name]
    short_name = name.partition(": ")[2]
    least = FREE_EXTENTS.get(short_name) or free_extents(fn, inputs)
    if reason := NEED_FIXED_SIZES.get(short_name):
        with pytest.raises(bl.CompileError, match=reason):
            check(fn, inputs, least, target, [])
    else:
        check(fn, inputs, least, target, [least, {}, {n: n + HEADROOM for n in least}])


def sampled(names, count):
    """All of them as slow tests, but for a seeded sample."""
    quick = random.Random(count).sample(sorted(set(names) - COSTLY), count)
    return [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", sampled(TABLES, 20))
def test_the_tables_of_cases_interpreted(name):
    check_table(name, "numpy")


@pytest.mark.parametrize("name", sampled(TABLES, 2))
def test_the_tables_of_cases_compiled(name, compiled_target):
    check_table(name, compiled_target)


def check_case(name, target):
    fn, inputs = size_cases.CASES[name]
    calls = [{4: 1, 6: 1}, {4: 7, 6: 2}, {}, {4: 3, 6: 9}]
    check(with_gradients(fn), inputs, {4: 1, 6: 1}, target, calls)


@pytest.mark.parametrize("name", sampled(size_cases.CASES, 18))
def test_programs_that_use_their_sizes_interpreted(name):
    check_case(name, "numpy")


@pytest.mark.parametrize("name", sampled(size_cases.CASES, 1))
def test_programs_that_use_their_sizes_compiled(name, compiled_target):
    check_case(name, compiled_target)


def test_a_length_of_zero(target):
    def fn(x):
        ends = x[1:] * x[:-1], x[-2:], x[::2], x.at[:1].set(5), x[: x.shape[0] - 1]
        return *ends, x.sum(0), x.T @ x, x.cumsum(0), bl.scan(lambda c, y: (c + y, c), x.sum(0), x)

    check(with_gradients(fn), [np.ones((2, 3))], {2: 0}, target, [{2: n} for n in (0, 1, 5)])


@pytest.mark.parametrize("least", [0, 1, 4])
def test_slices_are_clipped_as_python_clips_them(least):
    ends = [None, 0, 2, -1, -3, 7, lambda t: t - 2, lambda t: t // 2, lambda t: 1 - t]
    keys = [(a, b, step) for a in ends for b in ends for step in (1, 2, -1, -3)]
    keys = random.Random(least).sample(keys, 40)
    at = lambda key, t: slice(*(n(t) if callable(n) else n for n in key))
    t = bl.Dim("t", min=least, max=9)
    fn = bl.jit(lambda x: [x[at(key, t)] for key in keys], target="numpy", dynamic_axes={0: {0: t}})
    for x in map(np.arange, range(least, 10)):
        assert [y.tolist() for y in fn(x)] == [x[at(key, len(x))].tolist() for key in keys]
