"""Gradients of the `grad` dialect's own ops, and of calls that have a rule."""

import functools
from collections.abc import Sequence

from xdsl.dialects.func import CallOp
from xdsl.ir import SSAValue

from ...dialects import grad, ten
from ..editing import copy_body, splat_of
from .sweep import Backward, Cotangents, pullback


@pullback(grad.VariableOp)
def variable_pullback(b: Backward, op: grad.VariableOp, dy: SSAValue) -> Cotangents:
    """y = variable(x)  =>  dx = dy"""
    return (dy,)


@pullback(grad.CheckpointOp)
def checkpoint_pullback(b: Backward, op: grad.CheckpointOp, *dys: SSAValue | None) -> Cotangents:
    """ys = f(xs)  =>  compute f again, behind a barrier that waits for dys, and pull back there"""
    saved = [x for x in dict.fromkeys(op.inputs) if splat_of(x) is None]
    awaited = [dy for dy in dys if dy is not None and splat_of(dy) is None]
    barrier = b.insert(ten.BarrierOp([*saved, *awaited], next(b.program.barrier_ids)))
    again = dict(zip(saved, barrier.results))
    inputs = [again.get(x, x) for x in op.inputs]
    return b.through(op.block, inputs, dys, [b.wants(x) for x in op.inputs], is_repeat=True)


@pullback(grad.CustomOp)
def custom_pullback(b: Backward, op: grad.CustomOp, *dys: SSAValue | None) -> Cotangents:
    """The rule takes the outputs' cotangents to `wrt`; every other path goes through the body."""
    count, wanted = op.output_count, [b.wants(x) for x in op.inputs]
    parts: list[Cotangents] = []
    if any(dys[:count]):
        incoming = b.or_zeros(dys[:count], op.results[:count])
        _, gradients = copy_body(b, op.rule.block, [*op.inputs, *op.results, *incoming])
        parts.append(_placed(gradients, op.wrt.data, len(op.inputs)))
        unruled = [wants and at not in op.wrt.data for at, wants in enumerate(wanted)]
        if any(unruled):
            parts.append(b.through(op.block, op.inputs, dys[:count], unruled))
    if any(dys[count:]):
        parts.append(b.through(op.block, op.inputs, [*[None] * count, *dys[count:]], wanted))
    return [
        functools.reduce(b.add, filter(None, terms)) if any(terms) else None
        for terms in zip(*parts, strict=True)
    ]


@pullback(CallOp)
def call_pullback(b: Backward, op: CallOp, *dys: SSAValue | None) -> Cotangents:
    """ys = f(xs)  =>  dxs = rule(xs, ys, dys). Calls without a rule are inlined by now."""
    rule = b.program.rules[op.callee.string_value()]
    arguments = [*op.operands, *op.results, *b.or_zeros(dys, op.results)]
    _, gradients = b.program.copy_function(b, rule.rule.string_value(), arguments, op)
    return _placed(gradients, rule.wrt.data, len(op.operands))


def _placed(gradients: Sequence[SSAValue], positions: Sequence[int], count: int) -> Cotangents:
    by_position = dict(zip(positions, gradients, strict=True))
    return [by_position.get(at) for at in range(count)]
