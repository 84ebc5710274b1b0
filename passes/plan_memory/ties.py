"""Which results of an op start as one of its operands, and so had best take its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from ...dialects import kern
from ...dialects.interfaces import HasRegionFlow
from ...dialects.ten import ReshapeOp, SwitchOp
from ..editing import terminator


class Sharing(NamedTuple):
    """Which of a kernel's results can have the memory of which operands of a call."""

    input_count: int
    tied: dict[int, int]
    overwritable: list[list[int]]
    has_table: bool = False
    """Whether it finds its tensors in a table, and so takes them all to be fully aligned."""

    @staticmethod
    def of(kernel: kern.KernelOp | kern.ForeachOp) -> Sharing:
        if isinstance(kernel, kern.ForeachOp):
            return Sharing(len(kernel.signature[0]), {}, kernel.overwritable, True)
        return Sharing(kernel.input_count.data, kernel.tied, kernel.overwritable)


def ties_of(op: Operation, kernels: Mapping[str, Sharing]) -> Mapping[int, int]:
    """For each such result, the position of that operand."""
    if isinstance(op, SwitchOp):
        return _branch_ties(op, kernels)
    if isinstance(op, HasRegionFlow):
        return op.carried
    if isinstance(op, ReshapeOp):
        return {0: 0}
    return kernels[op.kernel_name].tied if isinstance(op, kern.CallOp) else {}


def _branch_ties(op: SwitchOp, kernels: Mapping[str, Sharing]) -> dict[int, int]:
    """The results that some branch passes through, or updates in place."""
    known: dict[Operation, Mapping[int, int]] = {}

    def start_of(value: SSAValue) -> SSAValue:
        while isinstance(value, OpResult):
            if value.op not in known:
                known[value.op] = ties_of(value.op, kernels)
            if value.index not in known[value.op]:
                break
            value = value.op.operands[known[value.op][value.index]]
        return value

    ties: dict[int, int] = {}
    for block in op.blocks:
        for result, start in enumerate(map(start_of, terminator(block).operands)):
            if isinstance(start, BlockArgument):
                ties.setdefault(result, 1 + start.index)
    return ties
