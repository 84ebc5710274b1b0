"""Small programs of the kinds that other compilers have got wrong, on every target."""

import cProfile
import pstats
import sys

import numpy as np
import pytest

import backlit as bl

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def f32(values):
    return np.array(values, np.float32)


def count_of_maxima(x):
    s = x / 3
    return bl.sum(s == bl.max(s))


def masked_row(q, k, v, mask):
    output, pullback = bl.vjp(lambda *qkv: bl.nn.attention(*qkv, mask), q, k, v)
    gradients = pullback(bl.ones_like(output))
    return output[1], gradients[0][1], [bl.isfinite(g).all() for g in gradients]


def lamb_step(w, g):
    optimizer = bl.optim.LAMB(lr=0.1)
    return optimizer.update(w, g, optimizer.init(w))[0]


def checkpointed_dropout(x, key):
    y = bl.checkpoint(lambda x: bl.nn.dropout(key, x, 0.5))(x)
    return y.sum(), y


LOGITS = f32([[1, 2, 3], [1, 2, 3]])

# Each row is a function, its arguments and the right answer.
ROWS = {
    "ties": (bl.grad(bl.max), [f32([0.6, 0.6, 0.3])], f32([0.5, 0.5, 0])),
    "ties of two operands": (
        bl.grad(lambda x, y: bl.minimum(x, y).sum()),
        [f32([1, 2, 3]), f32([2, 2, 2])],
        f32([1, 0.5, 0]),
    ),
    "rounding lost in fusion": (count_of_maxima, [bl.asarray([1, 0.5], bl.bfloat16)], 1),
    "unselected branch": (
        bl.value_and_grad(lambda a: bl.where(a <= 0, bl.exp(a), 1 + a)),
        [f32(100)],
        (101, 1),
    ),
    "unselected NaN": (
        bl.grad(lambda a: bl.where(a > 0, bl.sqrt(a) + bl.log(a), 0).sum()),
        [f32([-1, 0, 1])],
        f32([0, 0, 1.5]),
    ),
    "singular points of a rule": (
        bl.grad(lambda x, zero: bl.sum(x**0) + bl.sum(x**zero)),
        [f32([0, 1]), f32(0)],
        f32([0, 0]),
    ),
    "repeated indices": (
        bl.grad(lambda x, i: x[i, i].sum()),
        [normal(2, 2), np.int32([1, 1, 0])],
        f32([[1, 0], [0, 2]]),
    ),
    "ignored labels": (
        bl.value_and_grad(bl.nn.cross_entropy),
        [LOGITS, np.int32([2, -100])],
        (0.40761, f32([[0.09003, 0.24473, -0.33476], [0, 0, 0]])),
    ),
    "all labels ignored": (
        bl.value_and_grad(bl.nn.cross_entropy),
        [LOGITS, np.int32([-100, -100])],
        (0, np.zeros((2, 3))),
    ),
    "randomness under remat": (
        lambda x, key: bl.all(bl.equal(*bl.grad(checkpointed_dropout, has_aux=True)(x, key))),
        [np.ones(99, np.float32), bl.random.key(1)],
        True,
    ),
    "broadcast": (bl.grad(lambda b, a: bl.sum(a + b)), [normal(3), normal(2, 3)], f32([2, 2, 2])),
    "masked rows": (
        masked_row,
        [normal(3, 5), normal(4, 5), normal(4, 2), np.arange(12).reshape(3, 4) % 8 < 3],
        (np.zeros(2), np.zeros(5), [True] * 3),
    ),
    "stalled sum": (bl.sum, [np.ones(20_000, np.float16)], 20_000),
    "stalled mean": (bl.mean, [bl.ones(70_000, bl.bfloat16)], 1),
    "cancellation": (
        bl.nn.layer_norm,
        [80_000 + f32([0, 1, 2, 3])],
        f32([-1.34164, -0.44721, 0.44721, 1.34164]),
    ),
    "zero norms": (lamb_step, [f32([0, 0]), f32([1, -1])], f32([-0.1, 0.1])),
    "zero norms among several tensors": (
        lamb_step,
        [[f32([0, 0]), f32([3, 4])], [f32([1, -1]), f32([0, 0])]],
        [f32([-0.1, 0.1]), f32([3, 4])],
    ),
}


@pytest.fixture(scope="module")
def answers(target):
    everything = lambda given: {name: ROWS[name][0](*given[name]) for name in ROWS}
    return bl.jit(everything, target=target)({name: row[1] for name, row in ROWS.items()})


@pytest.mark.parametrize("name", ROWS)
def test_row(answers, name):
    for got, expected in zip(*map(bl.tree.leaves, (answers[name], ROWS[name][2])), strict=True):
        np.testing.assert_allclose(np.asarray(got, np.float64), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("power", [25, pytest.param(30, marks=pytest.mark.slow)])
def test_a_sum_of_broadcast_ones_does_not_stall(target, power):
    total = bl.jit(lambda one: bl.broadcast_to(one, (1 << power,)).sum(), target=target)
    assert float(total(f32(1))) == 1 << power


def least_budget(function, arguments, target):
    with pytest.raises(bl.BudgetError) as caught:
        bl.jit(function, target=target, memory_budget=1).compile(*arguments)
    return caught.value.minimum_bytes


def test_randomness_under_remat(target):
    def function(x, w, key):
        def forward(x):
            y = bl.checkpoint(lambda x: bl.nn.dropout(key, x, 0.5))(x)
            z = bl.nn.dropout(bl.random.fold_in(key, 1), y @ w, 0.5) @ w  # w is the identity
            return z.sum(), z

        return bl.grad(forward, has_aux=True)(x)

    arguments = np.ones((67, 33), np.float32), np.eye(33, dtype=np.float32), bl.random.key(5)
    budgets = [None]
    if target != "numpy":
        most = bl.jit(function, target=target).compile(*arguments).stats.arena_bytes
        budgets += set(
            np.linspace(least_budget(function, arguments, target), most, 4, dtype=int).tolist()
        )
    for budget in budgets:
        gradient, z = bl.jit(function, target=target, memory_budget=budget)(*arguments)
        np.testing.assert_array_equal(gradient, z)
        np.testing.assert_array_equal(z, function(*arguments)[1])
        assert set(z.flatten().tolist()) == {0, 4}


def test_remat_is_not_undone_by_cse(compiled_target):
    def loss(x, w):
        return bl.checkpoint_sequential([lambda x: bl.tanh(x @ w)] * 64, 8, x).sum()

    x = np.zeros((4096, 16), np.float32)
    stats = bl.jit(bl.grad(loss), target=compiled_target).compile(x, normal(16, 16)).stats
    assert 13 <= stats.arena_bytes / x.nbytes <= 18


def test_in_place_hazards(target):
    a, b = normal(1024, 1024), normal(1024, 1024)
    function = bl.jit(lambda a, b: (a + bl.flip(a), b.T), target=target, donate_argnums=(0, 1))
    flipped, transposed = function(*bl.device_put((a, b), target))
    np.testing.assert_array_equal(flipped, a + np.flip(a))
    np.testing.assert_array_equal(transposed, b.T)


@pytest.mark.slow
def test_addresses_past_32_bits(target):
    def last(x, index):
        x = x.at[index].add(x[-1] + 1)
        return x, x[index], x[0]

    def row(x, index):
        return x[: 3 * 715_827_883].reshape(3, -1)[index, -2:]

    x = np.zeros((1 << 31) + 1, np.int8)
    x[-1] = 3
    x, value, first = bl.jit(last, target=target)(x, 1 << 31)
    assert (int(value), int(first), np.asarray(x)[-1]) == (7, 0, 7)
    assert bl.jit(row, target=target)(x, np.int32(2)).tolist() == [0, 7]


def unrolled_lstm(params, x):
    for layer in range(3):
        outputs = []
        for suffix, order in ((f"l{layer}", (0, 1, 2)), (f"l{layer}_reverse", (2, 1, 0))):
            weight = bl.concat([params[f"weight_{s}_{suffix}"] for s in ("ih", "hh")], axis=1)
            bias = params[f"bias_ih_{suffix}"] + params[f"bias_hh_{suffix}"]
            h, c, steps = bl.zeros((2, 4)), 0, {}
            for t in order:
                i, f, g, o = bl.split(bl.concat([x[t], h], axis=1) @ weight.T + bias, 4, axis=1)
                c = bl.nn.sigmoid(f) * c + bl.nn.sigmoid(i) * bl.tanh(g)
                h = steps[t] = bl.nn.sigmoid(o) * bl.tanh(c)
            outputs.append(bl.stack([steps[t] for t in range(3)]))
        x = bl.concat(outputs, axis=-1)
    return x


def test_no_stale_gradient_buffers(target):
    params = bl.nn.init.lstm(bl.random.key(0), 5, 4, 3, bidirectional=True)
    x, upstream = normal(3, 2, 5), normal(3, 2, 8)
    gradient = bl.grad(lambda params, x: (bl.nn.lstm(params, x)[0] * upstream).sum(), (0, 1))
    compiled = bl.jit(gradient, target=target).compile(params, x)
    first = bl.tree.leaves(compiled(params, x))
    for _ in range(2):
        compiled(bl.tree.map(lambda w: 3 * np.asarray(w), params), x)
        compiled.fill_arena()
        again = bl.tree.leaves(compiled(params, x))
        assert [np.asarray(g).tobytes() for g in again] == [np.asarray(g).tobytes() for g in first]
    expected = bl.grad(lambda *a: (unrolled_lstm(*a) * upstream).sum(), (0, 1))(params, x)
    for got, wanted in zip(first, bl.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_two_rnn_biases(target, cell):
    """With zero weights and biases every gate is 1/2, so one step has a gradient known by hand."""
    params = bl.tree.map(np.zeros_like, getattr(bl.nn.init, cell)(bl.random.key(0), 2, 1))
    loss = lambda params, x: getattr(bl.nn, cell)(params, x)[0].sum()
    grads = bl.jit(bl.grad(loss), target=target)(params, normal(1, 1, 2))
    expected = {"lstm": [[0, 0, 0.25, 0]] * 2, "gru": [[0, 0, 0.5], [0, 0, 0.25]]}[cell]
    assert [grads["bias_ih_l0"].tolist(), grads["bias_hh_l0"].tolist()] == expected


@pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.slow)])
def test_many_tensors(target, count):
    optimizer = bl.optim.Adam(lr=0.1)
    params, grads = ([normal(1 + n % 5) for n in range(count)] for _ in range(2))
    step = bl.jit(optimizer.update, target=target)
    new, state = step(params, grads, optimizer.init(params))
    new, _ = step(new, params, state)
    w, g = np.concatenate(params), np.concatenate(grads)  # Adam treats each element alone
    whole, state = optimizer.update(w, g, optimizer.init(w))
    np.testing.assert_allclose(np.concatenate(new), optimizer.update(whole, w, state)[0], atol=1e-6)


def test_a_loss_scale_cannot_run_away(target):
    optimizer = bl.optim.LossScale(bl.optim.Adam(lr=0.1), interval=1)

    @bl.jit(target=target)
    def steps(w, state, slopes):
        def step(carry, slope):
            return optimizer.update(carry[0], slope * carry[1]["scale"], carry[1]), None

        return bl.scan(step, (w, state), slopes)[0]

    w, grown = steps(w := f32([1, 2]), optimizer.init(w), np.ones((200, 2), np.float32))
    assert 2**20 < float(grown["scale"]) < np.inf and int(grown["optimizer"]["step"]) == 200
    after, shrunk = w, grown
    for _ in range(6):  # 1,200 steps
        after, shrunk = steps(after, shrunk, np.full((200, 2), np.nan, np.float32))
    assert 0 < float(shrunk["scale"]) < 1
    listed = lambda *trees: [x.tolist() for x in bl.tree.leaves(trees)]
    assert listed(after, shrunk["optimizer"]) == listed(w, grown["optimizer"])


def chain(x, w, ops):
    for _ in range(ops // 2):
        x = bl.abs(x @ w)
    return x


@pytest.mark.parametrize("ops", [1200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_long_chain_needs_no_recursion(target, ops):
    x, swap = f32([[1, 2, 3]] * 2), -np.eye(3, dtype=np.float32)[[1, 0, 2]]
    assert ops > sys.getrecursionlimit()
    assert bl.jit(chain, target=target, static_argnums=2)(x, swap, ops).tolist() == x.tolist()


@pytest.mark.parametrize("ops", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_the_work_of_compiling_a_chain_is_linear(target, ops):
    def calls(ops):
        function = bl.jit(chain, target=target, static_argnums=2)
        with cProfile.Profile() as profile:
            function.compile(normal(2, 5), normal(5, 5), ops)
        return pstats.Stats(profile).total_calls

    calls(2)  # imports, and builds the kernels
    assert calls(ops) < 4.4 * calls(ops // 4)
