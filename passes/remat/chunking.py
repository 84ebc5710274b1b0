"""The ops of a block that run a chunk at a time, and the phase that each belongs to.

A *phase* is one loop over the chunks. An op is in a later phase than any whose whole result it
waits for. Even phases run forward and odd ones in reverse.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ..editing import body_ops
from .axes import Cuts


class Chunking:
    """An axis of `length` steps, in chunks of `steps`."""

    def __init__(self, block: Block, cuts: Cuts, length: int, steps: int = 1) -> None:
        self.block, self.cuts, self.length, self.steps = block, cuts, length, steps
        self.axes: dict[SSAValue, int] = {
            y: axis
            for op, cut in cuts.items()
            for y, axis in zip(op.results, cut.results, strict=True)
            if axis is not None
        }
        """The values that exist one chunk at a time."""
        self.has_loops = any(isinstance(op, ten.ScanOp) for op in cuts)
        self.checkpoints: dict[SSAValue, SSAValue] = {}
        """For a loop's last carry, its value before each chunk; and before the shorter last one."""
        self.last_checkpoints: dict[SSAValue, SSAValue] = {}
        self.done: set[Operation] = set()
        """The ops that a phase has written already, so that another copy is a recomputation."""

    @property
    def count(self) -> int:
        return self.length // self.steps

    @property
    def rest(self) -> int:
        return self.length % self.steps

    def is_streamed(self, op: Operation, position: int) -> bool:
        """Whether an operand reaches `op` chunk by chunk, and not as a whole tensor."""
        axis = self.axes.get(op.operands[position])
        return axis is not None and op in self.cuts and self.cuts[op].operands[position] == axis

    def is_wanted(self, y: SSAValue) -> bool:
        """Whether a result is needed whole. A carry always is, for its checkpoints."""
        is_read = any(not self.is_streamed(use.operation, use.index) for use in y.uses)
        return is_read or y not in self.axes

    @cached_property
    def wanted(self) -> dict[int, list[SSAValue]]:
        """The results that each phase gives, in the order of the phases."""
        wanted: dict[int, list[SSAValue]] = {}
        for op, number in self.phases.items():
            for y in filter(self.is_wanted, op.results):
                wanted.setdefault(number, []).append(y)
        return dict(sorted(wanted.items()))

    def ops_for(self, wanted: Sequence[SSAValue]) -> list[Operation]:
        """The ops of the phase that gives `wanted`, with those that it computes again."""
        needed = {y.owner for y in wanted}
        for op in reversed(self.phases):
            if op in needed:
                needed.update(
                    x.owner for at, x in enumerate(op.operands) if self.is_streamed(op, at)
                )
        return [op for op in self.phases if op in needed]

    @cached_property
    def phases(self) -> dict[Operation, int]:
        """With loops, each op runs as early as it can. Without, it runs as late as it can, so that
        a loss is summed in the phase that makes its gradient."""
        cuts, phases = self.cuts, dict[Operation | Block, int]()
        waits: list[tuple[Operation | Block, Operation, int]] = []
        gap = 1 if self.has_loops else 2  # without loops, no phase runs in reverse
        for op in body_ops(self.block):
            own = [
                (x.owner, op, gap * (x.owner in cuts and not self.is_streamed(op, at)))
                for at, x in enumerate(op.operands)
                if x.owner in phases
            ]
            if own or op in cuts:
                phase = max((phases[source] + wait for source, _, wait in own), default=0)
                if isinstance(op, ten.ScanOp) and op in cuts:
                    phase += phase % 2 != (op.reverse is not None)
                phases[op] = phase
                waits += own
        if not self.has_loops:
            last = max(phases[op] for op in cuts)
            # What comes after the last phase waits for it, and so holds nothing back.
            phases = {op: last if op in cuts else last + gap for op in phases}
            for source, op, wait in reversed(waits):
                phases[source] = min(phases[source], phases[op] - wait)
        return {op: n for op, n in phases.items() if isinstance(op, Operation) and op in cuts}
