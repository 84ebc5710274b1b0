"""Rough costs of `ten` ops, for the passes that choose between storing and computing again."""

from typing import TypeGuard

from xdsl.ir import Operation, SSAValue

from ..dialects import ten
from ..dialects.ten.movement import Movement
from ..dialects.types import count_of

COSTLY_INSTRUCTIONS = 40
"""Past this many for one element, a trip to memory is cheaper than an elementwise op."""

_REARRANGING = (Movement, ten.PadOp, ten.ConcatOp, ten.GatherOp, ten.ConstantOp, ten.IotaOp)


def is_cheap(op: Operation) -> bool:
    """Whether `op` costs less to compute again, inside its user's kernel, than to store."""
    if isinstance(op, ten.Elementwise):
        return op.COST < COSTLY_INSTRUCTIONS
    return isinstance(op, _REARRANGING)


def is_heavy(op: Operation) -> bool:
    """Whether `op` reads its operands many times, so that they must be in memory."""
    return isinstance(op, ten.ScanOp) or bool(getattr(op, "flops", 0))


def is_view(op: object) -> TypeGuard[Movement]:
    return isinstance(op, Movement)


def viewed(value: SSAValue) -> SSAValue:
    """The tensor that `value` is a rearrangement of."""
    while is_view(op := value.owner):
        value = op.input
    return value


def work_of(op: Operation) -> int:
    """In floating-point operations, of which an instruction does two."""
    if isinstance(op, ten.ScanOp):
        return op.length.data * sum(map(work_of, op.body.ops))
    if isinstance(op, ten.Elementwise):
        return 2 * op.COST * count_of(op.result)
    return getattr(op, "flops", 0)
