"""Software prefetches for kernels that walk a block of pixels channel by channel.

Such a walk jumps by a pixel at each load, which the hardware does not foresee. But the next block
is one run of memory, so each step of the walk can fetch its part of that run.
"""

from __future__ import annotations

from collections.abc import Iterable

from ....dialects import simd
from ....dialects.index import Index
from ...lowering.points import Point
from ...nests import Load, Node, Store
from ...rounding import ceil_div
from .base import CACHE_LINE

CACHED = 256 << 10
"""Bytes of a buffer that is left to the cache."""
MAX_LINES = 48
"""For one access in one step. More would stall the loads that are due."""


def large(nodes: Iterable[Node]) -> list[Load | Store]:
    accesses = (node for node in nodes if isinstance(node, Load | Store))
    return [each for each in accesses if each.buffer.bytes > CACHED and not each.symbols]


def fetch_run(
    point: Point,
    access: Load | Store,
    start: Index,
    length: int,
    turn: Index,
    turns: int,
    pixels: tuple[int, int] = (1, 1),
) -> None:
    """Fetches part `turn` of `turns` of `length` elements from `start`.

    With `pixels`, they lie in runs of its first number, which start its second number apart.
    """
    code, line, part = point.code, CACHE_LINE // access.dtype.bytes, ceil_div(length, turns)
    run, stride = pixels
    if (lines := ceil_div(part, line)) <= MAX_LINES:
        for number in range(lines):
            place = turn * part + number * line
            at, offset = code.address(start + place + place // run * (stride - run))
            code.effect(simd.PrefetchOp, (point.memory[access.buffer], at), offset=offset)
