"""Ops that no generic pass knows: one with all its rules, an extension's, and a silent one."""

import re
from pathlib import Path

import numpy as np
import pytest
from staging import assert_trees_close, normal, ops_named, staged_module
from window_sum import window_sum
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

import backlit as bl
from backlit.dialects import ten
from backlit.dialects.base import Op
from backlit.dialects.diagnostics import BudgetError, CompileError
from backlit.dialects.extension import ExtensionOp
from backlit.dialects.interfaces import PerElement
from backlit.dialects.types import shape_of
from backlit.frontend.tracing import Tracer, builder, value_of
from backlit.passes.autodiff import pullback
from backlit.passes.flops import count_flops
from backlit.passes.fuse import element_rule


def by_slices(x, size):
    return sum(x[..., k : x.shape[-1] - size + 1 + k] for k in range(size))


def recurrent(window):
    """With windows before the loop, on its inputs inside it, and in the recurrence."""

    def loss(w, u, xs):
        def step(h, x):
            h = bl.tanh(window(x, 2) @ w + window(h @ u, 3))
            return h, h

        start = bl.zeros((xs.shape[1], w.shape[1]), dtype=xs.dtype)
        return bl.mean(window(bl.scan(step, start, window(bl.sin(xs), 3))[1], 4) ** 2)

    return bl.value_and_grad(loss, (0, 1))


ARGUMENTS = normal(6, 17) / 4, normal(17, 19) / 8, normal(64, 5, 9)


def expected():
    return bl.jit(recurrent(by_slices), target="numpy")(*ARGUMENTS)


def test_the_op_runs_under_grad_and_in_a_scan(target):
    assert_trees_close(bl.jit(recurrent(window_sum), target=target)(*ARGUMENTS), expected(), 1e-11)


def test_the_op_runs_in_chunks_under_a_budget(compiled_target):
    stack = 64 * 5 * 17 * 8  # one state for each step
    jit = lambda n: bl.jit(recurrent(window_sum), target=compiled_target, memory_budget=n)
    with pytest.raises(BudgetError) as refusal:
        jit(1).compile(*ARGUMENTS)
    assert refusal.value.minimum_bytes < stack
    assert_trees_close(jit(refusal.value.minimum_bytes)(*ARGUMENTS), expected(), 1e-11)


def test_the_op_leaves_a_loop_with_the_product_that_it_feeds():
    module = staged_module(recurrent(window_sum), *ARGUMENTS, passes="autodiff,optimize-loops")
    outside = [
        op for op in ops_named(module, "trial.window_sum") if op.parent_op().name != "ten.scan"
    ]
    assert any(op.size.data == 2 and shape_of(op.input)[0] == 64 for op in outside)


def test_the_guide_shows_this_op():
    source = (Path(__file__).parent / "window_sum.py").read_text()
    guide = (Path(__file__).parents[1] / "docs" / "adding-an-op.md").read_text()
    listings = re.findall(r"^```py\n(.*?)^```", guide, re.M | re.S)
    assert listings and all(listing in source for listing in listings)


@irdl_op_definition
class CubeOp(ExtensionOp, PerElement):
    name = "trial.cube"
    input = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def expand(self, b, x):
        return [b.mul(b.mul(x, x), x)]

    @property
    def instructions(self):
        return 2


@pullback(CubeOp)
def cube_pullback(b, op, dy):
    return (b.chain(dy, b.mul(3, b.mul(op.input, op.input))),)


@element_rule(CubeOp)
def cube_element(flow, op, element):
    x = flow.element(op.input, element.at, element.guards)
    return flow.apply("mul", flow.apply("mul", x, x), x)


@irdl_op_definition
class SilentOp(Op):
    name = "trial.silent"
    input = operand_def()
    result = result_def()


def applied(op_type, x):
    value = value_of(x)
    return Tracer(builder().value(op_type.create(operands=[value], result_types=[value.type])))


def cubes(w, xs):
    return bl.sum(bl.scan(lambda h, x: (h * w * applied(CubeOp, x), None), w, xs)[0])


def test_an_extension_with_interfaces_is_recomputed_and_stays_whole():
    passes = "autodiff,expand-extensions"
    module = staged_module(bl.grad(cubes), normal(5), normal(3, 5), passes=passes)
    assert [len(ops_named(loop, "trial.cube")) for loop in ops_named(module, "ten.scan")] == [1, 1]


def test_an_extension_with_a_lowering_runs(target):
    w, xs = normal(5), normal(3, 5)
    gradient = bl.jit(bl.grad(cubes), target=target)(w, xs)
    assert_trees_close(gradient, 4 * w**3 * np.prod(xs**3, axis=0), 1e-12)


def test_an_op_that_says_nothing_is_neither_erased_nor_merged_nor_moved():
    def unused(w, xs):
        bl.scan(lambda h, x: (applied(SilentOp, w) + applied(SilentOp, w), None), w, xs)
        return w

    module = staged_module(unused, normal(5), normal(3, 5), passes="simplify,optimize-loops")
    parents = [op.parent_op() for op in ops_named(module, "trial.silent")]
    assert len(parents) == 2 and all(isinstance(op, ten.ScanOp) for op in parents)


def test_an_op_that_says_nothing_is_refused_by_name():
    silent = lambda x: applied(SilentOp, x)
    with pytest.raises(CompileError, match=r"'trial\.silent'.* states no cost"):
        count_flops(staged_module(silent, normal(5)).ops.first.body.block)
    with pytest.raises(CompileError, match=r"'trial\.silent' cannot be put into a kernel"):
        staged_module(silent, normal(5), passes="fuse")
    with pytest.raises(TypeError, match="must be Pure and implement HasCost"):
        element_rule(SilentOp)(cube_element)
