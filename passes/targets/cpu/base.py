"""What every strategy for a CPU has."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

from ....dialects.base import require
from ....dialects.registers import LANE_COUNTS
from ...lowering import Code
from ...nests import Nest, Store
from ..fields import PowerOfTwo
from ..strategy import NestStrategy

Lanes = Annotated[int, PowerOfTwo(1, max(LANE_COUNTS))]

CACHE_LINE = 64
"""In bytes."""


@dataclass(frozen=True)
class CpuStrategy(NestStrategy[Code]):
    tasks: int = field(kw_only=True)
    """Tasks that share the work. The threads of the pool take them as they become free."""

    def grid(self, nest: Nest) -> int:
        return self.tasks

    def writes_whole_lines(self, nest: Nest, store: Store) -> bool:
        """Whether it fills one cache line after another, given a store with aligned rows."""
        return False


def require_scratch(nest: Nest, needed: int) -> None:
    room = nest.scratch.count if nest.scratch else 0
    require(needed <= room, f"each thread needs {needed} elements of scratch")
