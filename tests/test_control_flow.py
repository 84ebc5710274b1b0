"""`cond`, `switch`, `while_loop` and `fori_loop`, against plain Python and against JAX."""

import signal

import numpy as np
import pytest

import backlit as bl
from backlit.dialects.types import bytes_of
from backlit.runtime.targets import open_device


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run(fn, target, *args, **options):
    """In an arena full of NaN."""
    executable = bl.jit(fn, target=target, **options).compile(*args)
    executable.fill_arena()
    return executable(*args)


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(bl.tree.leaves(actual), bl.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=tolerance, atol=tolerance)


def test_only_the_taken_branch_runs(target):
    def pick(index, x, at):
        branches = [lambda x: {"y": x[at] + x}, lambda x: {"y": x}, lambda x: {"y": x * x.sum()}]
        return bl.switch(index, branches, x)["y"], bl.cond(at < 5, lambda: x[at], lambda: 0.0)

    x, fn = normal(5), bl.jit(pick, target=target)
    for index, at, y in [
        (0, 2, x[2] + x),
        (-7, 1, x[1] + x),
        (1, 99, x),
        (1 << 40, 99, x * x.sum()),
    ]:
        assert_close(fn(index, x, at), (y, x[at] if at < 5 else 0))
    with pytest.raises(IndexError, match=r"test_control_flow\.py"):
        np.asarray(fn(0, x, 99)[0])


def collatz(n, x):
    """Its carries are a scalar, one that needs two buffers, and two that change places."""

    def step(carry):
        n, steps, h, a, b = carry
        n = bl.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
        return n, steps + 1, bl.roll(h, 1) + 1, b, a

    return bl.while_loop(lambda carry: carry[0] != 1, step, (n, 0, x, x, -x))


def test_a_while_loop_takes_the_steps_that_its_data_asks_for(target):
    x = normal(7)
    executable = bl.jit(collatz, target=target).compile(np.int32(1), x)
    for n, steps in [(1, 0), (2, 1), (6, 8), (27, 111)]:
        executable.fill_arena()
        sign = (-1) ** steps
        expected = 1, steps, np.roll(x, steps) + steps, sign * x, -sign * x
        assert_close(executable(np.int32(n), x), expected)


def test_eagerly_they_run_at_once():
    assert_close(collatz(np.int32(6), normal(3))[:2], (1, 8))
    assert_close(bl.fori_loop(2, 5, lambda i, x: x + i, 0.5), 9.5)
    assert_close(bl.grad(lambda x: bl.cond(x > 0, bl.square, bl.negative, x))(np.float32(3)), 6)


def test_fori_loop_is_a_scan_if_its_bounds_are_fixed(target):
    x, add = normal(6, 3), lambda x: lambda i, total: total + i * x[i]
    fixed = bl.jit(lambda x: bl.fori_loop(1, 4, add(x), bl.zeros(3)), target=target).compile(x)
    traced = bl.jit(lambda x, a, b: bl.fori_loop(a, b, add(x), bl.zeros(3)), target=target)
    assert "ten.scan 3" in fixed.ir("ten") and "ten.while" not in fixed.ir("ten")
    assert_close(fixed(x), np.arange(1, 4) @ x[1:4])
    assert_close(traced(x, 2, 6), np.arange(2, 6) @ x[2:6])
    assert_close(traced(x, 9, 2), np.zeros(3))


def test_passing_max_steps_raises_with_the_line(target):
    def halve(x):
        return bl.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=3)

    fn, line = bl.jit(halve, target=target), halve.__code__.co_firstlineno + 1
    assert_close(fn(np.float32(8)), 1)
    with pytest.raises(bl.Error, match=rf"test_control_flow.py:{line}:.*max_steps=3"):
        np.asarray(fn(np.float32(9)))


def test_a_failed_check_ends_a_loop_that_would_not_end(target):
    find = lambda x: bl.while_loop(lambda i: x[i] >= 0, lambda i: i + 1, 0)
    with pytest.raises(IndexError, match="out of range"):
        np.asarray(run(find, target, np.ones(4, np.float32)))


def test_only_harmless_work_leaves_a_loop(compiled_target):
    def fn(x, w, at, n):
        return bl.fori_loop(0, n, lambda i, h: h @ (w @ w) + w[at], x)

    x, w = normal(4), normal(4, 4) / 2
    executable = bl.jit(fn, target=compiled_target).compile(x, w, 0, 0)
    before, inside = executable.ir("ten").split("ten.while")
    assert "ten.contract" in before and "ten.gather" not in before and "ten.gather" in inside
    assert_close(executable(x, w, 99, 0), x)
    assert_close(executable(x, w, 1, 2), (x @ w @ w + w[1]) @ w @ w + w[1])


def nested(lax, xp, checkpoint, while_loop):
    """Each kind of control flow inside the others. It takes the module that it is written with."""

    def loss(w, x, n):
        def refine(h):
            step = lambda c: (c[0] + 1, lax.cond(c[0] % 2 == 0, layer, xp.sin, c[1]))
            return while_loop(lambda c: c[0] < n, step, (0, h))[1]

        layer = lambda h: xp.tanh(h @ w) * h.sum()
        branches = [lambda h: 2 * h, refine, checkpoint(lambda h: layer(layer(h)))]

        def step(h, pair):
            h = lax.switch(pair[0], branches, h + pair[1])
            return h, h

        return (lax.scan(step, x[0], (xp.asarray([1, 0, 2, 1]), x))[1] ** 2).sum()

    return loss


def derivatives(grad, loss):
    first = grad(loss, (0, 1))
    return lambda w, x, n: (first(w, x, n), grad(lambda w: (first(w, x, n)[0] ** 2).sum())(w))


@pytest.fixture(scope="module")
def by_jax():
    jax = pytest.importorskip("jax")

    def masked(cond, body, init):  # JAX has no gradient of a while
        step = lambda c, _: (jax.lax.cond(cond(c), body, lambda c: c, c), None)
        return jax.lax.scan(step, init, length=5)[0]

    return jax.jit(derivatives(jax.grad, nested(jax.lax, jax.numpy, jax.checkpoint, masked)))


def test_nested_gradients_of_two_orders_agree_with_jax(target, by_jax):
    bounded = lambda *parts: bl.while_loop(*parts, max_steps=5)
    fn = derivatives(bl.grad, nested(bl, bl, bl.checkpoint, bounded))
    w, x = normal(3, 3) / 2, normal(4, 3, seed=1) / 2
    executable = bl.jit(fn, target=target).compile(w, x, np.int32(0))
    for n in np.array([0, 3, 5], np.int32):
        executable.fill_arena()
        assert_close(executable(w, x, n), by_jax(w, x, n), 1e-4)


def decode(w, cache, n):
    def step(carry):
        i, h, cache = carry
        for layer in range(2):
            cache = cache.at[layer, :, i].set(h @ w)
            h = bl.tanh(h + cache[layer].sum(axis=1))
        swap = lambda c: c.at[0, :, i].set(c[1, :, 0] + 1).at[1, :, 0].set(c[0, :, i])
        return i + 1, h, bl.cond(i % 3 == 2, swap, lambda cache: cache, cache)

    return bl.while_loop(lambda carry: carry[0] < n, step, (0, bl.ones((2, 8)), cache))[1:]


def decode_by_scan(w, cache, n):
    def step(i, carry):
        def layer(h, own):
            own = own.at[:, i].set(h @ w)
            return bl.tanh(h + own.sum(axis=1)), own

        return bl.scan(layer, *carry)

    return bl.fori_loop(0, n, step, (bl.ones((2, 8)), cache))


@pytest.mark.parametrize("fn", [decode, decode_by_scan])
def test_a_cache_is_updated_in_place_in_loops_and_branches(compiled_target, fn):
    w, cache = normal(8, 8) / 4, np.zeros((2, 2, 128, 8), np.float32)
    executable = bl.jit(fn, target=compiled_target, donate_argnums=1).compile(w, cache, 0)
    assert executable.stats.arena_bytes < cache.nbytes / 4
    copies = [op for op in executable.module("host").walk() if op.name == "host.copy"]
    assert all(bytes_of(op.source) < cache.nbytes / 4 for op in copies)
    assert_close(executable(w, cache, 7), run(fn, "numpy", w, cache, 7))


def test_a_skipped_update_of_donated_weights_copies_nothing():
    def step(params, grads):
        update = lambda: bl.tree.map(lambda p, g: p - 0.1 * g, params, grads)
        return bl.cond(bl.isfinite(sum(map(bl.sum, grads))), update, lambda: params)

    params, grads = [normal(100), normal(50, 2)], [normal(100, seed=1), normal(50, 2, seed=1)]
    executable = bl.jit(step, target="cpu", donate_argnums=0).compile(params, grads)
    assert executable.stats.copies == 0 and executable.stats.arena_bytes <= 256
    assert_close(executable(params, grads), [p - 0.1 * g for p, g in zip(params, grads)])
    assert_close(executable(params, [grads[0], np.inf * grads[1]]), params)


def test_branches_share_the_arena_and_count_once():
    branch = lambda f: lambda x: (f(x @ x) @ x) @ x
    fn = lambda p, x: bl.cond(p, branch(bl.tanh), branch(bl.sin), x)
    x = normal(64, 64)
    both, one = (
        bl.jit(f, target="cpu").compile(True, x) for f in (fn, lambda p, x: branch(bl.sin)(x))
    )
    assert both.stats.arena_bytes <= one.stats.arena_bytes + 64
    assert (both.stats.flops, both.stats.launches) == (one.stats.flops, one.stats.launches)


def test_a_profile_counts_the_launches_that_ran(compiled_target, tmp_path):
    x = normal(7)
    executable = bl.jit(collatz, target=compiled_target).compile(np.int32(1), x)
    counts = {kernel.launches for kernel in executable.profile(np.int32(6), x)}
    assert {2, 6, 8} <= counts  # the odd steps, the even ones, and all
    executable.report(tmp_path / "report.html")
    assert "host.while" in (tmp_path / "report.html").read_text()


def deep(w, h):
    for _ in range(12):
        h = bl.tanh(h @ w)
    return h


BUDGETED = {
    "cond": lambda w, x, n: bl.cond(n > 0, deep, lambda w, x: x @ w, w, x).sum(),
    "while": lambda w, x, n: bl.fori_loop(0, n, lambda i, h: bl.tanh(h @ w), x, max_steps=64).sum(),
}


@pytest.mark.parametrize("name", BUDGETED)
def test_gradients_fit_a_budget(name):
    fn, w, x = bl.value_and_grad(BUDGETED[name]), normal(16, 16) / 4, normal(256, 16)
    free = bl.jit(fn, target="cpu").compile(w, x, 0)
    budget = free.stats.arena_bytes * 6 // 10
    lean = bl.jit(fn, target="cpu", memory_budget=budget).compile(w, x, 0)
    assert lean.stats.arena_bytes <= budget and lean.stats.recomputed_flops
    for n in (0, 11, 64):
        lean.fill_arena()
        assert_close(lean(w, x, n), run(fn, "numpy", w, x, n), 1e-3)
    if name == "while":
        with pytest.raises(bl.Error, match="max_steps=64"):
            lean(w, x, 65)


@pytest.mark.parametrize("level", ["grad", "ten", "kern", "host", "simd"])
def test_every_level_parses_and_runs(level):
    fn = bl.grad(
        lambda x, n: bl.fori_loop(
            0, n, lambda i, h: bl.cond(i > 0, bl.sin, bl.flip, h), x, max_steps=4
        ).sum()
    )
    x, n = normal(4), np.int32(3)
    text = bl.jit(fn, target="cpu").compile(x, n).ir(level)
    assert_close(bl.compile(text, target="cpu")(x, n), np.cos(np.sin(x)) * np.cos(x))


def test_ctrl_c_stops_a_loop_that_never_ends():
    def interrupt(*_):
        raise KeyboardInterrupt

    count = lambda end: bl.while_loop(lambda i: i != end, lambda i: i + 2, 0)
    executable = bl.jit(count, target="cpu").compile(0)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            executable(1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert executable(8) == 8


def test_a_long_scan_keeps_its_counter_on_the_device(cuda_target, monkeypatch):
    monkeypatch.setattr("backlit.runtime.cuda.nodes.MOST_UNROLLED", 8)

    def loss(xs):
        inner = lambda h, row: bl.scan(
            lambda h, x: (bl.sin(bl.flip(h) + x), h), h, row, reverse=True
        )
        return (bl.scan(inner, xs[0, 0], xs)[1] ** 2).sum()

    for shape in [(5, 9, 3), (9, 2, 3)]:
        xs = normal(*shape)
        executable = bl.jit(bl.grad(loss), target=cuda_target).compile(xs)
        assert executable.program._executor._conditionals
        assert_close(executable(xs), run(bl.grad(loss), "numpy", xs))


def test_without_conditional_nodes_the_host_follows_the_conditions(monkeypatch):
    x = normal(7)
    run(collatz, "cuda-sim", np.int32(1), x)  # the device keeps the kernels that steer
    monkeypatch.setattr(open_device("cuda-sim").driver, "has_conditionals", False)
    assert_close(run(collatz, "cuda-sim", np.int32(6), x), collatz(np.int32(6), x))


def test_an_exchange_needs_a_condition_that_all_ranks_share():
    x, compile = normal(3), lambda fn: bl.jit(fn, target="numpy").compile(x)
    grow = lambda x: 2 * bl.all_reduce(x)
    agreed = lambda x: bl.all_reduce(x.max(), "max") < 9
    for fn in [
        lambda x: bl.cond(x[0] > 0, grow, lambda x: x, x),
        lambda x: bl.while_loop(lambda x: x.max() < 9, grow, x),
        lambda x: bl.cond(bl.cond(x[0] > 0, lambda: True, lambda: False), grow, bl.sin, x),
    ]:
        with pytest.raises(bl.CompileError, match=r"(?s)may differ.*all_reduce\(condition"):
            compile(fn)
    assert compile(lambda x: bl.while_loop(agreed, grow, x))(x).max() >= 9
    compile(bl.grad(lambda x: bl.while_loop(agreed, grow, x, max_steps=9).sum()))


REFUSED = {
    r"cond's result\['a'\] is tensor<f32> in if_true, but tensor<3xf32> in if_false": (
        lambda x: bl.cond(x[0] > 0, lambda: {"a": x[0]}, lambda: {"a": x})
    ),
    r"is tensor<3xi32> in branch 1, but tensor<3xf32> in branch 0": (
        lambda x: bl.switch(1, [lambda: x, lambda: bl.astype(x, bl.int32)])
    ),
    r"the result of if_true\[1\] is missing": lambda x: bl.cond(True, lambda: [x], lambda: [x, x]),
    r"predicate is tensor<3xi1>, not a scalar": lambda x: bl.cond(x > 0, bl.sin, bl.cos, x),
    r"needs a function for if_false": lambda x: bl.cond(True, bl.sin, x, x),
    r"index is tensor<f32>, not an integer": lambda x: bl.switch(x[0], [bl.sin], x),
    r"while_loop's carry is tensor<3xf32>, but becomes": lambda x: bl.while_loop(bl.any, bl.sum, x),
    r"fori_loop's carry\[0\] is": lambda x: bl.fori_loop(0, 2, lambda i, c: [c[0][1:]], [x]),
    r"max_steps is -1": lambda x: bl.while_loop(bl.any, bl.sin, x, max_steps=-1),
    r"needs a bound on its steps": bl.grad(lambda x: bl.while_loop(bl.any, bl.sin, x).sum()),
    r"(?s)needs a truth value.*bl.cond.*bl.while_loop": lambda x: x if x[0] > 0 else -x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_at_the_users_line(message):
    with pytest.raises(bl.CompileError, match=message) as caught:
        bl.jit(REFUSED[message], target="numpy")(normal(3))
    assert "test_control_flow.py" in str(caught.value)
