"""From a task of a `kern.foreach` to its pieces, and the passes over each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ....dialects import shared
from ....dialects.index import Index
from ....dialects.types import I64, buffer
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Buffer, Reduce
from ...nests.foreach import Member, Walk
from ...rounding import ceil_div
from .work import Work

Visit = Callable[[Index, SSAValue | None], Sequence[SSAValue]]
"""Does the work at a position, under a mask, and gives a term of each reduction."""


class Placed(NamedTuple):
    """A member, and where its parts of the launch's two tables start."""

    member: Member
    operands: Mapping[Buffer, int]
    work_start: int


class PieceWriter(ABC):
    """Builds one member's code. A target says how a task walks along a piece."""

    def __init__(self, code: Code, chunk: int, lanes: int) -> None:
        self.code, self.chunk, self.lanes = code, chunk, lanes

    @abstractmethod
    def walk(
        self, count: Index, lanes: int, reductions: Sequence[Reduce], visit: Visit
    ) -> Sequence[SSAValue]:
        """Visits range(count) in vectors of up to `lanes`, and gives the reductions' results."""

    def is_leader(self) -> SSAValue | None:
        """The mask of the one thread of a task that stores what all of them know."""
        return None

    def _word(self, position: Index, highest: int) -> Index:
        return self.code.variable(self.code.load(self.code.buffers[1], position), highest + 1)

    def write(self, placed: Placed, work: Work, task: Index) -> None:
        if not work.starts:
            return self._piece(placed, work, task)
        pieces, at = len(work.rows), task + placed.work_start + len(work.words) - len(work.starts)
        with self.code.loop(self._word(at + 1, pieces), start=self._word(at, pieces)) as loop:
            self._piece(placed, work, self.code.variable(self.code.index(loop.index), pieces))

    def _piece(self, placed: Placed, work: Work, piece: Index) -> None:
        code, member = self.code, placed.member
        rows, chunk, longest = len(member.sizes), self.chunk, max(member.sizes)
        row = self._word(piece + placed.work_start + 2 * rows, rows - 1)
        size = self._word(row + placed.work_start, longest)
        first = self._word(row + placed.work_start + rows, len(work.rows) - 1)
        number = code.variable(code.index(piece - first), ceil_div(longest, chunk))
        count = code.variable(
            code.index(code.minimum(chunk, size - number * chunk)), min(chunk, longest) + 1
        )
        memory = {
            x: self._resolve(placed, x, row, number * chunk, count) for x in member.kernel.buffers
        }
        start = Point(code, memory, {member.row: row})
        is_first = code.below(number, 1)
        with code.when(None if member.walks else is_first):
            if totals := [x for x in member.nest.of_type(Reduce) if member.piece in x.over]:

                def visit(position: Index, mask: SSAValue | None) -> Sequence[SSAValue]:
                    point = start.at({member.piece: first + position}, mask)
                    return point.values([node.args[0] for node in totals])

                parts = self.walk((size + (chunk - 1)) // chunk, 1, totals, visit)
                start.known |= zip(totals, parts, strict=True)
            for walk in member.walks:
                self._pass(member, walk, start, count)
            for store in member.row_stores:
                start.value(store.value)
                mask = code.both(self.is_leader(), None if member.piece in store.axes else is_first)
                start.at({member.piece: piece}, mask).store([store])

    def _resolve(
        self, placed: Placed, x: Buffer, row: Index, start: Index, count: Index
    ) -> SSAValue:
        """A parameter's memory. That of a row's tensor is only the piece."""
        code, member = self.code, placed.member
        is_list = x in member.lists
        ref = code.load(code.buffers[0], (row if is_list else 0) + placed.operands[x])
        if is_list and x.count > 1:
            ref = code.apply("add", I64, ref, code.index(start * x.dtype.bytes, I64))
            length, type = code.index(count, I64), buffer(min(self.chunk, x.count), x.dtype)
        else:
            length, type = code.constant(x.count, I64), buffer(x.count, x.dtype)
        return code.effect(shared.ResolveOp, (ref, length), (type,))[0]

    def _pass(self, member: Member, walk: Walk, start: Point, count: Index) -> None:
        def visit(position: Index, mask: SSAValue | None) -> Sequence[SSAValue]:
            return self._visit(walk, start.at({member.element: position}, mask), position)

        start.hoist(walk.roots)
        results = self.walk(count, self.lanes, walk.reductions, visit)
        start.known |= zip(walk.reductions, results, strict=True)

    def _visit(self, walk: Walk, point: Point, position: Index) -> Sequence[SSAValue]:
        for store in walk.reloads:
            memory = point.memory[store.buffer]
            point.known[store.value] = self.code.load(memory, position, mask=point.mask)
        return self._finish(walk, point)

    def _finish(self, walk: Walk, point: Point) -> Sequence[SSAValue]:
        """Does a pass's stores at one point, and gives a term of each of its reductions."""
        terms = point.values(walk.roots)[len(walk.stores) :]
        point.store(walk.stores)
        return terms
