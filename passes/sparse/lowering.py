"""Writes the `sparse` ops out as gathers and sorted scatters.

A sum over each column needs its values in column-major order. Where nothing else reads them, they
are computed in that order at once, and never stored.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsTerminator

from ...dialects import sparse, ten
from ...dialects.budget import format_size
from ...dialects.diagnostics import CompileError
from ...dialects.interfaces import HasCost, has_trait
from ...dialects.sparse import Line
from ...dialects.ten.movement import Movement
from ...dialects.types import MAX_ELEMENTS, bytes_of, count_of, shape_of
from ..editing import barrier_ids, erase_dead, inline, users
from .entries import HUGE, Entries, Layout, indexed_axes
from .sinking import Read, Root, sink

CACHED = 2 << 20
"""Bytes of values that one gather can put in any order without waiting for memory."""
NEARLY_DENSE = 8
"""A matrix with an entry in one of this many places may be made dense at any size."""


class ByColumns(Entries):
    """The entries in column-major order. Their coordinates are their number, row and column."""

    def __init__(self, pattern: SSAValue, barrier_ids: Iterator[int]) -> None:
        self.pattern, self.count = pattern, shape_of(pattern)[1]
        self._barrier_ids = barrier_ids

    def index(self, b: ten.Builder, coordinate: int) -> SSAValue:
        if coordinate == 0:
            return sparse.column_order(b, self.pattern)
        return sparse.line_of(b, self.pattern, Line.ROWS_IN_ORDER + coordinate - 1)

    def _read(self, b: ten.Builder, x: SSAValue, layout: Layout) -> SSAValue:
        if bytes_of(x) < CACHED or len(layout) > 1:
            return super()._read(b, x, layout)
        x = sparse.moved(b, x, self.pattern, Line.FIRST_MOVE)
        stored = b.insert(ten.BarrierOp([x], next(self._barrier_ids)))
        stored.attributes[ten.STORED] = UnitAttr()
        return sparse.moved(b, stored.results[0], self.pattern, Line.SECOND_MOVE)

    def saves_work(self, op: Operation, layout: Layout) -> bool:
        return bool(indexed_axes(layout))

    def repeats(self, op: Operation) -> bool:
        """A vector for each entry is dearer to store and to gather than to compute."""
        if isinstance(op, sparse.TakeOp):
            return op.pattern is self.pattern
        is_scaling = isinstance(op, ten.ContractOp) and op.is_scaling
        return (is_scaling or isinstance(op, ten.Elementwise)) and len(shape_of(op.results[0])) > 1


def lower_block(block: Block) -> None:
    if not any(isinstance(op, sparse.AtEntries | sparse.Assembly) for op in block.ops):
        return
    roots: dict[Operation, Root] = {}
    orders: dict[SSAValue, ByColumns] = {}
    ids = barrier_ids(block.get_toplevel_object())  # pyright: ignore[reportArgumentType]
    for op in [op for op in block.ops if isinstance(op, sparse.FoldOp)]:
        entries = orders.setdefault(op.pattern, ByColumns(op.pattern, ids))
        gathers = [each for each in inline(op, op.expansion()) if isinstance(each, ten.GatherOp)]
        for gather in gathers[-1:]:  # the one that puts the values in order
            layout = (0, *[None] * len(gather.other_axes))
            roots[gather] = Root(Read(gather.input, entries, layout), lambda b, x: x)
    sink(block, roots)
    erase_dead(block)
    for op in [op for op in block.ops if isinstance(op, sparse.AtEntries | sparse.Assembly)]:
        if isinstance(op, sparse.MatrixOp) and not op.dense:
            _refuse_huge(op)
        inline(op, op.expansion())


def _refuse_huge(op: sparse.MatrixOp) -> None:
    if bytes_of(op.result) < HUGE or count_of(op.input) * NEARLY_DENSE >= count_of(op.result):
        return
    user: Operation = op
    while (user is op or isinstance(user, Movement)) and user.results[0].first_use:
        user = users(user.results[0])[0]
    what = "returning this as an array" if has_trait(user, IsTerminator) else f"'{user.name}'"
    sides = " x ".join(map(str, op.sides))
    raise CompileError(
        op if has_trait(user, IsTerminator) else user,
        f"{what} would make a sparse {sides} matrix dense, which takes "
        f"{format_size(bytes_of(op.result))}",
        hint="to work on the entries alone, write X.with_data(f(X.data)); for the dense matrix, "
        "ask for it with X.toarray(), or in IR with 'dense'",
    )


def check_sizes(block: Block) -> None:
    """A matrix may be past the limit of a tensor only as long as it is never made."""
    for op in block.ops:
        if isinstance(op, HasCost) and op.results and count_of(op.results[0]) > MAX_ELEMENTS:
            problem = f"{op.results[0].type} is past the limit of 2^40 elements"
            raise CompileError(op, problem, hint="only its entries at a sparse matrix can be read")
