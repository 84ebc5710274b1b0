"""`kern.foreach` on the CPU: a task walks along each of its pieces in vectors."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects import kern, simd
from ...dialects.index import Index
from ..lowering import Code
from ..lowering.foreach import Pieces, Visit, table_types
from ..nests import Reduce
from ..nests.foreach import Member
from .loops import fold

RUN = 4096
"""Vectors that are walked forwards, which is how the hardware prefetches best."""


def foreach_kernel(op: kern.ForeachOp, members: list[Member]) -> simd.KernelOp:
    code, tasks = Code(simd.SHARED, table_types(members)), sum(each.tasks for each in members)
    code.location = op.location
    _Vectors(code).write(members, code.identifier(simd.TaskOp, tasks))
    return simd.KernelOp(op.sym_name.data, code.finish(), tasks)


class _Vectors(Pieces):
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
