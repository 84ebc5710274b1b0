"""Prefetches for attention. A head's rows are short and far apart, so the hardware misses them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .....dialects import simd
from .....dialects.index import ZERO, Index, Var
from ....lowering.points import Point
from ....nests import Load, Store, volume
from ....nests.attention import Attention
from ..base import CACHE_LINE
from ..matmul.prefetch import CACHED


def operands_of(view: Attention) -> list[Load]:
    sides = (load for inner in view.inner for load in (inner.i_side, inner.j_side))
    return list(dict.fromkeys([*sides, *(outer.operand for outer in view.outer)]))


@dataclass(frozen=True)
class Ahead:
    point: Point
    view: Attention
    later: Mapping[Var, Index] | None
    """The place in the batch of the task's next matrix, if its operands are to be fetched."""

    def fetch(self, row: Index) -> None:
        """For each query: that row of each result, and of each of the next matrix's operands."""
        if self.later is None:
            return
        for store in (store for outer in self.view.outer for store in outer.stores):
            self._fetch(store, self.point.indices, row)
        for load in operands_of(self.view):
            self._fetch(load, self.later, row)

    def _fetch(self, access: Load | Store, matrix: Mapping[Var, Index], row: Index) -> None:
        code, view = self.point.code, self.view
        head = view.d if view.d in access.axes else view.e
        if access.offset.stride(head) != 1 or access.symbols or access.buffer.bytes <= CACHED:
            return
        key = code.minimum(row, view.j.extent - 1)
        start = access.offset.substitute({**matrix, view.i: row, view.j: key, head: ZERO})
        for line in range(0, volume([head]), CACHE_LINE // access.dtype.bytes):
            at, offset = code.address(start + line)
            code.effect(simd.PrefetchOp, (self.point.memory[access.buffer], at), offset=offset)
