"""`scan`, its gradient, and `optimize-loops`."""

import numpy as np
import pytest
from loop_cases import BATCH, HIDDEN, LOSSES, STEPS
from staging import assert_trees_close, normal, ops_named, run_module, staged_module

import backlit as bl
from backlit.dialects.types import BF16, count_of

OPTIMIZED = "autodiff,simplify,optimize-loops"


def python_scan(fn, init, xs=None, *, length=None, reverse=False):
    steps, carry, ys = range(len(xs) if length is None else length), init, {}
    for t in reversed(steps) if reverse else steps:
        carry, ys[t] = fn(carry, None if xs is None else xs[t])
    return carry, bl.tree.map(lambda *y: bl.stack(y), *(ys[t] for t in steps))


def twice(loss):
    def second(params, xs):
        value, first = bl.value_and_grad(loss, (0, 1))(params, xs)
        return sum(bl.sum(bl.sin(g)) for g in bl.tree.leaves(first)), (value, first)

    return bl.grad(second, (0, 1), has_aux=True)


@pytest.mark.parametrize("name", LOSSES)
def test_two_derivatives_equal_those_of_the_unrolled_loop(name, monkeypatch):
    loss, *args = LOSSES[name]
    modules = [staged_module(twice(loss), *args, passes=each) for each in ("autodiff", OPTIMIZED)]
    monkeypatch.setattr(bl, "scan", python_scan)
    expected = twice(loss)(*args)
    for module in modules:
        assert_trees_close(run_module(module, *args), expected, 1e-10)


@pytest.mark.parametrize(
    "name",
    ["lstm", "lstm_of_joined_inputs", "gru_of_separate_gates", "normalized_lstm", "language_model"],
)
def test_each_loop_keeps_only_its_recurrent_product(name):
    loss, *args = LOSSES[name]
    gradient = bl.value_and_grad(loss, (0, 1))
    module = staged_module(gradient, *args, passes=OPTIMIZED)
    assert [len(ops_named(loop, "ten.contract")) for loop in ops_named(module, "ten.scan")] == [
        1,
        1,
    ]
    assert_trees_close(run_module(module, *args), gradient(*args), 1e-12)


def test_an_lstm_stacks_its_gates_and_states_and_no_more():
    loss, *args = LOSSES["lstm"]
    loops = ops_named(staged_module(bl.grad(loss), *args, passes=OPTIMIZED), "ten.scan")
    stacked = [sum(map(count_of, op.results[op.carry_count.data :])) for op in loops]
    assert stacked == [STEPS * BATCH * HIDDEN * units for units in (7, 4)]
    assert [op.carry_count.data for op in loops] == [2, 2]


def test_inference_stacks_only_its_output():
    loss, *args = LOSSES["lstm"]
    (loop,) = ops_named(staged_module(loss, *args, passes=OPTIMIZED), "ten.scan")
    assert len(loop.results) == 3


def test_the_size_of_the_ir_does_not_depend_on_the_length():
    loss, params, xs = LOSSES["nested"]
    modules = [staged_module(twice(loss), params, x) for x in (xs, np.concatenate([xs] * 100))]
    assert len(list(modules[0].walk())) == len(list(modules[1].walk()))


def test_a_loop_over_microbatches_is_not_made_one_large_batch():
    def accumulate(w, xs):
        gradient = bl.grad(lambda w, x: bl.sum(bl.tanh(x @ w)))
        return bl.scan(lambda total, x: (total + gradient(w, x), None), bl.zeros_like(w), xs)[0]

    module = staged_module(accumulate, normal(3, 4), normal(5, 2, 3), passes=OPTIMIZED)
    assert len(ops_named(ops_named(module, "ten.scan")[0], "ten.contract")) == 2


@pytest.mark.parametrize("passes", ["autodiff", OPTIMIZED])
def test_gradients_of_16_bit_weights_are_summed_in_f32(passes):
    def loss(w, xs):
        return bl.sum(bl.scan(lambda h, x: ((h * 0 + x) @ w,) * 2, xs[0], xs)[1])

    args = np.ones((1, 1), BF16.numpy), np.ones((1024, 1, 1), BF16.numpy)
    assert run_module(staged_module(bl.grad(loss), *args, passes=passes), *args)[0].item() == 1024


@pytest.mark.parametrize("passes", ["autodiff", OPTIMIZED])
def test_a_loop_of_no_steps(passes):
    def loss(h, xs):
        h, ys = bl.scan(lambda h, x: (h * x, h), h, xs)
        return bl.sum(h * h) + bl.sum(ys)

    args = normal(3), normal(0, 3)
    dh, dxs = run_module(staged_module(bl.grad(loss, (0, 1)), *args, passes=passes), *args)
    assert (dh == 2 * args[0]).all() and dxs.shape == (0, 3)


def test_an_expanded_op_leaves_no_stale_user():
    def loop(w, xs):
        step = lambda h, x: (bl.foreach(lambda v: v / bl.sum(v * v), [h @ w, x])[0], None)
        return bl.scan(step, xs[0], xs)[0]

    module = staged_module(loop, normal(3, 3), normal(5, 2, 3), passes="autodiff,expand-foreach")
    uses = (use for op in module.walk() for y in op.results for use in y.uses)
    assert {use.operation for use in uses} <= set(module.walk())


def test_a_number_as_carry_takes_the_type_that_the_step_gives_it():
    (total, count), _ = bl.scan(lambda c, x: ((c[0] + x, c[1] + 1), None), (0, 0), np.full(3, 0.1))
    assert total.dtype == np.float64 and float(total) == 0.1 + 0.1 + 0.1
    assert count.dtype == np.int64 and int(count) == 3


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (
            lambda c, x: ({"h": c["h"][:1]}, None),
            normal(4),
            r"carry\['h'\] is .*3.*, but becomes .*1",
        ),
        (lambda c, x: ({"h": c["h"] > 0}, None), normal(4), "but becomes tensor<3xi1>"),
        (lambda c, x: ({"g": x}, None), normal(4), r"the new carry\['h'\] is missing"),
        (lambda c, x: c, normal(4), "returns a dict of 1, not a pair"),
        (lambda c, x: (c, None), (normal(4), normal(5)), r"xs\[1\] has 5 steps, but xs\[0\] has 4"),
        (lambda c, x: (c, None), normal(), "no axis to run along"),
        (lambda c, x: (c, None), None, "pass xs or length"),
    ],
)
def test_a_bad_loop_is_an_error_at_the_users_line(step, xs, message):
    with pytest.raises(bl.CompileError, match=message) as error:
        bl.scan(step, {"h": normal(3)}, xs)
    assert str(error.value).startswith(__file__)
