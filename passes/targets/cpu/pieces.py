"""The `pieces` strategy on a CPU. Most of it is in `targets/pieces/`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from ....dialects.index import Index
from ....dialects.target import Target
from ...lowering import Code
from ...nests import Reduce
from ...nests.foreach import Member
from ...rounding import ceil_div
from ..pieces.lowering import PieceWriter, Placed, Visit
from ..pieces.strategy import Pieces
from ..pieces.work import count_pieces
from .loops import fold
from .sizing import lanes_for

RUN = 4096
"""Vectors that are walked forwards, which is how the hardware prefetches best."""


@dataclass(frozen=True)
class CpuPieces(Pieces):
    """Each tensor of a `foreach` is cut into pieces, and a task walks along its own in vectors."""

    chunks = range(1 << 13, (1 << 16) + 1)  # enough to pay for a task; few enough to stay in L2
    pieces_per_thread = 16  # many, since tensors of all sizes make uneven pieces

    @classmethod
    def keeps_rows_whole(cls, longest: int, total: int, target: Target) -> bool:
        """They stay whole if the longest is at most half of a thread's work."""
        return target.threads == 1 or 2 * longest * target.threads <= total

    @classmethod
    def for_chunk(cls, member: Member, chunk: int, total: int, target: Target) -> Self:
        of_all_members = min(target.threads * cls.pieces_per_thread, total // cls.chunks.start)
        own = ceil_div(of_all_members * sum(member.sizes), total)
        tasks = max(1, min(count_pieces(member.sizes, chunk), own))
        return cls(chunk, lanes_for(member.nest, member.element, target), tasks)

    def lower(self, code: Code, placed: Placed, task: Index) -> None:
        _VectorWriter(code, self.chunk, self.lanes).write(placed, self.work(placed.member), task)


class _VectorWriter(PieceWriter):
    def walk(
        self, count: Index, lanes: int, reductions: Sequence[Reduce], visit: Visit
    ) -> Sequence[SSAValue]:
        code, lane = self.code, self.code.lane(lanes)

        def step(start: Index, mask: SSAValue | None) -> list[SSAValue]:
            pairs = zip(reductions, visit(start + lane, mask), strict=True)
            terms = (
                code.select(mask, x, code.identity(node.kind, node.dtype)) for node, x in pairs
            )
            return [code.splat(term, lanes) for term in terms]

        vectors, widths = count // lanes, [lanes] * len(reductions)
        if reductions:
            totals = fold(code, vectors, reductions, widths, lambda n: step(n * lanes, None))
        else:
            # From the end, where what an earlier pass over a long row read is still in the cache.
            totals, runs = [], (vectors + (RUN - 1)) // RUN
            with code.loop(runs) as run:
                first = code.variable(code.index(runs - 1 - run.index), max(runs.high, 1)) * RUN
                with code.loop(code.minimum(RUN, vectors - first)) as loop:
                    step((first + loop.index) * lanes, None)
        if lanes > 1:
            with code.when(code.below(0, count % lanes), totals) as tail:
                terms = step(vectors * lanes, code.below(lane, count % lanes))
                tail.values = code.combine_each(reductions, totals, terms)
            totals = tail.values
        pairs = zip(reductions, totals, strict=True)
        return [code.combine_lanes(node.kind, node.dtype, total) for node, total in pairs]
