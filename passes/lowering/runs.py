"""Vector accesses whose lanes lie in a few regular runs, which a CPU does faster than a gather.

A vector over the flattened pixels of a window is contiguous but for a jump at the end of each
image row. It is read as two masked loads: one lined up with its first lane, one with its last.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from xdsl.ir import SSAValue

from ...dialects.index import ZERO, Index, Mod, Var
from ...dialects.types import BOOL, I32, dtype_of
from .code import Code

Run = tuple[Index, SSAValue | None]
"""The address that lane 0 would have, and the mask of the lanes that belong to the run."""


def load(code: Code, memory: SSAValue, offset: Index, mask: SSAValue | None) -> SSAValue:
    lanes, stride = code.lanes_in(offset), _usual_stride(code, offset)
    if stride not in (1, 2):
        return code.load(memory, offset, mask=mask)

    def read(start: Index, own: SSAValue | None) -> SSAValue:
        if stride == 1:
            return code.load(memory, start, lanes, own)
        if own is None:  # the second load ends on the last element that is wanted
            halves = [code.load(memory, start + at, lanes) for at in (0, lanes - 1)]
            picks = [2 * n + (2 * n >= lanes) for n in range(lanes)]
            return code.shuffle(halves[0], halves[1], picks)
        off, on = code.constant(0, BOOL, lanes), code.splat(own, lanes)
        halves = [
            code.load(memory, start + half * lanes, lanes, code.shuffle(on, off, picks))
            for half in (0, 1)
            for picks in [[lanes if n % 2 else (half * lanes + n) // 2 for n in range(lanes)]]
        ]
        return code.shuffle(halves[0], halves[1], range(0, 2 * lanes, 2))

    def by_runs(*runs: Run) -> list[SSAValue]:
        values = [read(start, code.both(mask, own)) for start, own in runs]
        return [code.select(runs[0][1], values[0], values[-1])]

    return _split(code, offset, stride, by_runs, lambda: [code.load(memory, offset, mask=mask)])[0]


def store(
    code: Code, value: SSAValue, memory: SSAValue, offset: Index, mask: SSAValue | None
) -> None:
    if _usual_stride(code, offset) != 1 or dtype_of(memory) is BOOL:
        code.store(value, memory, offset, mask)
        return

    def by_runs(*runs: Run) -> list[SSAValue]:
        for start, own in runs:
            code.store(
                code.splat(value, code.lanes_in(offset)), memory, start, code.both(mask, own)
            )
        return []

    _split(code, offset, 1, by_runs, lambda: code.store(value, memory, offset, mask) or [])


def skips_one(code: Code, offset: Index) -> bool:
    """Whether a vector's lanes are every other element."""
    lanes = code.lanes_in(offset)
    return lanes > 1 and code.lanes_in(offset - code.lane(lanes) * 2) == 1


def store_interleaved(
    code: Code,
    evens: SSAValue,
    odds: SSAValue,
    memory: SSAValue,
    offset: Index,
    mask: SSAValue | None,
) -> None:
    """Two whole vectors in place of two scatters. `offset` is that of `evens`, and `skips_one`."""
    lanes = code.lanes_in(offset)
    start = offset - code.lane(lanes) * 2
    for first in (0, lanes):
        picks = [n // 2 + n % 2 * lanes for n in range(first, first + lanes)]
        mixed = code.shuffle(code.splat(evens, lanes), code.splat(odds, lanes), picks)
        own = mask and code.shuffle(code.splat(mask, lanes), code.splat(mask, lanes), picks)
        code.store(mixed, memory, start + first, own)


def _usual_stride(code: Code, offset: Index) -> int | None:
    """From lane 0 to lane 1 of the first vector; None unless runs could pay."""
    lanes = code.lanes_in(offset)
    if code.narrow or lanes < 4 or (lane := code.lane(lanes).as_atom) not in offset.variables:
        return None
    assert isinstance(lane, Var)
    others = offset.variables - {lane}
    if offset.stride(lane) == 1 or any(code.lanes_in(each.index) > 1 for each in others):
        return None
    if offset.high - offset.low >= 1 << 31:
        return None
    if offset.has_sizes and not offset.is_linear:  # a run may be of any length
        return 1 if _is_in_runs(offset, lane) else None
    at_start = offset.substitute(dict.fromkeys(others, ZERO))
    first, second = (at_start.substitute({lane: Index.of(n)}).constant for n in (0, 1))
    return second - first


def _is_in_runs(offset: Index, lane: Var) -> bool:
    """Whether the lane steps by 1, beside jumps, as it does in `stride * (x // t) + x % t`."""
    steps = (atom.of.stride(lane) for atom, n in offset.terms if n == 1 and isinstance(atom, Mod))
    return 1 in steps


def _split(
    code: Code,
    offset: Index,
    stride: int,
    by_runs: Callable[..., list[SSAValue]],
    by_lanes: Callable[[], list[SSAValue]],
) -> list[SSAValue]:
    lanes = code.lanes_in(offset)
    lane = code.lane(lanes)
    (variable,) = lane.variables
    jumps = offset - lane * stride
    if variable not in jumps.variables:
        return by_runs((jumps, None))
    varying = Index({atom: n for atom, n in jumps.terms if variable in atom.variables})
    runs: list[Run] = []
    for end in (0, lanes - 1):
        own = varying.substitute({variable: Index.of(end)})
        is_own = code.compare("eq", code.index(varying, I32), code.index(own, I32))
        runs.append((jumps - varying + own, is_own))
    covered = code.apply("or", BOOL, *(own for _, own in runs if own))
    stray = code.any(code.apply("not", BOOL, covered))
    return list(code.choose(stray, by_lanes, partial(by_runs, *runs)))
