"""Rough costs of `ten` ops, for the passes that choose between storing and computing again."""

from xdsl.ir import Operation

from ..dialects import ten
from ..dialects.ten.movement import Movement

COSTLY_INSTRUCTIONS = 40
"""Past this many for one element, a trip to memory is cheaper than an elementwise op."""

_REARRANGING = (Movement, ten.PadOp, ten.ConcatOp, ten.GatherOp, ten.ConstantOp, ten.IotaOp)


def is_cheap(op: Operation) -> bool:
    """Whether `op` costs less to compute again, inside its user's kernel, than to store."""
    if isinstance(op, ten.Elementwise):
        return op.COST < COSTLY_INSTRUCTIONS
    return isinstance(op, _REARRANGING)
