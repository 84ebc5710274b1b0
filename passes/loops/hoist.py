"""Moves work before a loop: what is the same at every step, and products of per-step inputs."""

from xdsl.ir import SSAValue

from ...dialects import ten
from ..editing import body_ops, erase_dead, users
from .loop import Loop
from .stacking import Stacking, is_thin_product, known_ahead


def hoist_invariants(loop: Loop) -> None:
    """Constants and broadcasts stay: inside the loop they cost nothing, and outside, memory."""
    outside = Stacking(loop, loop.before)
    is_read: set[SSAValue] = set(loop.end.operands)
    hoisted: list[SSAValue] = []
    for op in reversed(body_ops(loop.body)):
        is_free = isinstance(op, ten.BroadcastOp | ten.IotaOp) or (
            isinstance(op, ten.ConstantOp) and op.is_splat
        )
        if (
            not op.results
            or op.results[0] in outside.varying
            or (is_free and op.results[0] in is_read)
        ):
            is_read.update(op.operands)
        else:
            hoisted += (result for result in op.results if result in is_read)
    outside.build(reversed(hoisted))
    for value in reversed(hoisted):
        value.replace_all_uses_with(loop.add_invariant(outside.fixed[value]))
    erase_dead(loop.body)


def hoist_products(loop: Loop) -> None:
    """x[t] @ W -> (x @ W)[t], with the elementwise ops that follow it alone, such as a bias."""
    outside = Stacking(loop, loop.before)
    ahead = known_ahead(loop, outside.varying)
    hoisted: list[SSAValue] = []
    for op in loop.body.ops:
        if is_thin_product(op, outside.varying) and (value := op.results[0]) in ahead:
            while value.has_one_use() and isinstance(user := users(value)[0], ten.Elementwise):
                if user.result not in ahead:
                    break
                value = user.result
            hoisted.append(value)
    outside.build(hoisted)
    for value in dict.fromkeys(hoisted):
        value.replace_all_uses_with(loop.add_sequence(outside.stacks[value]))
    erase_dead(loop.body)
