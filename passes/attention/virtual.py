"""Finds the tensors that are as large as attention's scores, and that no pass may store."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.ten.movement import Movement
from ...dialects.types import count_of

_POINTWISE = (ten.Elementwise, Movement, ten.PadOp, ten.GatherOp, ten.IotaOp, ten.BarrierOp)


def virtual_values(ops: Iterable[Operation]) -> set[SSAValue]:
    """The extras of the attention among `ops`, and the large values that they are computed from.

    Each element of one follows from a few other elements, so attention's kernel computes it.
    """
    pending = [
        (extra, op.score_shape[-2] * op.score_shape[-1])
        for op in ops
        if isinstance(op, ten.Attending)
        for extra in op.extras.values()
    ]
    found: set[SSAValue] = set()
    while pending:
        value, large = pending.pop()
        if value in found or count_of(value) < large or not _is_pointwise(op := value.owner):
            continue
        assert isinstance(op, Operation)
        found.add(value)
        if isinstance(op, ten.BarrierOp):
            pending.append((op.inputs[op.outputs.index(value)], large))  # pyright: ignore[reportArgumentType]
        else:
            pending += ((x, large) for x in op.operands[isinstance(op, ten.GatherOp) :])
    return found


def _is_pointwise(op: object) -> bool:
    if isinstance(op, ten.ConstantOp):
        return op.is_splat
    return isinstance(op, _POINTWISE) or (isinstance(op, ten.ComputeOp) and not op.over.data)
