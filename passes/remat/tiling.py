"""Remat over time: a long loop, and all the work round it, runs one chunk of steps at a time.

    g = x @ W;  h, r = scan(g);  d = scan reverse(r);  dW = x.T @ d
    =>
    for each chunk:           keep the carry;  g = x @ W;  h = scan(g)
    for each chunk, reversed: g = x @ W;  r = scan(g) from the kept carry;
                              d = scan reverse(r);  dW += x.T @ d

Each outer loop is a *phase*. Even phases run forward and odd ones in reverse. A phase computes
again whatever it needs of earlier ones, so that no tensor as long as the loop is ever stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from xdsl.ir import Block, Operation, Region, SSAValue

from ...dialects import ten
from ...dialects.interfaces import (
    AxisMap,
)
from ...dialects.types import bytes_of
from ..editing import ancestors, body_ops, erase, rewire
from ..loops.prune import prune
from ..rounding import ceil_div
from ..simplify import simplify
from .phase import Phase
from .time_axes import cuts_of

SHORTEST = 4


def tilings(body: Region) -> Iterator[Region]:
    """Copies of `body` with its loops in chunks of about sqrt(length) steps, then in smaller."""
    stacked: dict[int, int] = {}
    for op in body.block.ops:
        if isinstance(op, ten.ScanOp) and (length := op.length.data) >= SHORTEST:
            stacked[length] = stacked.get(length, 0) + sum(map(bytes_of, op.results))
    # Shortest first, so that the new loops of one length are not taken for those of another.
    lengths = sorted(n for n, size in stacked.items() if 16 * size >= max(stacked.values()))
    plans = ([_steps(length, math.sqrt(length) / part) for length in lengths] for part in (1, 3))
    for plan in dict.fromkeys(map(tuple, plans)) if lengths else ():
        tiled = body.clone()
        for length, steps in zip(lengths, plan, strict=True):
            Tiling(tiled.block, length, steps).apply()
        prune(tiled.block)
        simplify(tiled.block)
        yield tiled


def _steps(length: int, wanted: float) -> int:
    """Near `wanted`, and if possible a divisor of `length`."""
    nearest = max(round(wanted), 1)
    divisors = [n for n in range(ceil_div(2 * nearest, 3), 3 * nearest // 2 + 1) if length % n == 0]
    return min(divisors, key=lambda n: abs(n - wanted), default=nearest)


class Tiling:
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

    def apply(self) -> None:
        untouched = [op for op in self.block.ops if op not in self.cuts]
        wanted: dict[int, list[SSAValue]] = {}
        for op, number in self.phases.items():
            for y in op.results:  # a carry is always wanted, for its checkpoints
                is_read = any(not self.is_streamed(use.operation, use.index) for use in y.uses)
                if is_read or y not in self.axes:
                    wanted.setdefault(number, []).append(y)
        wholes: dict[SSAValue, SSAValue] = {}
        for number in sorted(wanted):
            wholes |= Phase(self, number, wanted[number]).build(ten.Builder(untouched[-1]))
        for op in self.block.ops:
            rewire(op, wholes)
        # The new ops stand last: move each to before its first user.
        values = [*(y for op in untouched for y in op.results), *untouched[-1].operands]
        order = ancestors(values, lambda x: x.owner is self.block)
        for op in {*body_ops(self.block)} - {*order}:
            erase(op)
        for op in order:
            self.block.insert_op_before(self.block.detach_op(op), untouched[-1])
