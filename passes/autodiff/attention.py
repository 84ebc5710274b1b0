"""Gradients of attention."""

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.types import shape_of
from ..attention.decomposition import PlainAttention
from .sweep import Backward, Cotangents, pullback


@pullback(ten.AttentionOp)
def attention_pullback(
    b: Backward,
    op: ten.AttentionOp,
    dout: SSAValue | None,
    dpeak: SSAValue | None,
    dtotal: SSAValue | None,
) -> Cotangents:
    """dq, dk, dv = attention_grad(...), with delta = rowsum(dout * out) - dtotal * total

    The gradient of an extra is as large as the scores, and takes the decomposition.
    """
    if dout is None and dtotal is None:
        return [None] * len(op.operands)
    out, peak, total = op.results
    dout = dout or b.full_like(out, 0)
    delta = b.reduce("add", b.chain(b.widen(dout), b.widen(out)), [len(shape_of(total))])
    if dtotal is not None:
        delta = b.sub(delta, b.chain(dtotal, total))
    if any(map(b.wants, op.extras.values())):
        return PlainAttention(b, op.tensors, op.scoring).backward(dout, peak, total, delta)
    gradient = b.insert(ten.AttentionGradOp([*op.tensors, dout, peak, total, delta], op.scoring))
    return [*gradient.results, *[None] * len(op.extras)]
