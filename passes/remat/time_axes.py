"""Follows a loop's time axis through the ops round it, and cuts those ops along that axis.

An axis of time may have others merged in behind it, as in (time * batch, features).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.types import DType, dtype_of, shape_of, tensor
from ..loops.loop import is_movable

Axis = int | None


@dataclass(frozen=True)
class Cut:
    """The axis of time in each operand and result of an op. A result without one sums it up."""

    operands: tuple[Axis, ...]
    results: tuple[Axis, ...]


def cuts_of(op: Operation, length: int) -> list[Cut]:
    """Each way in which `op` can run on one chunk of `length` steps after another."""
    if isinstance(op, ten.ScanOp):
        if op.length.data != length or not is_movable(op):
            return []
        carries, sequences, invariants = map(len, op.split(op.inputs))
        operands = (None,) * carries + (0,) * sequences + (None,) * invariants
        return [Cut(operands, (None,) * carries + (0,) * (len(op.results) - carries))]
    if len(op.results) != 1:
        return []
    values, cuts = (*op.operands, *op.results), list[Cut]()
    for axes in _related_axes(op):
        extents = [shape_of(x)[axis] for x, axis in zip(values, axes) if axis is not None]
        if all(extent and extent % length == 0 for extent in extents):
            cuts.append(Cut(tuple(axes[:-1]), (axes[-1],)))
    return cuts


def _related_axes(op: Operation) -> list[Sequence[Axis]]:
    """For each independent axis of the work, its number in each operand and in the result."""
    shape, count = shape_of(op.results[0]), len(op.operands)

    def all_but(*busy: int) -> list[Sequence[Axis]]:
        return [[axis] * (count + 1) for axis in range(len(shape)) if axis not in busy]

    def find(axes: Sequence[object], axis: object) -> Axis:
        return axes.index(axis) if axis in axes else None

    match op:
        case ten.Elementwise() | ten.IotaOp():
            return all_but()
        case ten.ConcatOp() | ten.CumulateOp():
            return all_but(op.axis.data)
        case ten.ReverseOp():
            return all_but(*op.axes.data)
        case ten.SliceOp() | ten.PadOp():
            same = [axis for axis, n in enumerate(shape_of(op.input)) if n == shape[axis]]
            return [[axis, *[None] * (count - 1), axis] for axis in same]
        case ten.BroadcastOp():
            return [[find(op.axes.data, axis), axis] for axis in range(len(shape))]
        case ten.PermuteOp():
            return [[source, axis] for axis, source in enumerate(op.order.data)]
        case ten.ReshapeOp():
            source = shape_of(op.input)
            starts = {math.prod(source[:axis]): axis for axis, n in enumerate(source) if n > 1}
            places = ((starts.get(math.prod(shape[:axis])), axis) for axis in range(len(shape)))
            return [pair for pair in places if pair[0] is not None]
        case ten.ReduceOp():
            axes = range(len(shape_of(op.input)))
            kept = [axis for axis in axes if axis not in op.axes.data]
            folds = op.kind.data in ten.COMBINERS
            return [[axis, find(kept, axis)] for axis in axes if folds or axis in kept]
        case ten.ContractOp():
            return [[find(term, letter) for term in op.terms] for letter in op.extents]
        case ten.GatherOp() | ten.ScatterOp():
            indices, related = len(op.axes.data), list[Sequence[Axis]]()
            for axis in range(len(shape_of(op.operands[-1]))):
                batch = op.batch_axes[axis] if axis < len(op.batch_axes) else None
                if isinstance(op, ten.GatherOp):
                    related.append([batch, *[axis] * indices, axis])
                elif batch is not None or op.kind.data == "add":
                    related.append([batch, axis, *[axis] * indices, batch])
            return related
        case _:
            return []


def chunk_shape(value: SSAValue, axis: Axis, steps: int, length: int) -> list[int]:
    return [n // length * steps if at == axis else n for at, n in enumerate(shape_of(value))]


def on_chunk(
    op: Operation, operands: Sequence[SSAValue], shape: Sequence[int], dtype: DType | None = None
) -> Operation:
    """An op like `op`, on a chunk. It is no loop, and no iota along time."""
    properties, (result,) = dict(op.properties), op.results
    if isinstance(op, ten.SliceOp):
        changes = zip(op.stop.data, shape_of(result), shape, strict=True)
        properties["stop"] = ten.Ints.of(stop if old == new else new for stop, old, new in changes)
    type = tensor(shape, dtype or dtype_of(result))
    return op.create(
        operands=operands, result_types=[type], properties=properties, attributes=op.attributes
    )
