"""Accumulates the terms of one cotangent, without building the zeros that most of them hold.

The gradients of slices are pads, which are joined; those of gathers are scatters into zeros,
which land in the sum of the others:

    pad(a, high=4) + pad(b, low=4)   ->  concat(a, b)
    x + scatter_add(zeros, u, i)     ->  scatter_add(x, u, i)
"""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import bound, surely
from ...dialects.types import I32, dtype_of, layout_of, real_count_of, shape_of
from ..editing import copy, splat_of


class Sum:
    def __init__(self) -> None:
        self.dense: SSAValue | None = None
        self.pads: defaultdict[int, list[ten.PadOp]] = defaultdict(list)
        self.scatters: list[ten.ScatterOp] = []

    def add(self, b: ten.Builder, term: SSAValue) -> None:
        op = term.owner
        is_new = term.first_use is None and op.parent is b.block
        if is_new and isinstance(op, ten.PadOp) and (axis := _only_axis(op)) is not None:
            self.pads[axis].append(op)
        elif is_new and isinstance(op, ten.ScatterOp) and _adds_to_zeros(op):
            self.scatters.append(op)
        else:
            self._add_dense(b, term)

    def total(self, b: ten.Builder) -> SSAValue:
        for axis, pads in self.pads.items():
            for term in _joined(b, pads, axis):
                self._add_dense(b, term)
        for op in self.scatters:
            if self.dense is not None:
                self.dense = copy(b, op, {op.input: self.dense}).results[0]
            else:
                self.dense = _as_select(b, op) if _is_one_to_a_row(op) else op.result
        self.pads.clear()
        self.scatters.clear()
        assert self.dense is not None
        return self.dense

    def _add_dense(self, b: ten.Builder, term: SSAValue) -> None:
        self.dense = term if self.dense is None else b.add(self.dense, term)


def _only_axis(op: ten.PadOp) -> int | None:
    """The axis at whose ends `op` puts zeros, if it does nothing else."""
    axes = [axis for axis, ends in enumerate(zip(op.low.data, op.high.data)) if any(ends)]
    is_plain = len(axes) == 1 and not any(op.interior.data) and splat_of(op.value) == 0
    return axes[0] if is_plain else None


def _adds_to_zeros(op: ten.ScatterOp) -> bool:
    return op.kind.data == "add" and splat_of(op.input) == 0 and op.updates is not op.input


def _joined(b: ten.Builder, pads: Sequence[ten.PadOp], axis: int) -> list[SSAValue]:
    """Terms with the same sum as `pads`: one for those that do not overlap, and the others."""
    if len(pads) == 1:
        return [pads[0].result]
    shape, dtype = layout_of(pads[0].result)

    def zeros(extent: int) -> list[SSAValue]:
        return [b.full((*shape[:axis], extent, *shape[axis + 1 :]), 0, dtype)] if extent else []

    pieces: list[SSAValue] = []
    overlapping: list[SSAValue] = []
    last = (-1, 0)
    for op in sorted(pads, key=lambda op: (bound(op.low.data[axis]), -bound(op.high.data[axis]))):
        start, stop = op.low.data[axis], shape[axis] - op.high.data[axis]
        if (start, stop) == last:
            pieces[-1] = b.add(pieces[-1], op.input)
        elif surely(start >= last[1]):
            pieces += [*zeros(start - last[1]), op.input]
            last = start, stop
        else:
            overlapping.append(op.result)
    return [b.concat(pieces + zeros(shape[axis] - last[1]), axis), *overlapping]


def _is_one_to_a_row(op: ten.ScatterOp) -> bool:
    """Whether each row along the last axis gets one update, as from picking a label's entry."""
    *rows, extent = shape_of(op.input)
    return (
        op.batch_axes == tuple(range(len(rows)))
        and 0 != real_count_of(op.updates) * extent == real_count_of(op.input)
        and bound(extent) < I32.highest
    )


def _as_select(b: ten.Builder, op: ten.ScatterOp) -> SSAValue:
    """select(column == index, update, 0), which fuses into its users and so is never stored."""
    shape = shape_of(op.input)
    rows = shape[:-1]
    # Gathering the column's number applies the mode; 0 is what a dropped index reads.
    numbers = b.add(b.iota(shape[-1:], 0, I32), 1)
    chosen = b.value(ten.GatherOp(numbers, op.indices, [0], mode=op.mode.data))
    chosen, updates = (
        b.broadcast(b.reshape(each, rows), shape, range(len(rows))) for each in (chosen, op.updates)
    )
    is_chosen = b.apply("eq", b.broadcast(numbers, shape), chosen)
    return b.select(is_chosen, updates, b.full(shape, 0, dtype_of(updates)))
