"""Gradients of the ops that have an expansion into plain ones: pulled back through a copy of it."""

from xdsl.ir import SSAValue

from ...dialects import ten
from ..expand_foreach import expanded
from .sweep import Backward, Cotangents, pullback


@pullback(ten.ForeachOp)
def foreach_pullback(b: Backward, op: ten.ForeachOp, *dys: SSAValue | None) -> Cotangents:
    """ys[n] = f(xs[n], c)  =>  dxs[n] is that of f, and dc is the sum of the rows' shares"""
    return b.through(expanded(op), op.operands, dys, [b.wants(x) for x in op.operands])
