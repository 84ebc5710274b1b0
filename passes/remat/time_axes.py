"""The ways to cut an op along a loop's time axis, which follow from its axis maps.

An axis of time may have others merged in behind it, as in (time * batch, features).
"""

from __future__ import annotations

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import Axis, AxisMap, Forwarding, HasAxisMaps, is_pure, same_axes
from ...dialects.types import shape_of


def cuts_of(op: Operation, length: int) -> list[AxisMap]:
    """Each way in which `op` can run on one chunk of `length` steps after another."""
    if not is_pure(op):
        return []
    if isinstance(op, ten.ScanOp):  # its chunks are not independent: the carries join them
        carries, sequences, invariants = map(len, op.split(op.inputs))
        operands = (None,) * carries + (0,) * sequences + (None,) * invariants
        results = (None,) * carries + (0,) * (len(op.results) - carries)
        return [AxisMap(operands, results)] if op.length.data == length else []
    # A barrier holds what a checkpoint keeps, and that stays whole.
    if not isinstance(op, HasAxisMaps) or isinstance(op, Forwarding) or len(op.results) != 1:
        return []
    maps = op.axis_maps()
    if isinstance(op, ten.IotaOp):  # a phase knows where its chunk starts, and counts from there
        maps += same_axes(op, [op.axis.data])
    return [each for each in maps if _divides(length, op, each)]


def _divides(length: int, op: Operation, cut: AxisMap) -> bool:
    places = zip((*op.operands, *op.results), cut.operands + cut.results, strict=True)
    extents = (shape_of(x)[axis] for x, axis in places if axis is not None)
    return all(extent and extent % length == 0 for extent in extents)


def chunk_shape(value: SSAValue, axis: Axis, steps: int, length: int) -> list[int]:
    return [n // length * steps if at == axis else n for at, n in enumerate(shape_of(value))]
