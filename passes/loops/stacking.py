"""Rewrites ops of a loop's body to work on all steps at once, along a new first axis."""

import math
from collections.abc import Iterable
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    Forwarding,
    HasAxisMaps,
    is_pure,
)
from ...dialects.sizes import bound
from ...dialects.types import dtype_of, shape_of
from ..editing import ancestors, copy, mark_recomputed, respecified
from ..flops import RECOMPUTED
from .loop import Loop

OpT = TypeVar("OpT", bound=Operation)

WIDE = 512
"""A product with more rows than this in one step gains no speed from having the other steps'."""


def is_stackable(op: Operation, varying: set[SSAValue]) -> bool:
    """Whether `op` can run for all steps at once, and is a plain enough op to be worth it.

    An update in place would get a copy of its whole operand for each step.
    """
    if not (isinstance(op, HasAxisMaps) and is_pure(op)) or isinstance(op, Forwarding):
        return False
    if op.regions or not op.operands or len(op.results) != 1 or op.updated_operand is not None:
        return False
    return op.needs_batch_axis([x in varying for x in op.operands]) is not None


def is_thin_product(op: Operation, varying: set[SSAValue]) -> bool:
    """Whether `op` multiplies a few rows that vary by a matrix that does not."""
    if not isinstance(op, ten.ContractOp) or (op.lhs in varying) == (op.rhs in varying):
        return False
    left, right, result = op.terms
    fixed = right if op.lhs in varying else left
    rows = math.prod(op.extents[letter] for letter in result if letter not in fixed)
    return bound(rows) <= WIDE and any(letter not in result for letter in fixed)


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

    def summed(self, op: ten.ContractOp, lhs: SSAValue, rhs: SSAValue) -> ten.ContractOp:
        """The sum of a product over the steps of two stacks, in f32. It is not yet inserted."""
        left, right, result = op.batched_terms(lhs, rhs)
        spec, wide = f"{left},{right}->{result[1:]}", dtype_of(op.result).accumulator
        return self._inherit(respecified(op, spec, lhs, rhs, dtype=wide))

    def _inherit(self, op: OpT) -> OpT:
        if RECOMPUTED in self.loop.op.attributes:
            mark_recomputed([op])
        return op

    def _stack(self, op: Operation) -> SSAValue:
        assert isinstance(op, HasAxisMaps)
        needs = op.needs_batch_axis([x in self.varying for x in op.operands])
        assert needs is not None
        pairs = zip(op.operands, needs, strict=True)
        operands = [self.stack(x) if is_needed else self.fixed[x] for x, is_needed in pairs]
        new = op.batched(operands, self.loop.length)
        new.attributes |= op.attributes
        return self.b.value(self._inherit(new))


def known_ahead(loop: Loop, varying: set[SSAValue]) -> set[SSAValue]:
    """The varying values whose every step can be computed from the loop's operands alone."""
    values = set(loop.sequences)
    for op in loop.body.ops:
        inputs = [x for x in op.operands if x in varying]
        if inputs and values.issuperset(inputs) and is_stackable(op, varying):
            values.update(op.results)
    return values
