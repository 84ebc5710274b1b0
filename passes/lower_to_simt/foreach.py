"""`kern.foreach` on CUDA: a block takes one piece, and its threads stride along it in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import kern, simt
from ...dialects.index import Index
from ...dialects.types import I32
from ..lowering.foreach import Pieces, Visit, table_types
from ..nests import Reduce
from ..nests.foreach import Member
from ..schedule.cuda_sizes import BLOCK
from .teams import Team, Term, across_lanes
from .threads import Threads


def foreach_kernel(op: kern.ForeachOp, members: list[Member]) -> simt.KernelOp:
    code = Threads(table_types(members), BLOCK, [False, False], op.location)
    blocks = sum(each.tasks for each in members)
    _Block(code).write(members, code.identifier(simt.BlockOp, blocks, I32))
    return simt.KernelOp(op.sym_name.data, code.finish(), blocks, BLOCK, code.shared_bytes)


class _Block(Pieces):
    def __init__(self, code: Threads) -> None:
        super().__init__(code)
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
