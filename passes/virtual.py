"""Finds the tensors that are as large as attention's scores, and that no pass may store."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from ..dialects import ten
from ..dialects.ten.movement import Movement
from ..dialects.types import count_of
from .editing import before_barrier

_POINTWISE = (ten.Elementwise, Movement, ten.PadOp, ten.GatherOp, ten.IotaOp, ten.BarrierOp)


def virtual_values(ops: Iterable[Operation]) -> set[SSAValue]:
    """The extras of the attention among `ops`, and the large values that they are computed from.

    Each element of one follows from a few other elements, so attention's kernel computes it.
    """
    return {value for value in score_sized(ops) if _is_pointwise(value.owner)}


def score_sized(ops: Iterable[Operation]) -> dict[SSAValue, int]:
    """The virtual values and the large ones that they read, with the size of one score matrix."""
    pending: list[tuple[SSAValue, int]] = []
    for op in ops:
        if isinstance(op, ten.Attending):
            pending += ((x, op.score_shape[-2] * op.score_shape[-1]) for x in op.extras.values())
        elif isinstance(op, ten.ScanOp) and (inner := score_sized(op.body.ops)):
            pairs = zip(op.split(op.body.block.args)[2], op.split(op.inputs)[2], strict=True)
            pending += ((x, inner[argument]) for argument, x in pairs if argument in inner)
    found: dict[SSAValue, int] = {}
    while pending:
        value, large = pending.pop()
        if value in found or count_of(value) < large:
            continue
        found[value], op = large, value.owner
        if isinstance(op, ten.BarrierOp):
            pending.append((before_barrier(value), large))
        elif isinstance(op, Operation) and _is_pointwise(op):
            pending += ((x, large) for x in op.operands[isinstance(op, ten.GatherOp) :])
    return found


def _is_pointwise(op: object) -> bool:
    if isinstance(op, ten.ConstantOp):
        return op.is_splat
    return isinstance(op, _POINTWISE) or (isinstance(op, ten.ComputeOp) and not op.over.data)
