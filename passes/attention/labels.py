"""Follows axes through the ops that move them, by giving each a label."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.types import shape_of

Labels = tuple[int | None, ...]
"""One for each axis of a tensor. An axis of size 1 has None."""

MOVES = (ten.PermuteOp, ten.ReshapeOp, ten.BroadcastOp)


def numbered(value: SSAValue) -> Labels:
    return tuple(None if extent == 1 else n for n, extent in enumerate(shape_of(value)))


def real(labels: Labels) -> list[int]:
    return [label for label in labels if label is not None]


def of_operand(op: Operation, labels: Labels) -> Labels | None:
    """From those of the result of one of `MOVES`. None if it splits or joins axes."""
    shape = shape_of(op.operands[0])
    if isinstance(op, ten.PermuteOp):
        return tuple(labels[axis] for axis in ten.inverse_order(op.order.data))
    if isinstance(op, ten.BroadcastOp):
        return tuple(
            None if n == 1 else labels[a] for a, n in zip(op.axes.data, shape, strict=True)
        )
    return _reshaped(labels, op.results[0], op.operands[0])


def of_result(op: Operation, labels: Labels) -> Labels | None:
    """From those of the operand of one of `MOVES`. None if it splits, joins or adds axes."""
    if isinstance(op, ten.PermuteOp):
        return tuple(labels[axis] for axis in op.order.data)
    return _reshaped(labels, op.operands[0], op.results[0])


def _reshaped(labels: Labels, source: SSAValue, target: SSAValue) -> Labels | None:
    if [n for n in shape_of(source) if n != 1] != [n for n in shape_of(target) if n != 1]:
        return None
    rest = iter(real(labels))
    return tuple(None if extent == 1 else next(rest) for extent in shape_of(target))


def arranged(
    b: ten.Builder,
    value: SSAValue,
    labels: Labels,
    wanted: Sequence[int | None],
    extents: Mapping[int | None, int],
) -> SSAValue:
    """`value` with the axes `wanted`. It repeats along those that it lacks."""
    present = [label if label in labels else None for label in wanted]
    if len(labels) != len(wanted):
        rest = iter(real(labels))
        labels = tuple(None if label is None else next(rest) for label in present)
        value = b.reshape(value, [extents[label] for label in labels])
    ones = (axis for axis, label in enumerate(labels) if label is None)
    order = [next(ones) if label is None else labels.index(label) for label in present]
    return b.broadcast(b.permute(value, order), [extents[label] for label in wanted])
