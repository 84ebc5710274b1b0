"""A structured op that is added from outside, as docs/adding-an-op.md shows. No pass knows it."""

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.irdl import irdl_op_definition, operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from backlit.dialects.base import Int, Op, require
from backlit.dialects.interfaces import HasAxisMaps, HasCost, Linear, same_axes
from backlit.dialects.types import count_of, layout_of, shape_of, tensor
from backlit.frontend.tracing import Tracer, builder, value_of
from backlit.passes.autodiff import pullback
from backlit.passes.fuse import indices_of, nest_rule
from backlit.runtime.interpreter import rule


@irdl_op_definition
class WindowSumOp(Op, HasCost, HasAxisMaps):
    """The sum of each `size` neighbours along the last axis."""

    name = "trial.window_sum"
    input = operand_def(TensorType)
    size = prop_def(Int)
    result = result_def(TensorType)
    traits = traits_def(Pure(), Linear())
    SYNTAX = "$input of $size"

    def __init__(self, input, size):
        self.setup([input], [self.infer(input, size)], size=Int(size))

    def verify_(self):
        self.expect(self.infer(self.input, self.size.data))

    @staticmethod
    def infer(input, size):
        shape, dtype = layout_of(input)
        require(shape and 0 < size <= shape[-1], f"no window of {size} fits {input.type}")
        return tensor((*shape[:-1], shape[-1] - size + 1), dtype)

    @property
    def points(self):
        return count_of(self.result) * self.size.data

    @property
    def instructions(self):
        return 1

    @property
    def combiner(self):
        return "add"

    def axis_maps(self):
        return same_axes(self, range(len(shape_of(self.input)) - 1))

    def batched(self, operands, size):
        return WindowSumOp(operands[0], self.size.data)


@rule(WindowSumOp)
def evaluate_window_sum(op, x):
    windows = np.lib.stride_tricks.sliding_window_view(x, op.size.data, axis=-1)
    return windows.sum(axis=-1, dtype=np.float64).astype(x.dtype)


@pullback(WindowSumOp)
def window_sum_pullback(b, op, dy):
    """y = window_sum(x)  =>  dx = window_sum(dy with size - 1 zeros at each end)"""
    ends = [0] * (len(shape_of(dy)) - 1) + [op.size.data - 1]
    return (b.value(WindowSumOp(b.pad(dy, ends, ends), op.size.data)),)


@nest_rule(WindowSumOp)
def window_sum_nests(b, op):
    """y[i, j] = sum(k) x[i, j + k]"""
    axes, over = b.axes(shape_of(op.result)), b.axes([op.size.data])
    *rows, j = indices_of(axes)
    term = b.element(op.input, (*rows, j + over[0].index))
    return [b.nest(op.result, axes, b.fold("add", term, over), over)]


def window_sum(x, size):
    return Tracer(builder().value(WindowSumOp(value_of(x), size)))
