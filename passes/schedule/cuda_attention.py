"""The rule for attention on CUDA. `passes/lower_to_simt/attention.py` says what its numbers mean.

It takes the largest tiles that fit shared memory and a thread's registers. A head too large for any
is cut: into chunks where it is summed, and into slices, each for another block, where it is kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...dialects.index import Var
from ...dialects.simt import SLAB
from ...dialects.target import CUDA, HOPPER, Target
from ..nests import Load, Nest, ancestors, volume
from ..nests.attention import Attention, Inner, Outer
from ..rounding import ceil_div, power_at_least
from .cuda_sizes import BLOCK

MIN_WIDTH = 16
BY_GROUPS = 2
GROUP_STEPS = (64, 32)
"""On an H100, 64 is faster than 32, and 128 gains only 4% and only forward."""
GROUP_STAGES = 3
MAX_STAGED = 3
"""Values that vary only from step to step, and pass through shared memory."""
REGISTERS = 168
"""For a thread's sums. The rest are for fragments, addresses and the work on the scores."""


@dataclass(frozen=True)
class Sweep:
    """The results that one axis keeps: a block takes some of `kept`, and goes along `summed`."""

    kept: Var
    summed: Var
    inner: tuple[Inner, ...]
    outer: tuple[Outer, ...]

    def sides(self, inner: Inner) -> tuple[Load, Load]:
        """The operand that stays with the block, and the one that goes past."""
        if self.kept in inner.i_side.axes:
            return inner.i_side, inner.j_side
        return inner.j_side, inner.i_side

    def slices(self, head: int) -> int:
        return max(ceil_div(outer.axis.extent, head) for outer in self.outer)


def sweeps_of(attention: Attention) -> list[Sweep]:
    """Forward there is one. Backward there are two, which both compute the scores again: that costs
    less than summing dq over blocks in a fixed order would.
    """
    sweeps: list[Sweep] = []
    for kept, summed in ((attention.j, attention.i), (attention.i, attention.j)):
        if outer := tuple(each for each in attention.outer if each.kept == kept):
            needed = ancestors(each.weights for each in outer)
            inner = tuple(each for each in attention.inner if each.dot in needed)
            sweeps.append(Sweep(kept, summed, inner, outer))
    return sweeps


def padded(axis: Var, head: int) -> int:
    """The side of a tile along d or e."""
    return max(MIN_WIDTH, min(head, power_at_least(axis.extent)))


@dataclass(frozen=True)
class Tiling:
    """The numbers of the `attention` strategy.

    `tensor` is 0 for multiply-adds, 1 for the tensor cores by warps and 2 by warpgroups.
    """

    tensor: int
    rows: int
    step: int
    stages: int
    head: int

    def is_whole(self, sweep: Sweep) -> bool:
        return all(each.axis.extent <= self.head for each in (*sweep.inner, *sweep.outer))

    def blocks(self, sweep: Sweep) -> int:
        """For each point of the batch."""
        return ceil_div(sweep.kept.extent, self.rows) * sweep.slices(self.head)

    def sums(self, sweep: Sweep) -> int:
        """Of one thread: its scores and its results."""
        width = sum(padded(each.axis, self.head) for each in sweep.outer)
        return self.rows * (width + self.step * len(sweep.inner)) // BLOCK

    def fits(self, sweep: Sweep) -> bool:
        dtype = sweep.inner[0].i_side.dtype
        widths = [padded(each.axis, self.head) for each in sweep.outer]
        passing = {sweep.sides(each)[1]: padded(each.axis, self.head) for each in sweep.inner}
        staying = sum(padded(each.axis, self.head) for each in sweep.inner)
        if self.is_whole(sweep):
            passing |= {each.operand: width for each, width in zip(sweep.outer, widths)}
            elements = self.rows * staying + self.stages * self.step * sum(passing.values())
        else:
            elements = (self.rows + self.step) * staying + self.step * sum(widths)
        if dtype.bytes > 2:  # the weights go through shared memory
            elements += self.rows * self.step * len(sweep.outer)
        room = REGISTERS if self.tensor else REGISTERS // 2
        most = (HOPPER if self.tensor == BY_GROUPS else CUDA).shared_bytes
        fits = elements * dtype.bytes + self.stages * self.step * 4 * MAX_STAGED <= most
        return fits and self.sums(sweep) * ceil_div(dtype.bytes, 4) <= room


def suits_warpgroups(attention: Attention) -> bool:
    """Whether the operands have 16 bits, in contiguous heads that fill one or two slabs."""
    loads = [(x, each.axis) for each in attention.inner for x in (each.i_side, each.j_side)]
    loads += [(each.operand, each.axis) for each in attention.outer]
    return all(
        x.dtype.bytes == 2 and x.offset.stride(axis) == 1 and SLAB // 2 < axis.extent <= 2 * SLAB
        for x, axis in loads
    )


def _tilings(attention: Attention, target: Target) -> Iterator[Tiling]:
    """From the best to one that always fits."""
    dot = attention.inner[0].dot
    tensor = dot.args[0].dtype.bytes == 2 or dot.tf32
    longest = power_at_least(max(attention.i.extent, attention.j.extent))
    whole = max(MIN_WIDTH, power_at_least(max(attention.d.extent, attention.e.extent)))
    if target.has_warpgroups and suits_warpgroups(attention):
        for step in GROUP_STEPS:
            yield Tiling(BY_GROUPS, 128, step, GROUP_STAGES, whole)
    shapes = [(128, 64), (128, 32)] if tensor else [(64, 64), (64, 32), (32, 32)]
    shapes = [shape for shape in shapes[:-1] if shape[1 if tensor else 0] <= longest] + shapes[-1:]
    for stages in (2, 1):
        for rows, step in shapes:
            yield Tiling(int(tensor), rows, step, stages, whole)
    for head in (128, 64, 32):
        yield Tiling(int(tensor), *shapes[-1], 1, head)


def schedule_attention(nest: Nest, attention: Attention, target: Target) -> Nest:
    sweeps = sweeps_of(attention)
    tiling = next(each for each in _tilings(attention, target) if all(map(each.fits, sweeps)))
    blocks = sum(map(tiling.blocks, sweeps))
    return nest.scheduled(
        nest.axes, "attention", **vars(tiling), blocks=volume(attention.batch) * blocks
    )
