"""Moves attention's masks into a loop: as operands of the loop they would have to be stored."""

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ..editing import before_barrier, copy, erase, erase_dead, replace_uses, sources_of
from ..virtual import score_sized, virtual_values
from .loop import Loop


def sink_masks(block: Block) -> None:
    virtual = virtual_values(block.ops)
    for op in [op for op in block.ops if isinstance(op, ten.ScanOp)]:
        body = op.body.block
        if not virtual.isdisjoint(op.operands):
            _sink(Loop(op), virtual)
        sink_masks(body)
    if virtual:
        erase_dead(block)
        for op in [op for op in reversed(block.ops) if isinstance(op, ten.BarrierOp)]:
            _narrow(op, [y for y in op.results if y not in virtual or y.first_use])


def _narrow(barrier: ten.BarrierOp, kept: list[SSAValue]) -> None:
    """A mask that no longer passes a barrier must not be stored for it."""
    if kept and len(kept) < len(barrier.results):
        new = ten.BarrierOp([before_barrier(y) for y in kept], barrier.id.data)
        new.attributes |= barrier.attributes
        replace_uses(kept, ten.Builder(barrier).insert(new).results)
        erase(barrier)


def _sink(loop: Loop, virtual: set[SSAValue]) -> None:
    large = score_sized(loop.body.ops)
    masks = {inner: x for inner, x in loop.invariants.items() if inner in large and x in virtual}
    assert loop.body.first_op is not None
    b, values = ten.Builder(loop.body.first_op), dict[SSAValue, SSAValue]()

    def inside(x: SSAValue) -> SSAValue:
        if x not in values:
            values[x] = loop.add_invariant(x)
        return values[x]

    pending = list(masks.values())
    while pending:
        value = pending[-1]
        op = value.owner
        assert isinstance(op, Operation)
        operands = sources_of(value)
        if missing := [x for x in operands if x in virtual and x not in values]:
            pending += missing
        elif pending.pop() not in values:
            inputs = {x: inside(x) for x in operands}
            is_barrier = isinstance(op, ten.BarrierOp)
            values[value] = inputs[operands[0]] if is_barrier else copy(b, op, inputs).results[0]
    for inner, x in masks.items():
        inner.replace_all_uses_with(values[x])
    loop.commit()
