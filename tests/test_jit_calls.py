"""Calling compiled functions: signatures, donation, ownership of results, and errors."""

import collections
import copy
import pickle
import threading

import numpy as np
import pytest
import torch

import backlit as bl

Pair = collections.namedtuple("Pair", "left right")
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_trees_numbers_and_any_layout_share_one_compile(target):
    traces = []

    @bl.jit(target=target)
    def f(tree, scale, *, shift):
        traces.append(1)
        return {"out": Pair(tree["x"] * scale + shift, None), "same": [tree["x"]]}

    unaligned = np.zeros(13, np.float32)[1:].reshape(3, 4)
    unaligned[...] = X
    layouts = [X, np.asfortranarray(X), X.astype(">f4"), unaligned, X[::-1].copy()[::-1]]
    layouts.append(torch.tensor(-1j * X, dtype=torch.complex64).conj().imag)
    for n, x in enumerate([*layouts, bl.device_put(X, target), bl.device_put(X), torch.tensor(X)]):
        result = f({"x": x, "none": None}, n + 0.5, shift=n)
        assert np.array_equal(result["out"].left, X * (n + 0.5) + n)
        assert np.array_equal(result["same"][0], X) and result["out"].right is None
    assert len(traces) == 1


def test_static_arguments_go_by_type_and_value_also_as_keywords():
    f = bl.jit(lambda x, unused=0, n=1: x[: int(n)] * n, static_argnums=-1, target="numpy")
    ints = np.arange(1, 4)
    assert f(ints, 0, 2).tolist() == f(ints, n=2).tolist() == [2, 4]
    assert f(ints, n=2).dtype == np.int64 != f(ints, n=2.0).dtype
    scale = bl.jit(lambda by: bl.asarray(np.float32(1)) * by[0], static_argnums=0, target="numpy")
    assert [np.signbit(float(scale((zero,)))) for zero in (0.0, -0.0)] == [False, True]
    with pytest.raises(TypeError, match="static argument n must be hashable"):
        f(ints, n=[2])


@bl.jit(target="numpy")
def increment(x):
    return x + 1


class Model:
    def __init__(self, factor):
        self.factor, self.scaled = factor, bl.jit(self.scale, target="cpu")

    def scale(self, x):
        return x * self.factor

    method = bl.jit(scale, static_argnums=0, target="numpy")


def test_jitted_functions_can_be_methods_and_be_copied():
    model = Model(2)
    assert np.array_equal(model.method(X), model.scaled(X))
    assert model.method.compile(X).stats.kernels == 0
    twin = copy.deepcopy(model)
    twin.factor = 3
    assert np.array_equal(twin.scaled(X), X * 3)
    assert pickle.loads(pickle.dumps(increment)) is increment


def test_an_executable_checks_its_arguments():
    f = bl.jit(lambda p, n: p["w"] * n, static_argnums=1, target="numpy")
    executable = f.compile({"w": X}, 2)
    assert np.array_equal(executable({"w": X}, 2), X * 2)
    wrong = {
        r"p\['w'\] is float32\[4, 3\], but .* for float32\[3, 4\]": ({"w": X.T}, 2),
        r"p\['w'\] is missing": ({"v": X}, 2),
        "static argument n was 2, and is now 3": ({"w": X}, 3),
    }
    for message, args in wrong.items():
        with pytest.raises(TypeError, match=message):
            executable(*args)


def test_bad_options_and_arguments_say_what_to_do():
    identity = lambda x: x
    with pytest.raises(bl.Error, match="unknown target 'gpu'"):
        bl.jit(identity, target="gpu")
    with pytest.raises(ValueError, match="no such argument"):
        bl.jit(identity, donate_argnums=1)
    with pytest.raises(ValueError, match="both static and donated"):
        bl.jit(identity, donate_argnums=0, static_argnums=0)
    with pytest.raises(TypeError, match=r"(?s)test_jit_calls.py:\d+.*x\[1\]: it is a str.*static_"):
        bl.jit(identity)([X, "mode"])
    with pytest.raises(bl.Error, match="complex64"):
        bl.jit(identity)(X.astype(np.complex64))
    with pytest.raises(OverflowError, match="does not fit in int64"):
        bl.jit(identity, target="numpy")(1 << 63)


def test_a_function_that_keeps_compiling_warns_once():
    f = bl.jit(lambda fixed, batch: batch["x"] + 1, target="numpy")
    with pytest.warns(RuntimeWarning, match=r"batch\['x'\] was float64\[6\]") as caught:
        for n in range(20):
            f(X, {"x": np.ones(n)})
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.fixture(scope="module")
def update(target):
    return bl.jit(lambda w, g: w + bl.flip(g), donate_argnums=0, target=target)


def test_a_donated_array_gives_its_memory_to_the_result(update, target):
    w = bl.device_put(X, target)
    address = w.buffer.address
    new = update(w, X)
    assert np.array_equal(new, X + np.flip(X))
    assert target == "numpy" or new.buffer.address == address
    with pytest.raises(RuntimeError, match="was donated"):
        np.asarray(w)
    with pytest.raises(RuntimeError, match=r"(?s)was donated.*intact"):
        update(new, w)
    assert not new.is_deleted()


def test_donation_never_writes_what_the_caller_can_still_see(update, target):
    mine, tensor, exported, twice = X.copy(), torch.tensor(X), *bl.device_put([X, X], target)
    view = np.asarray(exported)
    for args in ((mine, X), (tensor, X), (exported, X), (twice, twice)):
        assert np.array_equal(update(*args), X + np.flip(X))
    assert all(np.array_equal(each, X) for each in (mine, tensor.numpy(), view))


def test_results_belong_to_the_caller(update, target):
    results = [update(X, X * n) for n in range(4)]
    views = [np.asarray(update(X, X * n)) for n in range(4)]
    for n, (result, view) in enumerate(zip(results, views)):
        assert np.array_equal(result, X + np.flip(X) * n) and np.array_equal(result, view)


def test_donated_arrays_may_flip_transpose_and_swap(target):
    f = lambda a, b, c, d: (a + bl.flip(a), b.T, d, c)
    arrays = np.random.default_rng(0).random((4, *[1024 if target == "cpu" else 65] * 2), "f4")
    a, b, c, d = arrays
    results = bl.jit(f, donate_argnums=range(4), target=target)(*bl.device_put([*arrays], target))
    assert np.array_equal(results, [a + np.flip(a), b.T, d, c])


def test_threads_may_share_a_function(update):
    outcomes = []

    def work(n):
        outcomes.extend(np.array_equal(update(X, X * n), X + np.flip(X) * n) for _ in range(20))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 80


def test_a_failed_check_names_its_line_and_the_fate_of_donations(target):
    def take(x, i):
        return x + x[i]

    f, x = bl.jit(take, donate_argnums=0, target=target), bl.device_put(X, target)
    with pytest.raises(IndexError, match=f"py:{take.__code__.co_firstlineno + 1}:") as caught:
        np.asarray(f(x, np.int32(3)))
    assert ("intact" in caught.value.__notes__[0]) != x.is_deleted()
    assert np.array_equal(f(X, np.int32(-1)), X + X[-1])


def test_check_nans_names_the_line_that_made_the_first(target):
    def loss(x):
        shifted = x - 1
        logs = bl.log(shifted)
        return logs * 2

    f = bl.jit(loss, check_nans=True, donate_argnums=0, target=target)
    x = bl.device_put(X, target)
    with pytest.raises(FloatingPointError, match=f"py:{loss.__code__.co_firstlineno + 2}:"):
        f(x)
    assert np.array_equal(x, X)
    with pytest.raises(FloatingPointError, match="argument x"):
        f(X * np.nan)
    assert np.isfinite(np.asarray(f(X + 2))).all()


def test_arguments_are_static_or_donated_by_name():
    def head(n, x, *, negate=False):
        return -x[:n] if negate else x[:n]

    f = bl.jit(head, target="numpy", static_argnames=("n", "negate"), donate_argnames="x")
    x = bl.device_put(X, "numpy")
    assert np.array_equal(f(2, x, negate=True), -X[:2])
    with pytest.raises(RuntimeError, match="donated"):
        np.asarray(x)
    assert np.array_equal(f(x=X, n=1), X[:1])
    with pytest.raises(ValueError, match="static_argnames has 'm'"):
        bl.jit(head, static_argnames="m")
    with pytest.raises(ValueError, match="argument x cannot be both"):
        bl.jit(head, static_argnames="x", donate_argnums=1)

    executable = f.compile(2, X, negate=True)
    assert np.array_equal(executable(X), executable(2, X, negate=True))


NARROWINGS = {
    "an operand": lambda x, n: x + n,
    "a computed number": lambda x, n: x + (2 * n - n),
    "a branch": lambda x, n: bl.where(x > 1, x, n),
    "an update": lambda x, n: x.at[0].set(n),
    "a filling": lambda x, n: bl.full_like(x, n),
    "in a loop": lambda x, n: bl.scan(lambda c, _: (c + n, None), x, length=1)[0],
    "a first carry": lambda x, n: bl.scan(lambda c, x: (c + x, None), n, x)[0],
}


@pytest.mark.parametrize("name", NARROWINGS)
def test_a_number_that_its_array_cannot_hold_is_refused(name):
    function, x = NARROWINGS[name], np.int8([0, 0])
    jitted = bl.jit(function, target="numpy", donate_argnums=0)
    for call in (jitted, jitted.compile(x, 0)):
        for n in (127, -128):
            assert np.asarray(call(x, n)).flat[0] == n
        for n in (128, -129):
            with pytest.raises(OverflowError, match=rf"calls.py:\d+.* {n} is no value") as caught:
                call(x, n)
            assert "intact" in caught.value.__notes__[0]


@pytest.mark.parametrize("base", [10, np.int32([10])])
def test_a_negative_power_of_an_integer_is_refused_as_a_literal_one_is(base):
    power = bl.jit(lambda base, n: base**-n, target="numpy")
    assert power(base, -3).item() == 1000 and power(10.0, 3).item() == pytest.approx(1e-3)
    with pytest.raises(OverflowError, match=r"calls.py:\d+.* integers to the power -3"):
        power(base, 3)


def test_numbers_keep_their_values_in_comparisons_bounds_and_seeds(target):
    def function(x, n):
        return x < n, bl.clip(x, -n, n), bl.random.key(-n)

    below, clipped, key = bl.jit(function, target=target)(np.uint8([0, 255]), 300)
    assert (below.tolist(), clipped.tolist()) == ([True, True], [0, 255])
    assert key.tolist() == [2**32 - 1, 2**32 - 300]


def test_the_options_of_jit_hold_under_a_transformation_outside_jit(compiled_target):
    def loss(w):
        return bl.sum(bl.tanh(w @ w) @ w)

    w = np.random.default_rng(0).normal(size=(5, 5))
    named = bl.jit(loss, target=compiled_target)
    for found in (bl.grad(named)(w), bl.grad(lambda w: named(w))(w), bl.vjp(named, w)[1](1.0)[0]):
        assert found.device == compiled_target
        np.testing.assert_allclose(found, bl.grad(loss)(w), atol=1e-12)
    tight = bl.jit(loss, target=compiled_target, memory_budget=1)
    with pytest.raises(bl.BudgetError):
        bl.grad(tight)(w)
    with pytest.raises(bl.CompileError, match=r"functions jitted with .* and .*memory_budget"):
        bl.grad(lambda w: named(w) + tight(w))(w)
    with pytest.raises(FloatingPointError, match=r"'ten.log' made the first NaN"):
        bl.value_and_grad(bl.jit(bl.log, target=compiled_target, check_nans=True))(-1.0)
