"""Types, constants and source lines while tracing, and the errors of a faulty program."""

import re
import subprocess
import sys
import threading

import numpy as np
import pytest

import backlit as bl

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def jit(function, **options):
    return bl.jit(function, target="numpy", **options)


@pytest.mark.parametrize(
    "a, b, result",
    [
        ("int8", "uint8", "int16"),
        ("uint32", "int8", "int64"),
        ("bool", "uint16", "uint16"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "float64", "float64"),
        ("bfloat16", 2.5, "bfloat16"),
        ("float64", 2.5, "float64"),
        ("uint8", 2, "uint8"),
        ("int8", 2.5, "float32"),
        ("bool", 2, "int64"),
        (1, 2.5, "float32"),
    ],
)
def test_promotion(a, b, result):
    a, b = (bl.ones(2, each) if isinstance(each, str) else each for each in (a, b))
    for product in (bl.multiply(a, b), bl.multiply(b, a), jit(bl.multiply)(a, b)):
        assert product.dtype.name == result
    assert bl.result_type(a, b).name == result


def test_a_numpy_float64_scalar_does_not_widen_an_array():
    assert jit(lambda x: np.sqrt(4) * x / np.sqrt(9))(X).dtype == np.float32
    assert bl.exp(np.float64(1)).dtype == np.float64


def test_a_number_argument_keeps_its_precision_and_does_not_recompile(target):
    traces = []

    def function(x, rate, count):
        traces.append(None)
        return x * (1 - rate), x[:1].astype(bl.int8) < count

    compiled = bl.jit(function, target=target)
    for rate, count in [(0.1, 300), (1e-12, -300)]:
        scaled, below = compiled(np.float64([1, 2]), rate, count)
        assert scaled.tolist() == [1 - rate, 2 * (1 - rate)] and below.tolist() == [count > 1]
    assert len(traces) == 1


def test_a_captured_array_is_held_once_and_read_when_it_is_used():
    def function(x):
        table = X.copy()
        first = x + table + table
        table[0] = -1
        return first, bl.scan(lambda carry, _: (carry + table, None), x, length=2)[0]

    first, second = jit(function)(X)
    np.testing.assert_array_equal(first, 3 * X)
    np.testing.assert_array_equal(second, [[-2, -1, 0], [9, 12, 15]])
    assert jit(function).compile(X).ir("grad").count("ten.constant [[") == 2


def test_ops_name_the_users_line_through_layers():
    def function(x):
        y = x + 1
        return bl.nn.layer_norm(y)

    module, start = jit(function).compile(X).module("grad"), function.__code__.co_firstlineno
    places = [op.location for op in module.walk() if op.name.startswith("ten.")]
    assert {(at.filename.data, at.line.data - start) for at in places} == {
        (__file__, 1),
        (__file__, 2),
    }


FAULTS = [
    (lambda x: x + x.T, "add cannot broadcast tensor<2x3xf32> and tensor<3x2xf32>"),
    (lambda x: x @ x, "matmul cannot multiply tensor<2x3xf32> and tensor<2x3xf32>"),
    (lambda x: bl.concat([x, x.T]), "cannot concatenate (tensor<2x3xf32>, tensor<3x2xf32>)"),
    (lambda x: bl.stack([x, x[0]]), "tensor<2x3xf32> and tensor<3xf32>"),
    (lambda x: bl.einsum("ij,jk", x, x), "'j' is both 3 and 2"),
    (lambda x: bl.einsum("ijk", x), "does not name every axis"),
    (lambda x: x.reshape(4, -1), "the sizes must multiply to 6"),
    (lambda x: x.sum(axis=2), "sum got axis 2 for tensor<2x3xf32>"),
    (lambda x: x[:0].max(), "over no elements"),
    (lambda x: x & x, "but has tensor<2x3xf32>"),
    (lambda x: x.astype(bl.int8) + 300, "300 is no value of tensor<i8>"),
    (lambda x: x.astype(complex), "no element type complex128"),
    (lambda x: x + {"a": 1}, "expected an array or a number, but got dict"),
    (lambda x: x if x.sum() > 0 else -x, "use bl.cond or bl.where in place of `if`"),
    (lambda x: x[: x.argmax()], "x[i + bl.arange(n)]"),
    (lambda x: float(x.sum()), "not those of math"),
    (lambda x: np.exp(x), "use backlit's functions, not NumPy's"),
    (lambda x: x[x > 0], "a shape that is not fixed"),
    (lambda x: x[x], "indices must be integers"),
    (lambda x: x.__setitem__(0, 1), "x.at[index].set(value)"),
    (lambda x: x.at[0].set(x), "cannot write tensor<2x3xf32> to a part"),
    (lambda x: bl.random.normal(x, 2), "bl.random.key(seed)"),
    (lambda x: bl.tree.map(bl.add, {"a": [x, x]}, {"a": [x]}), "['a'][1] is missing"),
]


@pytest.mark.parametrize("function, message", FAULTS)
def test_a_fault_is_named_at_the_users_line(function, message):
    with pytest.raises(bl.CompileError, match=re.escape(message)) as caught:
        jit(function)(X)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}:")


def test_a_number_used_as_a_size_suggests_static_argnums():
    with pytest.raises(bl.CompileError, match="static_argnums"):
        jit(bl.zeros)(3)


def test_an_index_out_of_range_is_an_index_error(target):
    with pytest.raises(IndexError, match="the index -3 is out of range for axis 0"):
        bl.jit(lambda x: x[-3], target=target)(X)
    read = lambda x, i: x[:, i]
    with pytest.raises(IndexError, match=f"test_tracing.py:{read.__code__.co_firstlineno}"):
        np.asarray(bl.jit(read, target=target)(X, np.int32([0, 3])))


def test_a_leaked_tracer_is_an_error():
    leaked = []
    jit(lambda x: leaked.append(x + 1))(X)

    def from_a_loop(x):
        bl.scan(lambda carry, row: (carry, leaked.append(row)), 0, x)
        return leaked[-1]

    for use in (lambda x: leaked[0] * x, jit(lambda x: leaked[0] * x), jit(from_a_loop)):
        with pytest.raises(bl.CompileError, match="outside the function or loop body"):
            use(X)


def test_code_under_grad_can_branch_outside_jit_but_not_drop_a_gradient():
    branching = bl.grad(lambda x: x * x if x > 0 else -x)
    assert (float(branching(3.0)), float(branching(-3.0))) == (6, -1)
    with pytest.raises(bl.CompileError, match="a Python float is needed"):
        bl.grad(lambda x: x * float(x))(3.0)


def test_each_thread_has_its_own_trace():
    results = []

    def function(x):
        thread = threading.Thread(target=lambda: results.append(bl.add(1, 2)))
        thread.start()
        thread.join()
        return x

    jit(function)(X)
    assert int(results[0]) == 3


def test_importing_loads_no_compiler_and_using_it_no_back_end():
    program = """
import sys, backlit as bl
assert "xdsl" not in sys.modules and "numpy" not in sys.modules
bl.nn.relu(bl.ones(2))
assert not {"ml_dtypes", "torch", "backlit.codegen", "backlit.runtime.cuda"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_the_methods_that_numpy_code_calls():
    def methods(x):
        rows = x.copy().take(np.array([1, 0]), axis=0).repeat(2, axis=1)
        zeros = x.__array_namespace__().zeros(2, device=x.device)
        return (rows / 3).round(), x.cumprod(1), *divmod(x, 4), *divmod(7, x + 1), zeros

    for found in (jit(methods)(X), methods(bl.asarray(X))):
        assert all(map(np.array_equal, found, methods(X)))


def test_the_gradient_of_a_zero_deviation_is_zero():
    gradient = bl.grad(lambda x: bl.std(x, axis=1).sum())(np.float32([[3, 3], [1, 5]]))
    assert gradient.tolist() == [[0, 0], [-0.5, 0.5]]
