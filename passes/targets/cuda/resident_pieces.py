"""All passes of a `foreach` in one cooperative launch, with the rows in shared memory between them.

The blocks work in rounds. In a round, each has one piece of some row:

    read the piece, write what is final, and keep what later passes need in shared memory
    leave the piece's part of each reduction in scratch memory
    wait for the whole grid, and add the parts of the row in one order
    go on with the next pass, from shared memory

So LAMB reads the weights, the gradients and the moments once: 7 values move for a weight, not 10.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from xdsl.ir import SSAValue

from ....dialects import shared, simt
from ....dialects.base import require
from ....dialects.index import Guard, Index
from ....dialects.target import Target
from ....dialects.types import I64, buffer
from ...lowering.points import Point
from ...nests import Buffer, Node, Reduce, ancestors
from ...nests.foreach import Member, Walk
from ..pieces.lowering import Placed
from ..pieces.rounds import GRAIN, Turn, turns_of
from .pieces import BlockWriter, CudaPieces
from .sizing import lanes_for
from .threads import Threads

_BYTES_FOR_A_REDUCTION = 2 * simt.MAX_THREADS // simt.WARP * I64.bytes
"""Of shared memory: a word from each warp, for the piece and then for the row."""


@dataclass(frozen=True)
class ResidentPieces(CudaPieces):
    """One block on each multiprocessor takes a piece through all passes, in shared memory.

    The blocks meet at a barrier of the whole grid after each pass that has reductions.
    """

    name = "resident_pieces"
    example = "bl.foreach(lambda x: x / bl.sum(x * x), [f32[100000], f32[300, 7]])"
    selected_by = "cooperative_foreach"
    threads = simt.MAX_THREADS
    is_cooperative = True

    chunk: int
    """Elements of a piece that stay in shared memory, a multiple of 128. A row that is too long
    for all the blocks has longer pieces, whose remainder is read again.
    """
    tasks: int
    """Blocks: at most one for each multiprocessor."""

    @classmethod
    def choose(cls, member: Member, total: int, target: Target) -> list[Member] | None:
        """For several passes over tensors of more than one piece, but only where the target has
        `cooperative_foreach = 1`.
        """
        if len(member.walks) < 2 or max(member.sizes) <= cls.chunks[-1]:
            return None
        strategy = cls.for_chunk(member, _most_kept(member, target), total, target)
        if strategy.chunk < GRAIN:
            return None
        nest = replace(member.nest, scratch=Buffer(strategy._scratch_words(member), I64))
        assert nest.scratch is not None
        kernel = replace(
            member.kernel, nests=[nest], outputs=[*member.kernel.outputs, nest.scratch]
        )
        return [strategy.apply(replace(member, kernel=kernel))]

    @classmethod
    def for_chunk(cls, member: Member, chunk: int, total: int, target: Target) -> Self:
        lanes = lanes_for(member.nest, member.element, divides=False)
        chunk = min(chunk, max(member.sizes)) // GRAIN * GRAIN
        return cls(chunk, lanes, target.multiprocessors)

    def _scratch_words(self, member: Member) -> int:
        """Rounds alternate between two halves, since a block may be a round ahead of another."""
        return 2 * self.tasks * len(_reductions(member))

    def verify(self, member: Member, target: Target) -> None:
        require(member.piece.extent == 1 and len(member.walks) > 1, "it needs several passes")
        require(self.tasks <= target.multiprocessors, "there are more tasks than multiprocessors")
        require(self.chunk % GRAIN == 0, f"chunk must be a multiple of {GRAIN}")
        most = _most_kept(member, target)
        require(self.chunk <= most, f"shared memory holds {most} elements")
        words, scratch = self._scratch_words(member), member.nest.scratch
        fits = scratch and scratch.dtype is I64 and scratch.count >= words
        require(fits, f"it needs a scratch of {words} i64")

    def table(self, member: Member) -> list[int]:
        return list(chain(*turns_of(member.sizes, self.chunk, self.tasks)))

    def lower(self, code: Threads, placed: Placed, task: Index) -> None:
        _RoundWriter(code, self, placed).write_rounds(task)


def _reductions(member: Member) -> list[Reduce]:
    return [node for walk in member.walks for node in walk.reductions]


def _kept(member: Member) -> list[list[Node]]:
    """For each pass, the values that it takes from earlier ones."""
    depths, reductions, taken = member.depths, set(_reductions(member)), list[list[Node]]()
    for number, walk in reversed(list(enumerate(member.walks))):
        earlier = {x for x in member.nest.nodes if depths[x] < number}
        roots = walk.roots + [x for x in chain(*taken) if depths[x] == number]
        read = chain(roots, *(x.args for x in ancestors(roots, earlier | reductions)))
        taken.insert(
            0, [*dict.fromkeys(x for x in read if x in earlier and member.element in x.axes)]
        )
    return taken


def _most_kept(member: Member, target: Target) -> int:
    """The elements of a piece that fit a block's shared memory."""
    room = target.shared_bytes - _BYTES_FOR_A_REDUCTION * len(_reductions(member))
    return room // max(1, sum(node.dtype.bytes for node in set(chain(*_kept(member)))))


class _RoundWriter(BlockWriter):
    def __init__(self, code: Threads, strategy: ResidentPieces, placed: Placed) -> None:
        self.turns = turns_of(placed.member.sizes, strategy.chunk, strategy.tasks)
        super().__init__(code, max(turn.length for turn in self.turns), strategy.lanes)
        self.placed, self.tasks, self.room = placed, strategy.tasks, strategy.chunk
        self.taken = _kept(placed.member)
        kept = dict.fromkeys(chain(*self.taken))
        self.kept = {node: code.shared(self.room, node.dtype) for node in kept}

    def write_rounds(self, task: Index) -> None:
        code, placed, member = self.team.code, self.placed, self.placed.member
        with code.loop(len(self.turns) // self.tasks, unroll=1) as round:
            at = (round.index * self.tasks + task) * len(Turn._fields) + placed.work_start
            columns = enumerate(zip(*self.turns))
            row, start, count, first, pieces = (self._word(at + n, max(xs)) for n, xs in columns)
            tensors = (x for x in member.kernel.buffers if x is not member.nest.scratch)
            memory = {x: self._resolve(placed, x, row, start, count) for x in tensors}
            point, half = Point(code, memory, {member.row: row}), round.index % 2 * self.tasks
            for number, walk in enumerate(member.walks):
                parts = self._resident_pass(number, walk, point, count)
                if walk.reductions:
                    totals = self._totals(walk.reductions, parts, half + task, half + first, pieces)
                    point.known |= zip(walk.reductions, totals, strict=True)
            is_first = code.both(code.below(start, 1), code.below(0, count))
            point.values([store.value for store in member.row_stores])
            point.at({}, code.both(self.is_leader(), is_first)).store(member.row_stores)
            code.barrier()  # the next piece's last elements may be another thread's

    def _resident_pass(
        self, number: int, walk: Walk, start: Point, count: Index
    ) -> Sequence[SSAValue]:
        """A thread reads back only what it has kept itself, so this needs no barrier."""
        code, member = self.code, self.placed.member
        made = [node for node in self.kept if member.depths[node] == number]

        def visit(position: Index, mask: SSAValue | None) -> Sequence[SSAValue]:
            def from_shared() -> Sequence[SSAValue]:
                known = {x: code.load(self.kept[x], position) for x in self.taken[number]}
                point = start.at({member.element: position}, known=known)
                for node, value in zip(made, point.values(made), strict=True):
                    code.store(value, self.kept[node], position)
                return self._finish(walk, point)

            def from_memory() -> Sequence[SSAValue]:
                return self._visit(walk, start.at({member.element: position}), position)

            fits = code.holds([Guard(0, position, self.room)]) if self.chunk > self.room else None
            return code.choose(fits, from_shared, from_memory)

        start.hoist([*walk.roots, *made])
        return self.walk(count, self.lanes, walk.reductions, visit)

    def _totals(
        self,
        reductions: Sequence[Reduce],
        parts: Sequence[SSAValue],
        own: Index,
        first: Index,
        pieces: Index,
    ) -> Sequence[SSAValue]:
        """Leaves the block's parts at `own` in scratch, and adds `pieces` of them from `first`."""
        code, places = self.code, [*map(self._scratch_for, reductions)]
        for part, place in zip(parts, places, strict=True):
            code.store(part, place, own, self.is_leader())
        code.effect(simt.GridBarrierOp)
        visit = lambda position, _: [code.load(place, first + position) for place in places]
        return self.walk(pieces, 1, reductions, visit)

    def _scratch_for(self, node: Reduce) -> SSAValue:
        code, member, count = self.code, self.placed.member, 2 * self.tasks
        assert member.nest.scratch is not None
        base = code.load(code.buffers[0], self.placed.operands[member.nest.scratch])
        offset = code.constant(_reductions(member).index(node) * count * I64.bytes, I64)
        operands = code.apply("add", I64, base, offset), code.constant(count, I64)
        return code.effect(shared.ResolveOp, operands, (buffer(count, node.dtype),))[0]
