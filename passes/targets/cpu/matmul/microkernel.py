"""The GEMM microkernel: a tile of sums in registers, updated by one outer product for each k."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Index
from .....dialects.types import DType
from ....lowering import Code
from ....rounding import ceil_div
from ..engines import Engine, multiply_add
from .prefetch import Prefetch

STRETCH = 32
"""Steps along K between two bursts of prefetches. Short bursts do not stall the loads."""


def hold(code: Code, vector: SSAValue) -> SSAValue:
    """Each row of a tile uses the vector. If each loaded it again, loads would be the limit."""
    return code.effect(simd.HoldOp, (vector,), (vector.type,))[0]


def multiply_tile(
    code: Code,
    dtype: DType,
    lanes: int,
    depth: Index | int,
    lefts: Sequence[Callable[[Index], SSAValue]],
    rights: Sequence[Callable[[Index], SSAValue]],
    ahead: Sequence[Prefetch] = (),
    start: Index = ZERO,
    engine: Engine = multiply_add,
) -> list[SSAValue]:
    """The sums of each scalar `left(k)` times each vector `right(k)` from `start`, row by row."""
    depth = Index.of(depth)

    def run(first: Index, count: Index, sums: Sequence[SSAValue]) -> list[SSAValue]:
        with code.loop(count, sums) as loop:
            vectors, olds = [right(first + loop.index) for right in rights], iter(loop.values)
            vectors = [hold(code, vector) for vector in vectors]
            values: list[SSAValue] = []
            for left in lefts:
                scalar = left(first + loop.index)
                values += [engine(code, scalar, vector, next(olds)) for vector in vectors]
            loop.values = values
        return list(loop.values)

    code.effect(simd.EvictOp)
    starts = [code.constant(0, dtype, lanes)] * (len(lefts) * len(rights))
    parts = ceil_div(max(depth.high, 1), STRETCH) if ahead else 1
    stretch = ceil_div(max(depth.high, 1), parts)
    with code.loop(parts, starts) as loop:
        for each in ahead:
            each.fetch(loop.index, parts)
        first = loop.index * stretch
        loop.values = run(start + first, code.minimum(stretch, depth - first), loop.values)
    return list(loop.values)
