"""`ragged_dot` and its gradients beside a dense product with a mask of the routing."""

import numpy as np
import pytest
from staging import normal

import backlit as bl


def routing(sizes, rows):
    """[m, g]: whether a row is in a group."""
    ends = np.array(
        [sum(max(int(n), 0) for n in sizes[: at + 1]) for at in range(len(sizes))], float
    )
    return np.diff(np.arange(rows)[:, None] < ends, prepend=False).astype(float)


def reference(x, w, dy, sizes):
    x, w, dy = (each.astype(float) for each in (x, w, dy))
    mask = routing(sizes, len(x)).T[:, :, None]
    return ((mask * x) @ w).sum(0), ((mask * dy) @ w.mT).sum(0), (mask * x).mT @ dy


def with_gradients(x, w, dy, sizes, **options):
    y, pull_back = bl.vjp(lambda x, w: bl.ragged_dot(x, w, sizes, **options), x, w)
    return y, *pull_back(dy)


def routings(rows, groups):
    rng = np.random.default_rng(rows)
    even = rng.multinomial(rows, np.ones(groups) / groups)
    lone, bad = (
        np.eye(groups, dtype=int)[-1] * rows,
        np.resize([-5, 3, 2**63 - 1, 2**63 - 1], groups),
    )
    return [even, even // 2, lone, 0 * even, bad, 2 * even]


def check(target, m, k, n, g, dtype="float32", tolerance=2e-6, fn=with_gradients):
    x, w, dy = (
        normal(*shape, seed=seed).astype(dtype)
        for seed, shape in enumerate([(m, k), (g, k, n), (m, n)])
    )
    run = bl.jit(fn, target=target)
    for sizes in routings(m, g):
        for actual, wanted in zip(run(x, w, dy, sizes), reference(x, w, dy, sizes), strict=True):
            assert actual.dtype == x.dtype
            scale = tolerance * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(
                np.asarray(actual, float), wanted, 0, scale, err_msg=str(sizes)
            )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("m", "k", "n", "g"),
    [
        (70, 21, 35, 4),
        (3, 9, 10, 5),  # few rows, which are multiplied one by one
        (9, 4, 1, 1),
        slow(1, 5, 6, 3),
        slow(9, 1, 6, 3),
        slow(9, 4, 6, 1),
        slow(0, 4, 6, 3),
        slow(9, 0, 6, 3),
        slow(600, 32, 16, 2),
        slow(1500, 40, 200, 7),
        slow(50, 700, 90, 3),
        slow(40, 1400, 50, 3),
    ],
)
def test_any_routing_gives_the_masked_product(target, m, k, n, g):
    check(target, m, k, n, g)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(bl.bfloat16, 2**-8), slow("float16", 2**-10), slow("float64", 1e-14)]
)
def test_weights_that_are_stored_transposed(target, dtype, tolerance):
    """As in PyTorch's models. The gradient is then written transposed too."""

    x, w, dy = (normal(*s, seed=len(s)).astype(dtype) for s in [(50, 24), (3, 24, 40), (50, 40)])

    def run(x, v, dy, sizes):
        y, pull_back = bl.vjp(lambda x, v: bl.ragged_dot(x, v.mT, sizes), x, v)
        return y, *pull_back(dy)

    sizes = np.uint8([19, 0, 27])
    y, dx, dv = bl.jit(run, target=target)(x, w.mT.copy(), dy, sizes)
    for actual, wanted in zip((y, dx, np.asarray(dv).mT), reference(x, w, dy, sizes)):
        scale = tolerance * np.abs(wanted).max()
        np.testing.assert_allclose(np.asarray(actual, float), wanted, 0, scale)


def test_what_is_not_routed_is_never_multiplied(target):
    """So a NaN there stays out of every result. The epilogue still sees the rows left over."""
    x, w, dy = (normal(*shape).astype(np.float32) for shape in [(20, 8), (3, 8, 12), (20, 12)])
    sizes = np.int32([7, 0, 9])
    y, dx, dw = reference(x, w, dy, sizes)
    x[16:], w[1], dy[16:] = np.nan, np.inf, np.nan
    shifted = lambda *arrays: [each + 1 for each in with_gradients(*arrays)]
    for actual, wanted in zip(bl.jit(shifted, target=target)(x, w, dy, sizes), (y, dx, dw)):
        np.testing.assert_allclose(actual, wanted + 1, atol=1e-5)


def test_integers_and_shared_weights(target):
    x, w, sizes = (
        np.arange(18).reshape(6, 3),
        np.arange(24).reshape(2, 3, 4),
        np.uint64([2, 2**64 - 1]),
    )

    def both(x, w, sizes):
        shared = bl.broadcast_to(bl.astype(w[0], bl.float32), w.shape)
        return bl.ragged_dot(x, w, sizes), bl.ragged_dot(x, shared, sizes)

    exact, shared = bl.jit(both, target=target)(x, w, sizes)
    assert exact.tolist() == [*(x[:2] @ w[0]).tolist(), *(x[2:] @ w[1]).tolist()]
    assert shared.tolist() == (x @ w[0]).tolist()


@pytest.mark.parametrize(
    "shapes", [[(4, 3), (2, 5, 6), (2,)], [(4, 3), (2, 3, 6), (3,)], [(4, 3), (3, 6), (1,)]]
)
def test_shapes_that_do_not_fit_are_refused(shapes):
    with pytest.raises(bl.CompileError, match=r"weights \[g, k, n\]"):
        bl.ragged_dot(*(np.zeros(shape, np.int32) for shape in shapes))


def test_one_program_takes_any_number_of_rows(target):
    rows = {0: bl.Dim("rows", max=300)}
    run = bl.jit(with_gradients, target=target, dynamic_axes={0: rows, 2: rows})
    for m in (1, 37, 300):
        x, w, dy = (normal(*s, seed=m).astype(np.float32) for s in [(m, 8), (3, 8, 12), (m, 12)])
        for sizes in routings(m, 3):
            for actual, wanted in zip(run(x, w, dy, sizes), reference(x, w, dy, sizes)):
                np.testing.assert_allclose(actual, wanted, 1e-5, 1e-4)


@pytest.mark.slow
def test_layers_of_experts_in_a_scan_and_under_a_budget(compiled_target):
    def layer(x, weights):
        router, up = weights
        scores, chosen = bl.top_k(x @ router, 1)
        order = bl.argsort(chosen[:, 0])
        sizes = bl.zeros(3, bl.int32).at[chosen[:, 0]].add(1)
        return x + scores * bl.tanh(bl.ragged_dot(x[order], up, sizes))[bl.argsort(order)], None

    step = bl.grad(lambda weights, x: bl.mean(bl.scan(layer, x, weights)[0] ** 2))
    arrays = (normal(8, 6, 3) / 3, normal(8, 3, 6, 6, seed=1) / 3), normal(60, 6, seed=2)
    expected = bl.jit(step, target="numpy")(*arrays)
    free = bl.jit(step, target=compiled_target).compile(*arrays).stats
    budget = free.arena_bytes - 4 * 60 * 6 * 8
    tight = bl.jit(step, target=compiled_target, memory_budget=budget).compile(*arrays)
    assert tight.stats.arena_bytes <= budget
    for actual, wanted in zip(tight(*arrays), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-9, 1e-12)
