"""`vmap` gives what a loop does, and keeps a batch in one op."""

import numpy as np
import pytest
import scipy.sparse
from gradient_cases import CASES
from staging import assert_trees_close, normal, ops_named, staged_module

import backlit as bl


def looped(fn, in_axes, *arguments):
    size = next(x.shape[axis] for x, axis in zip(arguments, in_axes) if axis is not None)
    example = lambda n: (x if a is None else np.take(x, n, a) for x, a in zip(arguments, in_axes))
    run = bl.jit(fn, target="numpy")
    return bl.tree.map(lambda *ys: np.stack(ys), *(run(*example(n)) for n in range(size)))


def check(fn, in_axes, *arguments, target="numpy"):
    """Also the gradient of each example, and that of their sum."""
    floats = tuple(at for at, x in enumerate(arguments) if x.dtype.kind == "f")
    loss = lambda *xs: bl.sum(bl.sin(fn(*xs)))
    both = lambda *xs: (fn(*xs), bl.grad(loss, floats)(*xs))
    total = bl.grad(lambda *xs: bl.sum(bl.vmap(loss, in_axes)(*xs)), floats)
    got = bl.jit(lambda *xs: (bl.vmap(both, in_axes)(*xs), total(*xs)), target=target)(*arguments)
    ys, each = looped(both, in_axes, *arguments)
    axes = [in_axes[at] for at in floats]
    summed = [g.sum(0) if axis is None else np.moveaxis(g, 0, axis) for g, axis in zip(each, axes)]
    assert_trees_close(got, (ys, each, summed), 1e-11)


@pytest.mark.parametrize("name", CASES)
def test_each_op_and_its_gradient(name):
    fn, _, inputs = CASES[name]
    count = len(inputs)
    for mapped in {(True,) * count, *(tuple(at == n for at in range(count)) for n in range(count))}:
        stacks = [np.stack([x, 0.9 * x, 1.2 * x], -1) if m else x for x, m in zip(inputs, mapped)]
        check(fn, tuple(x.ndim if m else None for x, m in zip(inputs, mapped)), *stacks)


def test_no_example_runs_what_its_condition_rules_out(target):
    """Past its own length an example would read out of range, and take the root of a negative."""

    def fn(x, length, w):
        def step(state):
            i, h = state
            return i + 1, bl.tanh(h @ w) * x[i] + bl.sqrt(length - i - 0.5)

        _, h = bl.while_loop(lambda state: state[0] < length, step, (0, w[0]), max_steps=5)
        branches = [lambda: h, lambda: bl.log(length * 1.0) * (h @ w), lambda: h * x[length - 2]]
        return bl.cond(length < 5, lambda: x[length] * h, lambda: h) + bl.switch(length, branches)

    check(fn, (0, 0, None), normal(4, 5), np.array([5, 0, 1, 3]), normal(6, 6), target=target)


def test_a_carry_that_varies_only_later(target):
    def fn(x, w):
        step = lambda carry, row: ((carry[1] @ w, carry[0] + row), carry[0])
        return bl.scan(bl.checkpoint(step), (w[0], w[1]), x)[1]

    check(fn, (1, None), normal(5, 3, 4), normal(4, 4), target=target)


def test_attention_stays_fused(compiled_target):
    def attend(q, k, bias, length):
        score, mask = lambda s, b, h, i, j: s + bias[h, j], lambda b, h, i, j: j < length
        return bl.nn.attention(q, k, k, score_mod=score, mask_mod=mask)

    arguments = normal(3, 1, 2, 9, 8), normal(1, 2, 9, 8), normal(3, 2, 9), np.array([9, 1, 4])
    check(attend, (0, None, 0, 0), *arguments, target=compiled_target)
    step = bl.vmap(bl.grad(lambda q: bl.sum(bl.nn.attention(q, q, q, causal=True))))
    shape = bl.ShapeDtypeStruct((4, 2, 2048, 16), bl.float32)
    assert bl.jit(step, target=compiled_target).compile(shape).stats.arena_bytes < 2048**2 * 4


def test_a_batched_product_is_one_product():
    fn = bl.vmap(bl.vmap(lambda x, w: w @ x, (0, None)), (0, None))
    module = staged_module(fn, normal(3, 4, 5), normal(6, 5), passes="autodiff,simplify")
    assert [op.name for op in module.walk() if op.name.startswith("ten.")] == ["ten.contract"]
    convolve = bl.vmap(lambda x, w: bl.nn.conv2d(x, w))
    module = staged_module(convolve, normal(3, 2, 4, 6, 6), normal(3, 5, 4, 3, 3))
    assert len(ops_named(module, "ten.conv")) == 1 and not ops_named(module, "ten.scan")


def test_each_key_gives_its_own_numbers(target):
    keys, draw = (
        bl.random.split(bl.random.key(0), 4),
        lambda key: bl.random.randint(key, (5,), 0, 99),
    )
    got = bl.jit(bl.vmap(draw), target=target)(keys)
    np.testing.assert_array_equal(got, [draw(key) for key in keys])


def test_sizes_that_vary(target):
    b, t = bl.Dim("b", max=6), bl.Dim("t", max=9)
    fn = lambda x, w: bl.grad(
        lambda w: bl.sum(bl.nn.conv1d(x[None], w, padding=1) ** 2) / x.shape[1]
    )(w)
    step = bl.jit(bl.vmap(fn, (0, None)), target=target, dynamic_axes={0: {0: b, 2: t}})
    for shape in [(6, 2, 9), (1, 2, 4)]:
        x, w = normal(*shape), normal(3, 2, 3)
        assert_trees_close(step(x, w), looped(fn, (0, None), x, w), 1e-12)


def test_heads_share_a_sparse_pattern(target):
    A = scipy.sparse.random_array((40, 40), density=0.2, rng=0)
    head = lambda z, A: bl.sparse.softmax(A * (z @ z.T)) @ z
    z, loss = normal(3, 40, 4), lambda fn: bl.grad(lambda z, A: bl.sum(fn(z, A) ** 2))
    expected = np.stack([loss(head)(each, A) for each in z])
    for fn in (loss(bl.vmap(head, (0, None))), bl.vmap(loss(head), (0, None))):
        assert_trees_close(bl.jit(fn, target=target)(z, A), expected, 1e-12)


def test_axes_as_in_jax():
    import jax

    def fn(tree, n, *, scale):
        return {"y": tree["x"] * tree["w"][0] * scale, "n": tree["w"][1] * n}

    tree, scale = {"x": normal(2, 3), "w": (normal(2), normal(4))}, normal(3)
    axes = ({"x": -1, "w": None}, None), {"y": 1, "n": None}
    expected = jax.vmap(fn, *axes)(tree, 2, scale=scale)
    assert_trees_close(bl.vmap(fn, *axes)(tree, 2, scale=scale), expected, 1e-6)
    assert bl.vmap(lambda: 1.5, axis_size=2)().tolist() == [1.5, 1.5]
    assert bl.vmap(bl.sum)(np.ones((0, 3))).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bl.vmap(bl.add)(x, x.T), "argument 1 has 3 examples, but argument 0 has 2"),
        (lambda x: bl.vmap(bl.add, (0,))(x, x), r"in_axes is \(0,\)"),
        (lambda x: bl.vmap(bl.sin, 2)(x), "in_axes has 2 for argument 0"),
        (lambda x: bl.vmap(bl.sin, 0, 5)(x), "out_axes has 5"),
        (lambda x: bl.vmap(bl.sin, 0, None)(x), "differs between the examples"),
        (lambda x: bl.vmap(bl.sin, None)(x), "nothing to map"),
        (lambda x: bl.vmap(bl.sin, "0")(x), "in_axes has '0'"),
        (lambda x: bl.vmap(lambda x, name: x)(x, "a"), "cannot map argument 1"),
    ],
)
def test_errors_name_the_users_line(call, message):
    with pytest.raises(bl.CompileError, match=rf"test_vmap.py:\d+:.*{message}"):
        bl.jit(call)(normal(2, 3))
