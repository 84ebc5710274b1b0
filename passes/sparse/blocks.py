"""A few rows or columns of a sparse matrix, as a dense block. The entries are scattered into it.

X[rows]   ->   block[place[row[e]], column[e]] += x[e],  where place[rows[i]] = i
"""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import BOOL, I64, bytes_of, count_of, dtype_of, shape_of
from .entries import FEWER, HUGE, OfPattern, Scattered, indexed_axes


def block_of(b: ten.Builder, op: ten.SliceOp | ten.GatherOp, x: Scattered) -> SSAValue | None:
    """The result of `op`, whose input is `x`, unless that is much of the matrix or is huge."""
    is_small = 0 < FEWER * count_of(op.result) <= count_of(op.input) and bytes_of(op.result) < HUGE
    if not (is_small and isinstance(x.entries, OfPattern) and x.layout in ((0, 1), (1, 0))):
        return None
    if isinstance(op, ten.SliceOp):
        ranges = zip(shape_of(op.result), op.start.data, op.step.data, strict=True)
        lines = [b.add(b.mul(b.iota([n], 0, I64), step), start) for n, start, step in ranges]
        places = [_places(b, line, n, "strict") for line, n in zip(lines, shape_of(op.input))]
        return _scattered(b, x, dict(enumerate(places)), list(shape_of(op.result)))
    if len(op.indices) > 1 or op.batch_axes:  # single elements are looked up
        return None
    (axis,), (indices,), shape = op.axes.data, op.indices, list(shape_of(op.input))
    listed = b.reshape(indices, [math.prod(shape_of(indices))])
    places = _places(b, listed, shape[axis], op.mode.data)
    shape[axis] = shape_of(listed)[0]
    block = _scattered(b, x, {axis: places}, shape)
    # A line that is named twice has one place in the block, from which both are read.
    found = b.value(ten.GatherOp(places, [indices], [0], (), op.mode.data))
    return b.value(ten.GatherOp(block, [b.sub(found, 1)], [axis], (), "drop"))


def _places(b: ten.Builder, lines: SSAValue, extent: int, mode: str) -> SSAValue:
    """For each of `extent` rows, or columns, its place among `lines` from 1 on, or else 0."""
    numbers = b.add(b.iota(shape_of(lines), 0, I64), 1)
    return b.value(ten.ScatterOp("max", b.full([extent], 0, I64), numbers, [lines], [0], (), mode))


def _scattered(
    b: ten.Builder, x: Scattered, places: dict[int, SSAValue], shape: list[int]
) -> SSAValue:
    axes, dtype, indices = indexed_axes(x.layout), dtype_of(x.values), list[SSAValue]()
    for coordinate, axis in enumerate(axes):
        index = b.cast(x.entries.index(b, coordinate), I64)
        if axis in places:
            index = b.sub(b.value(ten.GatherOp(places[axis], [index], [0], (), "strict")), 1)
        indices.append(index)
    kind, updates = "max" if dtype is BOOL else "add", x.entries.masked(b, x.values)
    return b.value(ten.ScatterOp(kind, b.full(shape, 0, dtype), updates, indices, axes, (), "drop"))
