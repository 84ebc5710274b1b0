"""Rough costs of `ten` ops, for the passes that choose between storing and computing again."""

from typing import TypeGuard

from xdsl.ir import Operation, SSAValue
from xdsl.traits import IsTerminator

from ..dialects.interfaces import (
    HasCost,
    PerElement,
    has_trait,
)
from ..dialects.ten.movement import Movement
from .editing import body_ops
from .flops import costly_parts

COSTLY_INSTRUCTIONS = 40
"""Past this many for one element, a trip to memory is cheaper than an elementwise op."""


def is_cheap(op: Operation) -> bool:
    """Whether `op` costs less to compute again, inside its user's kernel, than to store."""
    return isinstance(op, PerElement) and op.instructions < COSTLY_INSTRUCTIONS


def is_heavy(op: Operation) -> bool:
    """Whether `op` is a contraction, a loop or unknown, so that its operands must be in memory."""
    return op.flops > 0 if isinstance(op, HasCost) else not has_trait(op, IsTerminator)


def is_view(op: object) -> TypeGuard[Movement]:
    return isinstance(op, Movement)


def viewed(value: SSAValue) -> SSAValue:
    """The tensor that `value` is a rearrangement of."""
    while is_view(op := value.owner):
        value = op.input
    return value


def work_of(op: Operation) -> int:
    """In floating-point operations, of which an instruction does two."""
    if isinstance(op, HasCost):
        return op.flops or 2 * op.instructions * op.points
    return sum(runs * sum(map(work_of, body_ops(block))) for block, runs in costly_parts(op))
