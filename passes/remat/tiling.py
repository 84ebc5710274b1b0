"""Square-root checkpointing of a loop: it and all the work round it run a chunk at a time.

    g = x @ W;  h, r = scan(g);  d = scan reverse(r);  dW = x.T @ d
    =>
    for each chunk:           keep the carry;  g = x @ W;  h = scan(g)
    for each chunk, reversed: g = x @ W;  r = scan(g) from the kept carry;
                              d = scan reverse(r);  dW += x.T @ d

Each outer loop is a *phase*. Even phases run forward and odd ones in reverse. A phase computes
again whatever it needs of earlier ones, so that no tensor as long as the loop is ever stored.

Chunks have a fixed number of steps. If the length varies, so do the number of chunks and the length
of the last one, and either may be 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from xdsl.ir import Region

from ...dialects import ten
from ...dialects.sizes import bound
from ...dialects.types import bytes_of
from ..loops.prune import prune
from ..simplify import simplify
from .axes import follow, time_cuts
from .chunking import Chunking
from .phase import write_phases

SHORTEST = 4
"""A loop of fewer steps does not make two chunks of two."""
MINOR = 16
"""Loops that stack this many times fewer bytes than the largest are left whole. Tuned."""
CHUNK_DIVISORS = (1, 3)
"""Chunks of sqrt(length) steps over each of these are tried. A step often holds more than its
carry, and then shorter chunks need less.
"""
DIVISOR_REACH = 1.5
"""A chunk may be this many times longer or shorter, if that leaves no short last chunk."""


def tilings(body: Region) -> Iterator[Region]:
    """Copies of `body` with its loops in chunks of about sqrt(length) steps, then in smaller."""
    stacked: dict[int, int] = {}
    for op in body.block.ops:
        if isinstance(op, ten.ScanOp) and bound(length := op.length.data) >= SHORTEST:
            stacked[length] = stacked.get(length, 0) + sum(map(bytes_of, op.results))
    # Shortest first, so that the new loops of one length are not taken for those of another.
    major = (n for n, size in stacked.items() if MINOR * size >= max(stacked.values()))
    lengths = sorted(major, key=bound)
    plans = (
        [_steps(length, math.sqrt(bound(length)) / part) for length in lengths]
        for part in CHUNK_DIVISORS
    )
    for plan in dict.fromkeys(map(tuple, plans)) if lengths else ():
        tiled = body.clone()
        for length, steps in zip(lengths, plan, strict=True):
            ways = partial(time_cuts, length=length)
            loops = [op for op in tiled.block.ops if isinstance(op, ten.ScanOp)]
            cuts = follow(((op, cut) for op in loops for cut in ways(op)), ways)
            write_phases(Chunking(tiled.block, cuts, length, steps))
        prune(tiled.block)
        simplify(tiled.block)
        yield tiled


def _steps(length: int, wanted: float) -> int:
    """Near `wanted`, and if possible a divisor of `length`."""
    nearest = max(round(wanted), 1)
    nearby = range(math.ceil(nearest / DIVISOR_REACH), int(nearest * DIVISOR_REACH) + 1)
    divisors = [n for n in nearby if length % n == 0]
    return min(divisors, key=lambda n: abs(n - wanted), default=nearest)
