"""The gradients of a grouped matmul, which are grouped matmuls too."""

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import dtype_of, shape_of
from .sweep import Backward, Cotangents, pullback


@pullback(ten.RaggedDotOp)
def ragged_dot_pullback(b: Backward, op: ten.RaggedDotOp, dy: SSAValue) -> Cotangents:
    """y = dot(u, v)    =>  du = dot(dy, v'), dv = outer(u, dy)
    y = outer(u, v)  =>  du = dot(v, dy'), dv = dot(u, dy)
    """
    u, v, dy = op.lhs, op.rhs, b.cast(dy, dtype_of(op.lhs))

    def product(lhs: SSAValue, rhs: SSAValue, outer: bool = False) -> SSAValue:
        return b.value(ten.RaggedDotOp(lhs, rhs, op.sizes, outer=outer, tf32=bool(op.tf32)))

    du = dv = None
    if b.wants(v):
        dv = product(u, dy, outer=not op.is_outer)
    if b.wants(u):
        rows, matrices = (v, dy) if op.is_outer else (dy, v)
        *batch, k, n = range(len(shape_of(matrices)))
        du = product(rows, b.permute(matrices, [*batch, n, k]))
    return du, dv, None
