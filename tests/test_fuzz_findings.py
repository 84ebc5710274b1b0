"""Faults that random programs found, each with its right value."""

import math
import re

import numpy as np
import pytest
import torch
from xdsl.context import Context

import backlit as bl
from backlit.dialects import ten
from backlit.passes.attention.recovery import RecoverAttention


@pytest.mark.parametrize("length", [0, 1, 3])
def test_gradient_of_a_carry_that_the_body_does_not_read(target, length):
    def loss(first, xs, w):
        last, _ = bl.scan(lambda _, x: (x * w * w, None), first, xs)
        return bl.sum(last)

    xs, w = np.arange(2.0 * length).reshape(length, 2) + 1, np.array([1.0, 2.0])
    d_first, d_xs, d_w = bl.jit(bl.grad(loss, (0, 1, 2)), target=target)(np.ones(2), xs, w)
    np.testing.assert_array_equal(d_first, [length == 0] * 2)
    np.testing.assert_array_equal(d_xs, (np.arange(length) == length - 1)[:, None] * w * w)
    np.testing.assert_array_equal(d_w, 2 * w * xs[-1:].sum(0))


def test_a_row_kernel_may_overwrite_its_only_row(target):
    x = np.array([1.0, 2.0, 3.0])
    got = bl.jit(bl.nn.log_softmax, target=target, donate_argnums=0)(bl.device_put(x, target))
    np.testing.assert_allclose(got, x - np.log(np.exp(x).sum()), rtol=1e-14)


def test_a_long_sum_that_is_the_same_along_an_axis_of_the_result(target):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 8, 63)), rng.normal(size=(2, 8, 63, 8, 2))
    product = lambda x, w: bl.einsum("abcd,bcdxy->xya", bl.broadcast_to(x, (2, *x.shape)), w)
    wanted = np.einsum("bcd,bcdxy->xy", x, w)[..., None].repeat(2, -1)
    np.testing.assert_allclose(bl.jit(product, target=target)(x, w), wanted, atol=1e-12)


def test_a_carry_that_a_foreach_reads_and_an_invariant_replaces(target):
    def last(first, xs, w):
        def step(carry, x):
            return w, bl.foreach(lambda a, b: a - b * b, [x + w, x], [w, carry])

        return bl.scan(step, first, xs)[0]

    assert float(bl.jit(last, target=target)(np.array(1.0), np.ones(3), np.array(2.0))) == 2


@pytest.mark.parametrize("columns", [5, 15, 40])
def test_a_result_does_not_overwrite_what_is_read_after_a_sum(target, columns):
    def both(x, y, z):
        return bl.tanh(x), bl.tanh(x) * y + bl.sum(z, axis=0)

    rng = np.random.default_rng(0)
    x, y, z = rng.normal(size=columns), rng.normal(size=columns), rng.normal(size=(8, columns))
    swapped = bl.jit(lambda y, x, z: both(x, y, z), target=target, donate_argnums=0)
    first, second = swapped(bl.device_put(y, target), x, z)
    np.testing.assert_allclose(first, np.tanh(x), rtol=1e-14)
    np.testing.assert_allclose(second, np.tanh(x) * y + z.sum(0), atol=1e-14)


def test_a_kept_mask_that_a_recomputation_reads_before_its_own_next_use(target):
    def late(x, w):
        mask = (first := x @ w) > 0
        signs = bl.where(mask, 1.0, -1.0)
        y = (first @ w @ w @ w @ w * signs) @ w
        return bl.where(mask, y, 0)

    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(9, 5)), rng.normal(size=(5, 5))
    y = (x @ np.linalg.matrix_power(w, 5) * np.sign(x @ w)) @ w
    np.testing.assert_allclose(bl.jit(late, target=target)(x, w), y * (x @ w > 0), atol=1e-9)


def test_a_mask_with_more_diagonals_than_memory_holds_is_kept_as_it_is():
    def attend(q, k):
        keys = bl.broadcast_to(k, (1 << 32, 4))
        seen = bl.arange(3)[:, None] >= bl.arange(1 << 32)
        return bl.nn.softmax(bl.where(seen, q @ keys.mT, -bl.inf)) @ keys

    module = bl.jit(attend, target="numpy").compile(np.ones((3, 4)), np.ones(4)).module("grad")
    RecoverAttention().apply(Context(), module)
    (op,) = (op for op in module.walk() if isinstance(op, ten.AttentionOp))
    assert op.score_region and not op.causal


def test_a_pass_that_needs_a_tensor_past_the_limit_says_so(target):
    def loss(x):
        wide = bl.broadcast_to(x, (1 << 32,))
        return bl.scan(lambda c, _: (bl.sin(c), None), wide, length=400)[0].sum()

    with pytest.raises(bl.CompileError, match=r"findings.py:\d+.*'autodiff'.*past the limit"):
        bl.jit(bl.grad(loss), target=target).compile(1.0)


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("after", [False, True])
def test_a_double_buffered_carry_that_starts_as_the_carry_of_an_outer_loop(target, steps, after):
    def turn(c):
        return c[::-1] * 2 + c

    def nested(x):
        def outer(c, _):
            c = bl.scan(lambda c, _: (turn(c), None), c, length=steps)[0]
            return turn(c) if after else c, None

        return bl.scan(outer, x, length=3)[0]

    x = wanted = np.arange(40.0)
    for _ in range(3 * (steps + after)):
        wanted = turn(wanted)
    executable = bl.jit(nested, target=target, donate_argnums=0).compile(x)
    if target != "numpy":
        executable.module("host").verify()
    np.testing.assert_array_equal(executable(x), wanted)


@pytest.mark.parametrize("extremum", ["max", "min"])
def test_a_budget_does_not_recompute_what_is_compared_with_its_extremum(compiled_target, extremum):
    """A sum may come out another last bit in another kernel, and then no element would tie."""

    def loss(x, w):
        y = x @ w
        z = getattr(bl, extremum)(bl.tanh(y - bl.mean(y)), axis=1)
        z = z * x
        for _ in range(12):
            z = bl.tanh(z @ w)
        return z.sum()

    arguments = [np.ones((64, 64), np.float32)] * 2
    with pytest.raises(bl.BudgetError) as caught:
        bl.jit(bl.grad(loss), target=compiled_target, memory_budget=1).compile(*arguments)
    tight = bl.jit(bl.grad(loss), target=compiled_target, memory_budget=caught.value.minimum_bytes)
    executable = tight.compile(*arguments)
    assert executable.stats.recomputed_flops
    ops = executable.module("ten").walk()
    assert sum(isinstance(op, ten.ReduceOp) and op.axes.data == (0, 1) for op in ops) == 2


def test_a_long_sum_across_rows_whose_rounding_errors_all_lean_one_way(target):
    x = (np.arange(27486 * 5).reshape(-1, 5) * 7 % 16 / 8).astype(np.float32) - np.float32(0.8)
    found = bl.jit(lambda x: bl.sum(x, axis=0), target=target)(x)
    np.testing.assert_allclose(found, x.sum(0, np.float64), rtol=4e-6)


def test_a_foreach_reads_a_stacked_carry_of_an_odd_size(target):
    def function(h, xs):
        _, hs = bl.scan(lambda h, x: (h := h * x + 1, h), h, xs)
        return bl.foreach(lambda each: each / bl.sum(each), [bl.cumsum(h), hs])[1]

    hs = np.arange(2.0, 5)[:, None].repeat(5, 1)
    found = bl.jit(function, target=target)(np.ones(5), np.ones((3, 5)))
    np.testing.assert_allclose(found, hs / hs.sum(), rtol=1e-14)


def test_a_long_float64_sum_over_leading_axes_is_accurate_on_the_reference_too():
    x = np.full((100_000, 2), 0.1)
    found = bl.jit(lambda x: bl.sum(x, axis=0), target="numpy")(x)
    np.testing.assert_allclose(found, math.fsum(x[:, 0]), rtol=2e-15)


def test_a_budget_where_a_kernel_runs_before_an_operand_that_it_never_reads(compiled_target):
    def function(x):
        first = x * 2
        y = x @ first
        return first, bl.pad(y, ((6, 0), (0, 0)))[:6] + first, bl.grad(bl.max)(y)

    x = np.arange(36.0).reshape(6, 6)
    with pytest.raises(bl.BudgetError) as caught:
        bl.jit(function, target=compiled_target, memory_budget=1).compile(x)
    tight = bl.jit(function, target=compiled_target, memory_budget=caught.value.minimum_bytes)
    np.testing.assert_array_equal(tight(x), [2 * x, 2 * x, x == 35])


def test_a_result_that_is_fused_beside_a_product_whose_sum_is_split(compiled_target, monkeypatch):
    def function(a, b, c):
        factor = c * 2 + 1
        return factor, (a @ b) * factor

    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    random, shapes = np.random.default_rng(0), [(3, 4100), (4100, 17), (3, 17)]
    arguments = [random.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    donated = bl.jit(function, target=compiled_target, donate_argnums=2)
    found = donated(*bl.device_put(arguments, compiled_target))
    np.testing.assert_array_equal(found, function(*arguments))


@pytest.mark.parametrize("sides", ["left", "right", "both"])
@pytest.mark.parametrize("size", [1, 7])
def test_a_product_of_an_operand_that_turns_out_to_repeat(sides, size, compiled_target):
    def function(x, w, picks):
        x = bl.broadcast_to(x, (7,))
        a = w if sides == "right" else bl.take(x[None], picks, axis=0, mode="clamp")
        b = w if sides == "left" else bl.take(x[:, None], picks, axis=1, mode="clamp")
        return a @ b

    x, w = np.arange(size) + 2.0, np.arange(49.0).reshape(7, 7)
    found = bl.jit(function, target=compiled_target)(x, w, np.array([3, 0, 6, 6, 1]))
    rows = np.broadcast_to(x, (5, 7))
    wanted = {"left": rows @ w, "right": w @ rows.T, "both": rows @ rows.T}[sides]
    np.testing.assert_array_equal(found, wanted)


def test_the_gradient_of_recovered_attention_where_one_key_has_nearly_all_weight(compiled_target):
    random = np.random.default_rng(0)
    x, upstream = random.standard_normal((2, 63, 48), np.float32)
    gradient = bl.grad(lambda x: bl.sum(bl.nn.softmax(x @ x.T * 0.375) @ x * upstream))

    def fused(dtype):
        q = torch.tensor(x[None, None], dtype=dtype, requires_grad=True)
        out = torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.375)
        out.backward(torch.tensor(upstream[None, None], dtype=dtype))
        return q.grad[0, 0].numpy()

    found, exact = np.asarray(bl.jit(gradient, target=compiled_target)(x)), fused(torch.float64)
    assert abs(found - exact).mean() <= 1.5 * abs(fused(torch.float32) - exact).mean()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_power_of_a_half_does_not_depend_on_the_exponents_layout(target, dtype, shape):
    def powers(x, half):
        return bl.pow(x, half), bl.pow(bl.full(3, -math.inf, dtype), bl.full(shape, 0.5, dtype))

    x = np.array([-math.inf, -0.0, 4.0], dtype)
    found, folded = bl.jit(powers, target=target)(x, np.full(shape, 0.5, dtype))
    np.testing.assert_array_equal(found, [math.inf, 0, 2])
    assert not np.signbit(np.asarray(found)).any()
    np.testing.assert_array_equal(folded, [math.inf] * 3)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int8", "bool"])
@pytest.mark.parametrize("column", [0, 1, 30])
def test_sums_of_a_repeated_column_that_is_padded_to_a_row(compiled_target, dtype, column):
    """All lanes of a vector read the same address, and only their mask tells them apart."""
    widths = (0, 0), (column, 30 - column)

    def sums(x, w):
        wide = bl.astype(bl.pad(bl.broadcast_to(x, (160, 2)), widths), bl.float64) + w
        for _ in range(12):  # too long to unroll, so that the next row is loaded ahead
            wide = bl.abs(wide - 3)
        return bl.sum(wide, axis=1), bl.sum(wide, axis=0)

    x = (np.arange(160).reshape(160, 1) % 7).astype(getattr(bl, dtype))
    w = np.arange(160.0 * 32).reshape(160, 32)
    rows, columns = bl.jit(sums, target=compiled_target)(x, w)
    wide = np.pad(x.astype(np.float64).repeat(2, 1), widths) + w
    for _ in range(12):
        wide = abs(wide - 3)
    np.testing.assert_array_equal(rows, wide.sum(1))
    np.testing.assert_array_equal(columns, wide.sum(0))


def test_budget_with_an_empty_result_of_a_value_that_is_not_recomputed(compiled_target):
    """No launch writes an empty result, and what is compared with its maximum has no recipe."""

    def step(x, w, nowhere):
        def loss(x):
            y = bl.tanh(x @ w)
            return bl.sum(bl.max(y, axis=1)), bl.take(y, nowhere, axis=0)

        return bl.grad(loss, has_aux=True)(x)

    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(40, 30)), rng.normal(size=(30, 50)) / 9, np.zeros(0, np.int32)
    with pytest.raises(bl.BudgetError) as refusal:
        bl.jit(step, target=compiled_target, memory_budget=1).compile(*arguments)
    least = refusal.value.minimum_bytes
    gradient, empty = bl.jit(step, target=compiled_target, memory_budget=least)(*arguments)
    x = torch.tensor(arguments[0], requires_grad=True)
    torch.tanh(x @ torch.tensor(arguments[1])).amax(1).sum().backward()
    np.testing.assert_allclose(gradient, x.grad, rtol=1e-10)
    assert empty.shape == (0, 50)


@pytest.mark.parametrize("form", ["repeated", "vector", "matrix"])
def test_long_products_are_summed_in_blocks(target, form):
    """NumPy adds in order where BLAS cannot take an operand, and BLAS does in some layouts."""
    count, term = 100_003, np.float32(0.1)
    shape = {"repeated": (), "vector": (count, 3), "matrix": (count, 3)}[form]

    def product(x, y):
        x = bl.broadcast_to(x, (2, count)) if form == "matrix" else x
        return x @ (bl.broadcast_to(y, (count,)) if form == "repeated" else y)

    found = bl.jit(product, target=target)(np.full(count, term), np.ones(shape, np.float32))
    np.testing.assert_allclose(found, count * float(term), rtol=2e-5)


def test_a_carry_that_only_an_inner_loop_touches_stays_live(compiled_target):
    """The inner loop keeps it in two buffers by turns, and nothing reads it after the outer one."""

    def inner(h, w):
        return h @ w, bl.tanh(bl.tanh(h @ w.T) @ w) @ w

    def program(x, ws):
        return bl.scan(lambda h, _: bl.scan(inner, h, ws), bl.tanh(x), None, length=3)[1]

    rng = np.random.default_rng(0)
    x, ws = rng.normal(size=(8, 8)), rng.normal(size=(2, 8, 8)) / 3
    h, wanted = np.tanh(x), []
    for w in [*ws] * 3:
        wanted.append(np.tanh(np.tanh(h @ w.T) @ w) @ w)
        h = h @ w
    found = bl.jit(program, target=compiled_target)(x, ws)
    np.testing.assert_allclose(found, np.reshape(wanted, (3, 2, 8, 8)), rtol=1e-10)


def test_a_guard_on_a_varying_size_keeps_a_shifted_read_in_range(target):
    def shifted(x):
        t = x.shape[0]
        return bl.compute((t,), lambda i: bl.where((i + 2 >= 0) & (i + 2 < t), x[i + 2], 0))

    compiled = bl.jit(shifted, target=target, dynamic_axes={0: {0: bl.Dim("t", max=5)}})
    for n in (1, 2, 5):
        x = np.arange(1, n + 1, dtype=np.float32)
        assert compiled(x).tolist() == [*x[2:], 0, 0][:n]


def test_a_product_whose_operand_turns_out_to_be_constant(target):
    product = lambda a, b, w: (bl.sign(a @ b) + 1).T @ w
    a, b, w = (
        np.ones((16, 0), np.float32),
        np.ones((0, 5), np.float32),
        np.eye(16, dtype=np.float32),
    )
    np.testing.assert_array_equal(bl.jit(product, target=target)(a, b, w), np.ones((5, 16)))


def test_the_gradient_of_a_stride_under_narrow_bounds(target):
    gradient = bl.grad(lambda x: bl.sum(x[::2] ** 2))
    compiled = bl.jit(gradient, target=target, dynamic_axes={0: {0: bl.Dim("t", min=3, max=4)}})
    for n in (3, 4):
        np.testing.assert_array_equal(compiled(np.ones(n, np.float32)), [2, 0, 2, 0][:n])


def test_a_varying_size_guards_a_fixed_index(target):
    def fourth(x):
        return bl.compute([2], lambda i: bl.where(0 * i + 3 < x.shape[0], x[0 * i + 3], 0))

    compiled = bl.jit(fourth, target=target, dynamic_axes={0: {0: bl.Dim("t", max=6)}})
    for n, expected in ((3, 0), (4, 3)):
        np.testing.assert_array_equal(compiled(np.arange(n, dtype=np.float32)), [expected] * 2)


@pytest.mark.parametrize("vector_bytes", [32, 64])
def test_a_kept_row_has_room_for_the_whole_last_step_of_a_varying_length(vector_bytes, cpu_with):
    """A step of a sum in f64 is two vectors, and only a fixed length can leave the second out."""
    cpu_with(vector_bytes=vector_bytes)
    most, step = 129, vector_bytes // 4
    softmax = lambda xp, x: xp.exp(x) / xp.sum(xp.exp(x))
    axes = {0: {0: bl.Dim("n", max=most)}}
    compiled = bl.jit(lambda x: softmax(bl, x), target="cpu", dynamic_axes=axes)
    x = np.linspace(0, 1, most)
    (room,) = re.findall(r"simd.local : memref<(\d+)xf64>", compiled.compile(x).ir("simd"))
    assert int(room) >= most - 1 + step
    np.testing.assert_allclose(compiled(x), softmax(np, x), rtol=1e-14)
