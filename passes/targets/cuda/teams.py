"""Reductions and prefix scans among a team: some threads of a block that work on one row.

Within a warp they use shuffles: a butterfly to reduce, and a Kogge-Stone scan. A team of several
warps then exchanges one value for each warp through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from ....dialects.index import Index
from ....dialects.registers import lanes_of
from ....dialects.simt import WARP
from ....dialects.types import DType
from .threads import Threads


@dataclass(frozen=True)
class Term:
    """A thread's part of a reduction by `kind`."""

    kind: str
    dtype: DType
    value: SSAValue


def tree(code: Threads, kind: str, dtype: DType, values: Sequence[SSAValue]) -> SSAValue:
    """Combines a power of two of values, neighbours first.

    Lanes, threads and warps all go in this order, so it does not matter where one ends and the
    next begins: a sum has the same bits in vectors of any length.
    """
    while len(values) > 1:
        values = [code.combine(kind, dtype, *pair) for pair in zip(values[::2], values[1::2])]
    return values[0]


def across_lanes(code: Threads, term: Term) -> Term:
    lanes = [code.extract(term.value, lane) for lane in range(lanes_of(term.value))]
    return Term(term.kind, term.dtype, tree(code, term.kind, term.dtype, lanes))


@dataclass(frozen=True)
class Team:
    """`size` threads that are `stride` apart. Both are powers of two, and teams fill the block."""

    code: Threads
    size: int
    stride: int = 1

    @property
    def rank(self) -> Index:
        """This thread's place in its team."""
        return self.code.thread // self.stride % self.size

    @property
    def in_warp(self) -> int:
        """How many members share a warp."""
        return max(1, min(self.size, WARP // self.stride))

    @property
    def warps(self) -> int:
        return self.size // self.in_warp

    def is_leader(self) -> SSAValue | None:
        return self.code.below(self.rank, 1)

    def _slot(self, warp: Index | int) -> Index:
        """Where a warp of this thread's team leaves its result."""
        thread = self.code.thread
        team = thread // (self.stride * self.size) * self.stride + thread % self.stride
        return Index.of(warp) * (self.code.size // self.size) + team

    def _post(self, term: Term, value: SSAValue, member: int) -> SSAValue:
        """Has one `member` of each warp write `value` to a new shared buffer."""
        code, lanes = self.code, lanes_of(value)
        posted = code.shared(code.size // self.in_warp * lanes, term.dtype)
        is_writer = code.below((self.rank - member) % self.in_warp, 1)
        code.store(value, posted, self._slot(self.rank // self.in_warp) * lanes, is_writer)
        return posted

    def _read(self, posted: SSAValue, lanes: int) -> list[SSAValue]:
        return [self.code.load(posted, self._slot(n) * lanes, lanes) for n in range(self.warps)]

    def reduce(self, terms: Sequence[Term]) -> list[SSAValue]:
        """The results, in every member. With several warps, it has a barrier in its middle."""
        code, values = self.code, [term.value for term in terms]
        for step in range(self.in_warp.bit_length() - 1):
            values = [
                code.combine(
                    t.kind, t.dtype, value, code.exchange(value, "xor", self.stride << step)
                )
                for t, value in zip(terms, values, strict=True)
            ]
        if self.warps == 1 or not terms:
            return values
        buffers = [self._post(term, value, 0) for term, value in zip(terms, values, strict=True)]
        code.barrier()
        return [
            tree(code, term.kind, term.dtype, self._read(posted, lanes_of(term.value)))
            for term, posted in zip(terms, buffers, strict=True)
        ]

    def cumulate(self, term: Term, carry: SSAValue) -> tuple[SSAValue, SSAValue]:
        """`carry` combined with the members up to this one, and with all of them."""
        code, value, place = self.code, term.value, self.rank % self.in_warp

        def combined(first: SSAValue, second: SSAValue) -> SSAValue:
            return code.combine(term.kind, term.dtype, first, second)

        for step in range(self.in_warp.bit_length() - 1):
            earlier = code.exchange(value, "up", self.stride << step)
            value = code.select(code.below(place, 1 << step), value, combined(earlier, value))
        if self.warps == 1:
            last = (code.thread + (self.in_warp - 1 - place) * self.stride) % WARP
            total = code.exchange(value, "from", last) if self.size > 1 else value
            return combined(carry, value), combined(carry, total)
        posted = self._post(term, value, self.in_warp - 1)
        code.barrier()
        totals = self._read(posted, lanes_of(value))
        code.barrier()
        before = total = code.identity(term.kind, term.dtype)
        for warp, part in enumerate(totals):
            total = combined(total, part)
            before = code.select(code.below(self.rank // self.in_warp, warp + 1), before, total)
        return combined(carry, combined(before, value)), combined(carry, total)
