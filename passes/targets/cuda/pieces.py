"""The `pieces` strategy on CUDA. Most of it is in `targets/pieces/`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import Index
from ....dialects.target import Target
from ...nests import Reduce
from ...nests.foreach import Member
from ..pieces.lowering import PieceWriter, Placed, Visit
from ..pieces.strategy import Pieces
from ..pieces.work import count_pieces
from .base import Lanes
from .sizing import BLOCK, lanes_for
from .teams import Team, Term, across_lanes
from .threads import Threads


@dataclass(frozen=True)
class CudaPieces(Pieces):
    """Each tensor of a `foreach` is cut into pieces. A block strides along one in vectors."""

    chunks = range(1 << 11, (1 << 14) + 1)  # from 2 to 16 vectors of f32 for each thread
    pieces_per_thread = 8  # as many blocks as a multiprocessor can hold
    threads: ClassVar[int] = BLOCK

    lanes: Lanes
    """Elements of a vector. It must divide `chunk`, so that every piece is aligned."""
    tasks: int
    """Blocks: one for each piece."""

    @classmethod
    def for_chunk(cls, member: Member, chunk: int, total: int, target: Target) -> Self:
        lanes = lanes_for(member.nest, member.element, divides=False)
        return cls(chunk, lanes, count_pieces(member.sizes, chunk))

    def verify(self, member: Member, target: Target) -> None:
        pieces = count_pieces(member.sizes, self.chunk)
        require(self.tasks == pieces, f"these numbers need tasks = {pieces}")
        require(self.chunk % self.lanes == 0, "lanes must divide chunk")
        super().verify(member, target)

    def lower(self, code: Threads, placed: Placed, task: Index) -> None:
        BlockWriter(code, self.chunk, self.lanes).write(placed, self.work(placed.member), task)


class BlockWriter(PieceWriter):
    def __init__(self, code: Threads, chunk: int, lanes: int) -> None:
        super().__init__(code, chunk, lanes)
        self.team = Team(code, code.size)

    def is_leader(self) -> SSAValue | None:
        return self.team.is_leader()

    def walk(
        self, count: Index, lanes: int, reductions: Sequence[Reduce], visit: Visit
    ) -> Sequence[SSAValue]:
        code = self.team.code

        def added(totals: Sequence[SSAValue], position: Index) -> list[SSAValue]:
            return code.combine_each(reductions, totals, visit(position, None))

        def terms(totals: Sequence[SSAValue]) -> list[Term]:
            return [
                Term(x.kind, x.dtype, total) for x, total in zip(reductions, totals, strict=True)
            ]

        vectors, starts = (
            count // lanes,
            [code.identity(x.kind, x.dtype, lanes) for x in reductions],
        )
        with code.loop(vectors, starts, start=code.thread, step=code.size, unroll=1) as loop:
            loop.values = added(loop.values, loop.index * lanes + code.lane(lanes))
        totals = [across_lanes(code, term).value for term in terms(loop.values)]
        if lanes > 1:
            with code.when(code.below(code.thread, count % lanes), totals) as tail:
                tail.values = added(totals, vectors * lanes + code.thread)
            totals = tail.values
        return self.team.reduce(terms(totals))
