"""Rewrites ops of a loop's body to work on all steps at once, along a new first axis."""

import math
import string
from collections.abc import Iterable
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.ten.movement import Movement
from ...dialects.types import DType, dtype_of, shape_of
from ..editing import ancestors, copy, mark_recomputed, respecified
from ..flops import RECOMPUTED
from .loop import Loop

OpT = TypeVar("OpT", bound=Operation)

WIDE = 512
"""A product with more rows than this in one step gains no speed from having the other steps'."""


def is_stackable(op: Operation, varying: set[SSAValue]) -> bool:
    match op:
        case ten.PadOp():
            return op.value not in varying
        case ten.GatherOp():
            return op.input in varying or not op.batch_axes
        case _:
            simple = ten.Elementwise, Movement, ten.ConcatOp, ten.ReduceOp, ten.CumulateOp
            return isinstance(op, (*simple, ten.ContractOp))


def is_thin_product(op: Operation, varying: set[SSAValue]) -> bool:
    """Whether `op` multiplies a few rows that vary by a matrix that does not."""
    if not isinstance(op, ten.ContractOp) or (op.lhs in varying) == (op.rhs in varying):
        return False
    left, right, result = op.terms
    fixed = right if op.lhs in varying else left
    rows = math.prod(op.extents[letter] for letter in result if letter not in fixed)
    return rows <= WIDE and any(letter not in result for letter in fixed)


class Stacking:
    """Builds, outside a loop, what its body computes.

    `stacks` holds all steps of the varying values, and `fixed` the others as they are.
    """

    def __init__(self, loop: Loop, b: ten.Builder) -> None:
        self.b, self.loop, self.varying = b, loop, loop.varying()
        self.stacks = dict(loop.sequences)
        self.fixed = dict(loop.invariants)

    def build(self, values: Iterable[SSAValue]) -> None:
        for op in ancestors(values, lambda x: x in self.stacks or x in self.fixed):
            self.b.location = op.location
            if op.results[0] in self.varying:
                self.stacks[op.results[0]] = self._stack(op)
            else:
                self._inherit(copy(self.b, op, self.fixed))

    def stack(self, value: SSAValue) -> SSAValue:
        self.build([value])
        if value in self.varying:
            return self.stacks[value]
        return self.b.broadcast(self.fixed[value], (self.loop.length, *shape_of(value)))

    def contract(
        self, op: ten.ContractOp, is_summed: bool = False, dtype: DType | None = None
    ) -> ten.ContractOp:
        """The product at each step, or its sum over the steps. It is not yet inserted."""
        self.build(op.operands)
        time = next(each for each in "t" + string.ascii_letters if each not in op.spec.data)
        left, right = (time * (x in self.varying) + t for x, t in zip(op.operands, op.terms))
        operands = (self.stacks[x] if x in self.varying else self.fixed[x] for x in op.operands)
        spec = f"{left},{right}->{time * (not is_summed)}{op.terms[2]}"
        return self._inherit(respecified(op, spec, *operands, dtype=dtype))

    def _inherit(self, op: OpT) -> OpT:
        if RECOMPUTED in self.loop.op.attributes:
            mark_recomputed([op])
        return op

    def _stack(self, op: Operation) -> SSAValue:
        b, shape = self.b, (self.loop.length, *shape_of(op.results[0]))
        if isinstance(op, ten.ContractOp):
            return b.value(self.contract(op))
        if isinstance(op, ten.GatherOp):
            indices, axes, mode = [*map(self.stack, op.indices)], op.axes.data, op.mode.data
            if op.input not in self.varying:
                return b.value(ten.GatherOp(self.fixed[op.input], indices, axes, (), mode))
            batch = 0, *_later(op.batch_axes)
            return b.value(ten.GatherOp(self.stacks[op.input], indices, _later(axes), batch, mode))
        x = self.stack(op.operands[0])
        match op:
            case ten.Elementwise():
                return b.value(
                    type(op)(x, *map(self.stack, op.inputs[1:]), dtype=dtype_of(op.result))
                )
            case ten.ConcatOp():
                return b.concat([x, *map(self.stack, op.inputs[1:])], op.axis.data + 1)
            case ten.BroadcastOp():
                return b.broadcast(x, shape, (0, *_later(op.axes.data)))
            case ten.ReshapeOp():
                return b.reshape(x, shape)
            case ten.PermuteOp():
                return b.permute(x, (0, *_later(op.order.data)))
            case ten.ReverseOp():
                return b.value(ten.ReverseOp(x, _later(op.axes.data)))
            case ten.SliceOp():
                return b.slice(
                    x, (0, *op.start.data), (shape[0], *op.stop.data), (1, *op.step.data)
                )
            case ten.PadOp():
                low, high, gaps = ((0, *each.data) for each in (op.low, op.high, op.interior))
                return b.pad(x, low, high, gaps, self.fixed[op.value])
            case ten.ReduceOp():
                return b.reduce(op.kind.data, x, _later(op.axes.data))
            case _:
                assert isinstance(op, ten.CumulateOp)
                is_reversed = op.reverse is not None
                return b.value(ten.CumulateOp(op.kind.data, x, op.axis.data + 1, is_reversed))


def _later(axes: Iterable[int]) -> list[int]:
    return [axis + 1 for axis in axes]


def known_ahead(loop: Loop, varying: set[SSAValue]) -> set[SSAValue]:
    """The varying values whose every step can be computed from the loop's operands alone."""
    values = set(loop.sequences)
    for op in loop.body.ops:
        inputs = [x for x in op.operands if x in varying]
        if inputs and values.issuperset(inputs) and is_stackable(op, varying):
            values.update(op.results)
    return values
