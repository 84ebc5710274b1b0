"""Refuses a collective that only some ranks might reach, where the others would wait for ever.

This is divergence analysis, as for the threads of a GPU. Arguments and sizes may differ by rank.
So may all that follows from them, by data or by control, until a collective makes it uniform.
"""

from xdsl.ir import Block, Operation, SSAValue

from ..dialects import ten
from ..dialects.diagnostics import CompileError, describe
from ..dialects.interfaces import Collective, HasRegionFlow, bodies_of, has_trait
from ..dialects.sizes import varies


def check_collectives(block: Block) -> None:
    """`block` is the body of a function that has no calls left."""
    inner = (op for outer in block.ops if bodies_of(outer) for op in outer.walk())
    collectives = [op for op in inner if has_trait(op, Collective)]
    divergent: set[SSAValue] = set(block.args)
    if collectives:
        _spread(block, divergent)
    for op in collectives:
        around = op.parent_op()
        while isinstance(around, HasRegionFlow):
            if _diverges(around, divergent):
                raise CompileError(
                    op,
                    f"'{op.name}' needs all ranks, but the condition or the length at "
                    f"{describe(around)} may differ between them",
                    hint="agree on it first, with bl.all_reduce(condition, 'max') or "
                    "bl.broadcast_from_first(condition); or move the exchange out",
                )
            around = around.parent_op()


def _spread(block: Block, divergent: set[SSAValue]) -> None:
    for op in block.ops:
        if isinstance(op, HasRegionFlow):
            _spread_through(op, divergent)
        elif isinstance(op, ten.SizeOp | ten.ReduceScatterOp) or not (
            divergent.isdisjoint(op.operands) or _unites(op)
        ):
            divergent.update(op.results)


def _spread_through(op: HasRegionFlow, divergent: set[SSAValue]) -> None:
    flows, known = op.flows, -1
    while known < len(divergent):
        known = len(divergent)
        divergent.update([target for source, target in flows if source in divergent])
        for body in op.bodies:
            _spread(body.block, divergent)
    if _diverges(op, divergent):
        divergent.update(op.results)


def _diverges(op: HasRegionFlow, divergent: set[SSAValue]) -> bool:
    """Whether ranks may take different courses through `op`."""
    return op.condition in divergent or (isinstance(op, ten.ScanOp) and varies(op.length.data))


def _unites(op: Operation) -> bool:
    is_gather = isinstance(op, ten.ExchangeOp) and not op.scatter
    return is_gather or isinstance(op, ten.AllReduceOp | ten.AllGatherOp)
