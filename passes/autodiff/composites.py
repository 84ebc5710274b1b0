"""Gradients of the ops that have an expansion into plain ones: pulled back through a copy of it."""

from itertools import compress

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, ten
from ..attention.decomposition import decomposed
from ..editing import copy_body
from ..expand_foreach import expanded
from .sweep import Backward, Cotangents, pullback


@pullback(ten.AttentionGradOp)
def attention_grad_pullback(
    b: Backward, op: ten.AttentionGradOp, *dys: SSAValue | None
) -> Cotangents:
    """Higher derivatives of attention store its scores."""
    return _through(b, op, decomposed(op), dys)


@pullback(ten.ForeachOp)
def foreach_pullback(b: Backward, op: ten.ForeachOp, *dys: SSAValue | None) -> Cotangents:
    """ys[n] = f(xs[n], c)  =>  dxs[n] is that of f, and dc is the sum of the rows' shares"""
    return _through(b, op, expanded(op), dys)


def _through(b: Backward, op: Operation, body: Block, dys: Cotangents) -> Cotangents:
    wanted = [b.wants(x) for x in op.operands]
    inputs = [b.value(grad.VariableOp(x)) if b.wants(x) else x for x in op.operands]
    ops, ys = copy_body(b, body, inputs)
    gradients = iter(b.pull_back(ops, zip(ys, dys, strict=True), list(compress(inputs, wanted))))
    return [next(gradients) if wants else None for wants in wanted]
