"""Which tensors before attention are in memory."""

from xdsl.ir import SSAValue

from ....dialects import ten
from ....dialects.types import count_of, shape_of
from ...editing import before_barrier


def source_of(operand: SSAValue) -> SSAValue:
    """The tensor to store, so that `operand` is a load that varies along its last two axes."""
    value, is_last = operand, True  # whether those are the last two axes of `value` too
    while True:
        op, shape = value.owner, shape_of(value)
        if isinstance(op, ten.BarrierOp):
            value = before_barrier(value)
            continue
        if not isinstance(op, ten.ReshapeOp | ten.PermuteOp | ten.SliceOp | ten.BroadcastOp):
            return value
        last = {len(shape) - 2, len(shape) - 1}
        if isinstance(op, ten.PermuteOp):
            is_last &= set(op.order.data[-2:]) == last
        elif not isinstance(op, ten.SliceOp):
            is_last &= shape_of(op.input)[-2:] == shape[-2:]
        if isinstance(op, ten.BroadcastOp) and not (is_last and set(op.axes.data[-2:]) == last):
            return value
        value = op.input


def transposed_arrays(op: ten.Attending) -> list[SSAValue]:
    """The small arrays that the region reads through a permute of their last axis.

    In place they would be gathered, once for each matrix that shares them.
    """
    found: list[SSAValue] = []
    for value in op.arrays:
        while isinstance(move := value.owner, ten.ReshapeOp | ten.BroadcastOp):
            value = move.input
        is_shared = 2 * count_of(value) <= op.points
        is_turned = isinstance(move, ten.PermuteOp) and move.order.data[-1] != max(move.order.data)
        found += [value] if is_shared and is_turned else []
    return found
