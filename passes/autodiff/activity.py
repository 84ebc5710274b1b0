"""Finds the values that vary, differentiably, with those whose gradient is asked for."""

from collections.abc import Iterable, Sequence
from itertools import compress

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import grad, ten
from ...dialects.types import dtype_of
from ..editing import terminator

PIECEWISE_CONSTANT = (ten.SignOp, ten.FloorOp, ten.CeilOp, ten.TruncOp, ten.RoundOp)


def active_values(ops: Iterable[Operation], wrt: Iterable[SSAValue]) -> set[SSAValue]:
    active = set(wrt)
    for op in ops:
        flags = [operand in active for operand in op.operands]
        if any(flags):
            reached = compress(op.results, _active_results(op, flags))
            active.update(result for result in reached if dtype_of(result).is_float)
    return active


def active_arguments(op: ten.ScanOp, operands: Sequence[bool]) -> list[bool]:
    """Which arguments of a loop's body are active at some step."""
    flags, carries = list(operands), range(op.carry_count.data)
    while True:
        results = _through(op.body.block, flags)
        if not (grown := [at for at in carries if results[at] and not flags[at]]):
            return flags
        for at in grown:
            flags[at] = True


def _active_results(op: Operation, operands: Sequence[bool]) -> Sequence[bool]:
    if isinstance(op, (grad.StopOp, *PIECEWISE_CONSTANT)):
        return [False]
    if isinstance(op, ten.BarrierOp):
        return operands
    if isinstance(op, grad.CheckpointOp):
        return _through(op.body.block, operands)
    if isinstance(op, ten.ScanOp):
        flags, count = active_arguments(op, operands), op.carry_count.data
        return flags[:count] + _through(op.body.block, flags)[count:]
    return [True] * len(op.results)


def _through(block: Block, arguments: Sequence[bool]) -> list[bool]:
    active = active_values(block.ops, compress(block.args, arguments))
    return [value in active for value in terminator(block).operands]
