"""What both lowerings of `kern.foreach` share: from a task to its pieces, and their passes.

The lowered kernel has two parameters, both constant: the launch operand of each tensor of the
call, and the members' `Work`. So it has the same code for any number of tensors.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.ir import Attribute, SSAValue

from ...dialects import shared
from ...dialects.index import Index
from ...dialects.types import I64, buffer
from ..nests import Buffer, Reduce
from ..nests.foreach import Member, Walk
from ..rounding import ceil_div
from .code import Code
from .points import Point

Visit = Callable[[Index, SSAValue | None], Sequence[SSAValue]]
"""Does the work at a position, under a mask, and gives a term of each reduction."""


def table_types(members: Sequence[Member]) -> list[Attribute]:
    tensors = sum(each.length_of(x) for each in members for x in each.kernel.buffers)
    return [buffer(tensors, I64), buffer(sum(len(each.work.words) for each in members), I64)]


@dataclass
class _Placed:
    """A member, and where its parts of the two tables start."""

    member: Member
    operands: dict[Buffer, int]
    work: int


class Pieces(ABC):
    """Writes the kernel. A target says how a task walks along a piece."""

    def __init__(self, code: Code) -> None:
        self.code = code

    @abstractmethod
    def walk(
        self, count: Index, lanes: int, reductions: Sequence[Reduce], visit: Visit
    ) -> Sequence[SSAValue]:
        """Visits range(count) in vectors of up to `lanes`, and gives the reductions' results."""

    def is_leader(self) -> SSAValue | None:
        """The mask of the one thread of a task that stores what all of them know."""
        return None

    def write(self, members: Sequence[Member], task: Index) -> None:
        code, operands, count, work, first = self.code, dict[Buffer, int](), 0, 0, 0
        for side in ("inputs", "outputs"):
            for each in members:
                for parameter in getattr(each.kernel, side):
                    operands[parameter], count = count, count + each.length_of(parameter)
        for each in members:
            with code.portion(task, first, each.tasks) as own:
                self._task(_Placed(each, operands, work), own)
            first, work = first + each.tasks, work + len(each.work.words)

    def _word(self, position: Index, highest: int) -> Index:
        return self.code.variable(self.code.load(self.code.buffers[1], position), highest + 1)

    def _task(self, placed: _Placed, task: Index) -> None:
        work = placed.member.work
        if not work.starts:
            return self._piece(placed, task)
        pieces, at = len(work.rows), task + placed.work + len(work.words) - len(work.starts)
        with self.code.loop(self._word(at + 1, pieces), start=self._word(at, pieces)) as loop:
            self._piece(placed, self.code.variable(self.code.index(loop.index), pieces))

    def _piece(self, placed: _Placed, piece: Index) -> None:
        code, member = self.code, placed.member
        rows, chunk, longest = len(member.sizes), member.chunk, max(member.sizes)
        row = self._word(piece + placed.work + 2 * rows, rows - 1)
        size = self._word(row + placed.work, longest)
        first = self._word(row + placed.work + rows, len(member.work.rows) - 1)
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
        self, placed: _Placed, x: Buffer, row: Index, start: Index, count: Index
    ) -> SSAValue:
        """A parameter's memory. That of a row's tensor is only the piece."""
        code, member = self.code, placed.member
        is_list = x in member.lists
        ref = code.load(code.buffers[0], (row if is_list else 0) + placed.operands[x])
        if is_list and x.count > 1:
            ref = code.apply("add", I64, ref, code.index(start * x.dtype.bytes, I64))
            length, type = code.index(count, I64), buffer(min(member.chunk, x.count), x.dtype)
        else:
            length, type = code.constant(x.count, I64), buffer(x.count, x.dtype)
        return code.effect(shared.ResolveOp, (ref, length), (type,))[0]

    def _pass(self, member: Member, walk: Walk, start: Point, count: Index) -> None:
        assert member.nest.schedule is not None

        def visit(position: Index, mask: SSAValue | None) -> Sequence[SSAValue]:
            point = start.at({member.element: position}, mask)
            for store in walk.reloads:
                point.known[store.value] = self.code.load(
                    point.memory[store.buffer], position, mask=mask
                )
            terms = point.values(walk.roots)[len(walk.stores) :]
            point.store(walk.stores)
            return terms

        start.hoist(walk.roots)
        results = self.walk(count, member.nest.schedule["lanes"], walk.reductions, visit)
        start.known |= zip(walk.reductions, results, strict=True)
