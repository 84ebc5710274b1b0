"""Lists of places in a tensor, and how to read a tensor at them and to add into one.

An entry has some *coordinates*, such as its row and its column. A `Layout` says which coordinate
indexes each axis of a tensor. What is read has the entries first, and then the other axes:

    x: [m, k], layout (0, None)   ->   [entries, k], which is x[row[e], k]
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import sparse, ten
from ...dialects.sizes import bound
from ...dialects.sparse.ops import from_front, to_front
from ...dialects.ten.constants import Number
from ...dialects.ten.indexing import Indexing
from ...dialects.types import BOOL, I32, I64, dtype_of, shape_of

Layout = tuple[int | None, ...]

HUGE = 256 << 20
"""Bytes from which a sparse matrix is made dense only on request."""
FEWER = 2
"""Work is done at listed places only if they are this many times fewer than all places."""
FEWER_DOTS = 16
"""The same for a product of which both operands are gathered, since that is no matmul. Tuned."""


def indexed_axes(layout: Layout) -> list[int]:
    """In the order of their coordinates."""
    return [axis for _, axis in sorted((c, n) for n, c in enumerate(layout) if c is not None)]


def coordinates_of(layout: Layout) -> list[int]:
    return sorted(c for c in layout if c is not None)


def other_axes(layout: Layout) -> list[int]:
    return [axis for axis, coordinate in enumerate(layout) if coordinate is None]


class Entries(ABC):
    count: int
    is_distinct = False
    """Whether no place is listed twice."""

    def shape_at(self, x: SSAValue, layout: Layout) -> tuple[int, ...]:
        return (self.count, *(shape_of(x)[axis] for axis in other_axes(layout)))

    def read(self, b: ten.Builder, x: SSAValue, layout: Layout) -> SSAValue:
        if not indexed_axes(layout):
            return b.broadcast(x, self.shape_at(x, layout))
        return self._read(b, x, layout)

    def _read(self, b: ten.Builder, x: SSAValue, layout: Layout) -> SSAValue:
        indices = [self.index(b, each) for each in coordinates_of(layout)]
        return b.value(ten.GatherOp(x, indices, indexed_axes(layout), (), "strict"))

    @abstractmethod
    def index(self, b: ten.Builder, coordinate: int) -> SSAValue: ...

    @abstractmethod
    def saves_work(self, op: Operation, layout: Layout) -> bool:
        """Whether `op` is better done at the entries, if nothing needs all of its result."""

    def repeats(self, op: Operation) -> bool:
        """Whether `op` is better done again at the entries, even if its whole result is there."""
        return False

    def masked(self, b: ten.Builder, x: SSAValue, fill: Number = 0) -> SSAValue:
        """`x`, with `fill` at those of the list that stand for no place."""
        return x

    def combine(
        self, b: ten.Builder, kind: str, x: SSAValue, layout: Layout, shape: Sequence[int]
    ) -> SSAValue:
        """A tensor of `shape`, into which the values `x` are combined. It undoes `read`."""
        nothing = ten.identity(kind, dtype_of(x))
        if not indexed_axes(layout):
            return b.reduce(kind, self.masked(b, x, nothing), [0])
        indices = [self.index(b, each) for each in coordinates_of(layout)]
        start, updates = b.full(shape, nothing, dtype_of(x)), self.masked(b, x, nothing)
        return b.value(ten.ScatterOp(kind, start, updates, indices, indexed_axes(layout)))


class OfPattern(Entries):
    """The entries of a sparse matrix. What it builds keeps the pattern, for `autodiff` to see."""

    is_distinct = True

    def __init__(self, pattern: SSAValue) -> None:
        self.pattern, self.count = pattern, shape_of(pattern)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OfPattern) and other.pattern is self.pattern

    def __hash__(self) -> int:
        return hash(self.pattern)

    def index(self, b: ten.Builder, coordinate: int) -> SSAValue:
        return sparse.line_of(b, self.pattern, coordinate)

    def saves_work(self, op: Operation, layout: Layout) -> bool:
        """What has only rows, or only columns, is usually smaller than the list."""
        return len(indexed_axes(layout)) == 2

    def masked(self, b: ten.Builder, x: SSAValue, fill: Number = 0) -> SSAValue:
        return sparse.masked(b, x, self.pattern, 0, fill)

    def _read(self, b: ten.Builder, x: SSAValue, layout: Layout) -> SSAValue:
        axes, others = indexed_axes(layout), other_axes(layout)
        if len(axes) == 1:
            side = sparse.SIDES[coordinates_of(layout)[0]]
            return b.value(sparse.TakeOp(to_front(b, x, *axes), self.pattern, side))
        values = b.value(sparse.SampleOp(b.permute(x, [*others, *axes]), self.pattern))
        return to_front(b, values, len(others))

    def combine(
        self, b: ten.Builder, kind: str, x: SSAValue, layout: Layout, shape: Sequence[int]
    ) -> SSAValue:
        axes, others = indexed_axes(layout), other_axes(layout)
        if not axes:
            return super().combine(b, kind, x, layout, shape)
        sides = [shape[axis] for axis in axes]
        if len(axes) == 1:
            side = sparse.SIDES[coordinates_of(layout)[0]]
            return from_front(b, b.value(sparse.FoldOp(kind, x, self.pattern, side, *sides)), *axes)
        matrix = b.value(sparse.MatrixOp(from_front(b, x, len(others)), self.pattern, sides))
        return b.permute(matrix, ten.inverse_order([*others, *axes]))


class Listed(Entries):
    """The places that a gather or a scatter names. Its batch axes are its first coordinates."""

    def __init__(self, op: Indexing) -> None:
        self.indices, self.mode = op.operands[-len(op.axes.data) :], op.mode.data
        self.shape, self.location = shape_of(self.indices[0]), op.location
        self.count, self.batch = math.prod(self.shape), len(op.batch_axes)
        self.extents = [shape_of(op.operands[0])[n] for n in (*op.batch_axes, *op.axes.data)]
        self._checked: dict[int, SSAValue] = {}

    @staticmethod
    def layout_of(op: Indexing) -> Layout:
        axes = (*op.batch_axes, *op.axes.data)
        return tuple(
            axes.index(axis) if axis in axes else None
            for axis in range(len(shape_of(op.operands[0])))
        )

    @property
    def is_checked(self) -> bool:
        """Whether an index out of range would still be noticed, in all that was built."""
        given = range(self.batch, len(self.extents))
        return self.mode in ("clamp", "drop") or self._checked.keys() >= set(given)

    def index(self, b: ten.Builder, coordinate: int) -> SSAValue:
        if coordinate not in self._checked:
            outer, b.location = b.location, self.location
            extent = self.extents[coordinate]
            dtype = I32 if bound(extent) <= I32.highest else I64
            if coordinate < self.batch:
                index = b.iota(self.shape, coordinate, dtype)
            else:
                index = self._gathered(b, b.iota([extent], 0, dtype), coordinate)
            self._checked[coordinate], b.location = b.reshape(index, [self.count]), outer
        return self._checked[coordinate]

    def _gathered(self, b: ten.Builder, x: SSAValue, coordinate: int) -> SSAValue:
        given = self.indices[coordinate - self.batch]
        return b.value(ten.GatherOp(x, [given], [0], (), self.mode))

    def masked(self, b: ten.Builder, x: SSAValue, fill: Number = 0) -> SSAValue:
        for coordinate in range(self.batch, len(self.extents)) if self.mode == "drop" else ():
            is_kept = self._gathered(b, b.full([self.extents[coordinate]], 1, BOOL), coordinate)
            x = b.select(b.broadcast(b.reshape(is_kept, [self.count]), shape_of(x), [0]), x, fill)
        return x

    def is_fewer(self, layout: Layout, times: int) -> bool:
        places = math.prod(bound(self.extents[each]) for each in coordinates_of(layout))
        return 0 < bound(self.count) * times <= places

    def saves_work(self, op: Operation, layout: Layout) -> bool:
        if not isinstance(op, ten.ContractOp):
            return self.is_fewer(layout, FEWER)
        *terms, result = op.terms
        indexed = {result[axis] for axis in indexed_axes(layout)}
        gathers_both = all(indexed.intersection(term) for term in terms)
        return self.is_fewer(layout, FEWER_DOTS if gathers_both else FEWER)


class Scattered(NamedTuple):
    """A tensor that is zero, but for `values` which are added in at some entries."""

    values: SSAValue
    entries: Entries
    layout: Layout
