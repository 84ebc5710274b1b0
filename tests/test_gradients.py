"""The transformations as users meet them: their results, their leanness and their errors."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from staging import assert_trees_close, normal, ops_named, run_module, staged_module

import backlit as bl
from backlit.dialects.index import Guard, Index, Var
from backlit.dialects.index_syntax import Access
from backlit.passes.autodiff.inversion import invert
from backlit.passes.min_cut import cheapest_to_keep


def test_singular_points_and_ties(target):
    def gradients(ties, a, zero_one, matrix):
        of_sum = lambda fn: bl.grad(lambda x: bl.sum(fn(x)))
        return {
            "ties": bl.grad(bl.max)(ties),
            "running ties": of_sum(lambda x: bl.maximum(x, 0.6))(ties),
            "scattered ties": of_sum(lambda x: bl.full(1, 0.6).at[np.zeros(3, int)].max(x))(ties),
            "unselected": bl.grad(lambda a: bl.where(a <= 0, bl.exp(a), 1 + a))(a),
            "unselected twice": bl.grad(bl.grad(lambda a: bl.where(a < 0, bl.exp(a * a), a * a)))(
                a
            ),
            "unselected root": of_sum(lambda x: bl.where(x > 0, bl.sqrt(x) + 1 / x, x))(zero_one),
            "power": of_sum(lambda x: x**0 + x ** bl.zeros(2))(zero_one),
            "perfect fit": of_sum(of_sum(lambda x: (2 * x - 2 * zero_one) ** 2))(zero_one),
            "repeated": of_sum(lambda x: x[np.array([1, 1, 0]), np.array([1, 1, 0])])(matrix),
        }

    inputs = map(np.float32, ([0.6, 0.6, 0.3], 100, [0, 1], np.ones((2, 2))))
    assert bl.tree.map(lambda x: x.tolist(), bl.jit(gradients, target=target)(*inputs)) == {
        "ties": [0.5, 0.5, 0],
        "running ties": [0.5, 0.5, 0],
        "scattered ties": pytest.approx([1 / 3, 1 / 3, 0]),
        "unselected": 1,
        "unselected twice": 2,
        "unselected root": [1, -0.5],
        "power": [0, 0],
        "perfect fit": [8, 8],
        "repeated": [[1, 0], [0, 2]],
    }


def test_a_checkpointed_dropout_draws_the_same_mask(target):
    def both(key, x):
        y, pullback = bl.vjp(bl.checkpoint(lambda x: bl.nn.dropout(key, x, 0.5)), x)
        return y, pullback(bl.ones_like(y))[0]

    y, dx = bl.jit(both, target=target)(bl.random.key(0), np.ones(999, np.float32))
    assert 400 < np.count_nonzero(y) < 600 and (np.asarray(y) == np.asarray(dx)).all()


def test_nested_gradients_keep_their_variables_apart():
    assert float(bl.grad(lambda x: x * bl.grad(lambda y: x + y)(x))(3.0)) == 1
    assert float(bl.grad(bl.grad(bl.grad(bl.sin)))(np.float64(1))) == pytest.approx(-math.cos(1))
    gradients = bl.grad(lambda x, y: x * x * y, (0, 1))
    assert bl.tree.map(float, bl.jit(lambda x: gradients(x, x), target="numpy")(2.0)) == (8, 4)


def test_trees_and_aux():
    def loss(scale, params, unused):
        return scale * bl.sum(params["w"] * bl.stop_gradient(params["b"])), {
            "n": 3,
            "w": params["w"],
        }

    params = {"w": normal(3), "b": normal(3, seed=1), "absent": None}
    (_, aux), (dparams, dunused) = bl.value_and_grad(loss, (1, -1), True)(2, params, normal(2))
    assert aux["n"] == 3 and dparams["absent"] is None
    assert_trees_close([dparams, dunused], [np.zeros(3), 2 * params["b"], np.zeros(2)], 0)


def test_a_pullback_can_be_called_many_times_and_in_a_loop():
    x, w, calls = normal(3), normal(3, 4), []

    def jacobian(x, w):
        def fn(x):
            calls.append(x)
            return bl.tanh(x @ w), "aux"

        _, pullback, aux = bl.vjp(fn, x, has_aux=True)
        assert aux == "aux"
        rows = np.eye(4)
        in_loop = bl.scan(lambda _, row: (None, pullback(row)[0]), None, rows)[1]
        return bl.stack([pullback(row)[0] for row in rows]), in_loop

    for run in (jacobian, bl.jit(jacobian, target="numpy")):
        assert_trees_close(run(x, w), [(w / np.cosh(x @ w) ** 2).T] * 2, 1e-14)
    assert len(calls) == 2


def test_checkpoints_with_several_inputs_and_results_and_shared_values():
    def loss(checkpoint, x, w):
        shared = bl.sin(x)

        @checkpoint
        def region(x, pair):
            inner = checkpoint(lambda v: bl.tanh(v @ w))(x * shared)
            return {"inner": inner, "outer": inner * pair[0] + pair[1], "same": x, "name": "text"}

        out = region(x, (x, 2))
        assert out["name"] == "text"
        return bl.sum(out["inner"] * out["outer"] * shared + out["same"])

    plain, saved = (
        bl.grad(loss, (1, 2))(c, normal(2, 3), normal(3, 3)) for c in (lambda f: f, bl.checkpoint)
    )
    assert_trees_close(saved, plain, 1e-14)


@pytest.mark.parametrize(
    ("segments", "last", "redone"),
    [(1, False, 0), (1, True, 6), (3, False, 4), ([0, 1, 5], False, 5), ([2], True, 6)],
)
def test_segments(segments, last, redone):
    loss = lambda x: bl.sum(bl.checkpoint_sequential([bl.tanh] * 6, segments, x, last))
    module = staged_module(bl.value_and_grad(loss), normal(3), passes="autodiff,simplify")
    assert len(ops_named(module, "ten.tanh")) == 6 + redone


def with_rule(fn, forward, backward, **options):
    function = bl.custom_vjp(fn, **options)
    function.defvjp(forward, backward)
    return function


def test_a_custom_rule_with_several_results_and_a_missing_gradient():
    def backward(limit, saved, incoming):
        (x,), (first, second) = saved["x"], incoming
        return bl.clip(first * x, -limit, limit) + second, None

    fn = lambda limit, x, y=1.0: (x * y, x + y)
    clipped = with_rule(fn, lambda *a: (fn(*a), {"x": [a[1]]}), backward, nondiff_argnums=(0,))
    x = np.array([0.5, -3.0])
    gradients = bl.grad(lambda x, y: bl.sum(clipped(2, x, y=y)[0]), (0, 1))(x, x)
    assert_trees_close(gradients, (np.array([0.5, -2]), np.zeros(2)), 0)


def test_a_custom_rule_may_call_itself_close_over_arrays_and_be_a_tensor_expression():
    def loss(x, w):
        w = bl.asarray(w)

        def backward(y, dy):
            return (bl.compute(y.shape, lambda i: 2 * dy[i] * y[i] + 0 * w[i]),)

        fn = with_rule(lambda x: bl.exp(x) * w, lambda x: (y := fn(x), y), backward)
        return bl.sum(fn(x))

    x, w = normal(3), normal(3, seed=1)
    assert_trees_close(bl.grad(loss, (0, 1))(x, w), [2 * np.exp(x) * w, np.exp(x)], 1e-14)
    second = bl.grad(lambda x: bl.sum(bl.grad(loss)(x, w)))(x)
    assert_trees_close(second, 4 * np.exp(x) * w, 1e-14)


def through_rule(backward, forward=lambda x: (x, None)):
    return lambda: bl.grad(lambda x: bl.sum(with_rule(bl.sin, forward, backward)(x)))(normal(3))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: bl.grad(bl.sin)(normal(3)), "a float scalar, but this gives tensor<3xf64>"),
        (lambda: bl.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: bl.grad(bl.sin, has_aux=True)(1.0), "must return a pair"),
        (lambda: bl.grad(bl.argmax)(normal(3)), "this gives tensor<i64>"),
        (
            lambda: bl.grad(lambda p: 1.0)({"n": np.arange(2)}),
            r"argument 0\['n'\] is tensor<2xi64>",
        ),
        (lambda: bl.vjp(bl.sin, 1), "only floats have gradients"),
        (lambda: bl.grad(bl.sin, 1)(1.0), "argnums is 1, but the call has 1"),
        (lambda: bl.grad(normal(3)), "needs a function"),
        (
            lambda: bl.vjp(bl.sin, normal(3))[1](normal(2)),
            "tensor<2xf64>, but must be tensor<3xf64>",
        ),
        (lambda: bl.grad(bl.custom_vjp(bl.sin))(1.0), "defvjp"),
        (through_rule(lambda _, dy: dy), "must return a tuple of 1"),
        (through_rule(lambda _, dy: (dy, dy)), "returns a tuple of 2"),
        (through_rule(lambda _, dy: (dy[1:],)), "argument 0 is tensor<2xf64>, but must be"),
        (through_rule(lambda _, dy: (bl.astype(dy, bl.float32),)), "is tensor<3xf32>, but must be"),
        (through_rule(lambda _, dy: (dy,), forward=bl.sin), r"\(result, residuals\)"),
        (lambda: bl.checkpoint_sequential([bl.sin] * 2, 3, 1.0), "cannot cut 2 functions"),
        (lambda: bl.checkpoint_sequential([bl.sin] * 3, [2, 1], 1.0), "increasing starts"),
    ],
)
def test_bad_input_is_an_error_at_the_users_line(program, message):
    with pytest.raises(bl.CompileError, match=message) as error:
        program()
    assert str(error.value).startswith(__file__)


@pytest.mark.parametrize(
    ("fn", "once"),
    [
        (bl.nn.softmax, "ten.exp"),
        (bl.nn.log_softmax, "ten.log"),
        (bl.nn.sigmoid, "ten.sigmoid"),
        (bl.tanh, "ten.tanh"),
    ],
)
def test_a_gradient_reuses_the_forward_result(fn, once):
    module = staged_module(bl.value_and_grad(lambda x, t: bl.sum(fn(x) * t)), *[normal(2, 3)] * 2)
    assert len(ops_named(module, once)) == 1


def test_plain_softmax_and_cross_entropy_are_lean():
    def loss(x, w, labels):
        logits = x @ w.T
        shifted = logits - bl.max(logits, axis=1, keepdims=True)
        log_p = shifted - bl.log(bl.sum(bl.exp(shifted), axis=1, keepdims=True))
        return -bl.mean(bl.take_along_axis(log_p, labels, axis=1))

    args = normal(4, 3), normal(5, 3), np.array([[0], [-1], [2], [2]])
    module = staged_module(bl.grad(loss, 1), *args, passes="autodiff,simplify")
    assert not ops_named(module, "ten.scatter", "ten.permute", "ten.cast")
    assert len(ops_named(module, "ten.contract")) == 2


def convolution(x, w, stride, padding, dilation):
    (batch, channels, *size), (filters, _, *window) = x.shape, w.shape
    out = [(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(size, window)]
    c, r, s = map(bl.reduce_axis, (channels, *window))

    def element(n, f, i, j):
        row, column = (stride * at + dilation * tap - padding for at, tap in ((i, r), (j, s)))
        inside = (row >= 0) & (row < size[0]) & (column >= 0) & (column < size[1])
        return bl.sum(bl.where(inside, x[n, c, row, column], 0) * w[f, c, r, s], axis=(c, r, s))

    return bl.compute((batch, filters, *out), element)


@pytest.mark.parametrize("options", list(itertools.product([1, 2, 3], [0, 2], [1, 2])), ids=str)
def test_the_gradients_of_a_convolution_are_windows_too(options):
    x, w = normal(2, 3, 13, 16), normal(4, 3, 3, 2)
    peers = [torch.tensor(each, requires_grad=True) for each in (x, w)]
    y = F.conv2d(*peers, None, *options)
    dy = normal(*y.shape)
    gradients = lambda x, w, dy: bl.vjp(lambda *xs: convolution(*xs, *options), x, w)[1](dy)
    module = staged_module(gradients, x, w, dy)
    assert_trees_close(
        run_module(module, x, w, dy), torch.autograd.grad(y, peers, torch.tensor(dy)), 1e-13
    )

    forward = 2 * y.numel() * w[0].size
    products = [op for op in ops_named(module, "ten.compute") if len(op.inputs) > 1]
    assert len(products) == 2 and all(
        [op.name for op in p.body.ops][:-1] == ["ten.mul"] for p in products
    )
    if options[0] == 1 or options[2] == 1:
        assert all(0 < op.flops <= (2 if options[0] == 1 else 3) * forward for op in products)


def test_an_inverted_access_finds_each_point_once():
    rng = random.Random(0)

    def at(index, point):
        return index.substitute({v: Index.of(n) for v, n in point.items()}).constant

    def points(axes):
        return [dict(zip(axes, ns)) for ns in itertools.product(*(range(v.extent) for v in axes))]

    def holds(guards, point):
        return all(guard.low <= at(guard.index, point) < guard.high for guard in guards)

    def expression(space, depth):
        terms = [(v.index, rng.choice([0, 0, 1, 1, 2, 3, 4, -1, -2])) for v in space]
        if depth and rng.random() < 0.5:
            inner, divisor = expression(space, depth - 1), rng.randint(2, 4)
            terms.append((rng.choice([inner // divisor, inner % divisor]), rng.choice([1, 2, -1])))
        return Index.sum(terms, rng.randint(-2, 3))

    for _ in range(150):
        space = [Var(name, rng.randint(1, 4)) for name in "abc"[: rng.randint(1, 3)]]
        element = [Var(name, rng.randint(1, 5)) for name in "xy"[: rng.randint(1, 2)]]
        guards = [Guard(0, expression(space, 0), 6)] * rng.randint(0, 1)
        access = Access(tuple(expression(space, 2) for _ in element), tuple(guards))
        expected = [
            (*p.values(), *(at(i, p) for i in access.indices))
            for p in points(space)
            if holds(guards, p)
        ]
        expected = [
            row
            for row in expected
            if all(0 <= n < v.extent for n, v in zip(row[len(space) :], element))
        ]
        inverse = invert(access, space, [v.index for v in element])
        found = [
            (*(at(inverse.values[v], p) for v in space), *(p[v] for v in element))
            for p in points(element + inverse.free)
            if holds(inverse.guards, p)
        ]
        assert sorted(found) == sorted(expected), access


def test_the_cut_is_the_cheapest_of_all():
    rng = random.Random(0)
    for _ in range(200):
        inputs = [
            rng.sample(range(n), min(n, 2)) if n and rng.random() < 0.7 else None for n in range(8)
        ]
        costs, needed = [rng.randint(1, 5) for _ in inputs], rng.sample(range(8), 3)

        def suffices(kept, inputs=inputs, needed=needed):
            have = set(kept)
            for n, sources in enumerate(inputs):
                have |= {n} if sources is not None and have.issuperset(sources) else set()
            return have.issuperset(needed)

        kept = cheapest_to_keep(needed, inputs.__getitem__, costs.__getitem__)
        subsets = (s for n in range(4, 0, -1) for s in itertools.combinations(range(8), n))
        best = min(sum(costs[n] for n in each) for each in filter(suffices, subsets))
        assert suffices(kept) and sum(costs[n] for n in kept) <= best
