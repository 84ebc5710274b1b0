"""Finds the ops that can run a chunk at a time with a loop, and the phase that each belongs to."""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.interfaces import AxisMap
from ..editing import body_ops
from .time_axes import cuts_of


class Chunking:
    """The loops of `length` steps in a block, cut into chunks of `steps`."""

    def __init__(self, block: Block, length: int, steps: int) -> None:
        self.block, self.length, self.steps = block, length, steps
        self.count, self.rest = divmod(length, steps)
        self.ops = body_ops(block)
        self.cuts: dict[Operation, AxisMap] = {}
        self.axes: dict[SSAValue, int] = {}
        """The values that exist one chunk at a time."""
        self._follow_time()
        self.phases = self._phases()
        self.checkpoints: dict[SSAValue, SSAValue] = {}
        """For a loop's last carry, its value before each chunk; and before the shorter last one."""
        self.last_checkpoints: dict[SSAValue, SSAValue] = {}
        self.done: set[Operation] = set()
        """The ops that a phase has written already, so that another copy is a recomputation."""

    def _follow_time(self) -> None:
        loops = (op for op in self.ops if isinstance(op, ten.ScanOp))
        pending: list[tuple[Operation, AxisMap]] = []
        pending += ((op, cut) for op in loops for cut in cuts_of(op, self.length))
        while pending:
            op, cut = pending.pop()
            if op in self.cuts:
                continue
            self.cuts[op] = cut
            for x, axis in zip(op.operands, cut.operands, strict=True):
                if axis is not None and isinstance(maker := x.owner, Operation):
                    pending += (
                        (maker, c) for c in cuts_of(maker, self.length) if c.results == (axis,)
                    )
            for y, axis in zip(op.results, cut.results, strict=True):
                if axis is not None:
                    self.axes[y] = axis
                    for use in y.uses:
                        cuts = cuts_of(use.operation, self.length)
                        pending += (
                            (use.operation, c) for c in cuts if c.operands[use.index] == axis
                        )

    def is_streamed(self, op: Operation, position: int) -> bool:
        """Whether an operand reaches `op` chunk by chunk, and not as a whole tensor."""
        axis = self.axes.get(op.operands[position])
        return axis is not None and op in self.cuts and self.cuts[op].operands[position] == axis

    def _phases(self) -> dict[Operation, int]:
        phases: dict[Operation | Block, int] = {self.block: 0}
        for op in self.ops:
            waits = (
                phases[x.owner] + (x.owner in self.cuts and not self.is_streamed(op, at))
                for at, x in enumerate(op.operands)
            )
            phase = max(waits, default=0)
            if isinstance(op, ten.ScanOp) and op in self.cuts:
                phase += phase % 2 != (op.reverse is not None)
            phases[op] = phase
        return {op: phases[op] for op in self.ops if op in self.cuts}
