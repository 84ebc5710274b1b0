"""Moves a matmul from the end of a loop's step to the start of the next, where it has an epilogue.

    d = f(c, x[t])                      c = where(t is first, start, d @ W)
    c = d @ W                    ->     d = f(c, x[t])

The gradient of a recurrent layer has this form. Afterwards a step is one kernel, and `f` waits for
its operands while the matmul runs. The first step's product, of zeros, is not used. So a loop whose
last `c` is read stays as it is: it would take one matmul more.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.sizes import bound
from ...dialects.types import I32, shape_of
from ..editing import ancestors, body_ops, copy, users
from ..loops.loop import Carry, Loop, outermost_loops
from ..loops.stacking import is_thin_product


def rotate_loops(block: Block) -> None:
    for op in outermost_loops(block):
        rotate_loops(op.body.block)
        products = [each for each in op.body.ops if isinstance(each, ten.ContractOp)]
        if len(products) == 1 and 2 < bound(op.length.data) < 1 << 31:
            loop = Loop(op)
            if carries := _carries_after(products[0], loop):
                _rotate(loop, products[0], carries)


def _carries_after(product: ten.ContractOp, loop: Loop) -> list[Carry]:
    """The carries that the product ends in, or none if rotating would gain nothing."""
    varying, late = loop.varying(), loop.dependents([product.result])
    if not is_thin_product(product, varying) or any(y in late for y, _ in loop.stacked()):
        return []
    tail = [op for op in body_ops(loop.body) if not late.isdisjoint(op.results)]
    if not all(op is product or isinstance(op, ten.Elementwise) for op in tail):
        return []
    inputs = [x for op in tail for x in op.operands if x in varying and x not in late]
    if not all(isinstance(x.owner, Operation) for x in inputs):
        return []
    head = ancestors(inputs, lambda x: x not in varying or isinstance(x.owner, Block))
    carries = [carry for carry in loop.carries if loop.next_of(carry) in late]
    readers = [user for carry in carries for user in users(carry.argument)]
    gains = (  # the work before the product must be of a kind that joins it as an epilogue
        all(isinstance(op, ten.Elementwise | ten.ConcatOp | ten.BroadcastOp) for op in head)
        and all(isinstance(op, ten.Elementwise) for op in readers)
        and not loop.dependents(c.argument for c in carries).isdisjoint(product.operands)
    )
    return carries if gains and all(c.last.first_use is None for c in carries) else []


def _rotate(loop: Loop, product: ten.ContractOp, carries: list[Carry]) -> None:
    varying, late = loop.varying(), loop.dependents([product.result])
    nexts = [loop.next_of(carry) for carry in carries]
    tail = ancestors(nexts, lambda x: isinstance(x.owner, Block) or (x in varying) != (x in late))
    inputs = (x for op in tail for x in op.operands if x in varying and x not in late)
    values: dict[SSAValue, SSAValue] = {
        x: loop.add_carry(loop.before.full_like(x, 0), x) for x in dict.fromkeys(inputs)
    }
    steps = loop.before.iota((loop.length,), 0, I32)
    first = 0 if loop.op.reverse is None else loop.length - 1
    is_first = loop.add_sequence(loop.before.apply("eq", steps, first))

    assert loop.body.first_op is not None
    b = ten.Builder(loop.body.first_op, product.location)
    for op in tail:
        copy(b, op, values)
    for carry, value in zip(carries, nexts, strict=True):
        start = loop.add_invariant(carry.start)
        where = b.broadcast(is_first, shape_of(start))
        carry.argument.replace_all_uses_with(b.select(where, start, values[value]))
    loop.keep([carry for carry in loop.carries if carry not in carries], loop.outputs)
    loop.commit()
