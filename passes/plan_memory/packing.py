"""Interval packing, greedy by size: buffers whose live ranges overlap get separate addresses.

Buffers are placed one at a time, each at the lowest offset that is free for its whole life. The
large ones go first, since small ones fill the gaps. To find the free offsets without looking at
every earlier buffer, the occupied addresses are kept, merged, in a segment tree over time.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ..rounding import round_up

ALIGNMENT = 64
"""A cache line, which is also the widest vector."""
_TIGHT_ENOUGH = 1.01
"""A packing within this factor of the peak of live bytes is not worth another try."""


class Request(NamedTuple):
    """`nbytes` that are live from step `first` to step `last`, both included."""

    nbytes: int
    first: int
    last: int


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def live_bytes(requests: Sequence[Request], steps: int) -> list[int]:
    """The bytes that are live at each step. No packing is smaller than their maximum."""
    changes = [0] * (steps + 1)
    for nbytes, first, last in requests:
        changes[first] += aligned(nbytes)
        changes[last + 1] -= aligned(nbytes)
    return list(accumulate(changes[:-1]))


# Largest first; longest-lived first; largest product of the two first.
_ORDERS: tuple[Callable[[Request], tuple[int, ...]], ...] = (
    lambda r: (-r.nbytes, r.first - r.last, r.first),
    lambda r: (r.first - r.last, -r.nbytes, r.first),
    lambda r: (r.nbytes * (r.first - r.last - 1), r.first),
)


def pack(requests: Sequence[Request]) -> tuple[list[int], int]:
    """The offset of each request, and the size of the whole."""
    if not requests:
        return [], 0
    # Only the steps at which some buffer begins can tell whether two are live together.
    starts = sorted({request.first for request in requests})
    spans = [
        Request(aligned(nbytes), bisect_left(starts, first), bisect_right(starts, last) - 1)
        for nbytes, first, last in requests
    ]
    least = max(live_bytes(spans, len(starts)))
    tried: list[tuple[list[int], int]] = []
    for key in _ORDERS:
        order = sorted(range(len(spans)), key=lambda index: key(spans[index]))
        tried.append(_place_in_order(spans, order, len(starts)))
        if tried[-1][1] <= least * _TIGHT_ENOUGH:
            break
    return min(tried, key=lambda packing: packing[1])


def _place_in_order(spans: list[Request], order: list[int], steps: int) -> tuple[list[int], int]:
    leaves = 1 << (steps - 1).bit_length()
    # For each node, as sorted lists of boundaries: the addresses that are taken throughout its
    # time, and those that are taken at some point of it.
    throughout: list[list[int]] = [[] for _ in range(2 * leaves)]
    sometime: list[list[int]] = [[] for _ in range(2 * leaves)]
    offsets, total = [0] * len(spans), 0
    for index in order:
        nbytes, first, last = spans[index]
        if not nbytes:
            continue
        covered = list(_cover(first + leaves, last + leaves + 1))
        above = _ancestors(covered)
        taken = [sometime[node] for node in covered] + [throughout[node] for node in above]
        start = offsets[index] = _lowest_gap([each for each in taken if each], nbytes)
        for node in covered:
            _occupy(throughout[node], start, start + nbytes)
        for node in (*covered, *above):
            _occupy(sometime[node], start, start + nbytes)
        total = max(total, start + nbytes)
    return offsets, total


def _cover(low: int, high: int) -> Iterator[int]:
    """The fewest nodes whose times make up the leaves from `low` up to `high`."""
    while low < high:
        if low & 1:
            yield low
            low += 1
        if high & 1:
            high -= 1
            yield high
        low, high = low >> 1, high >> 1


def _ancestors(nodes: list[int]) -> set[int]:
    found: set[int] = set()
    for node in nodes:
        while (node := node >> 1) and node not in found:
            found.add(node)
    return found


def _lowest_gap(taken: list[list[int]], nbytes: int) -> int:
    start, moved = 0, True
    while moved:
        moved = False
        for bounds in taken:
            at = bisect_right(bounds, start) | 1  # the end of the first range that ends after start
            while at < len(bounds) and bounds[at - 1] < start + nbytes:
                start, moved = bounds[at], True
                at += 2
    return start


def _occupy(bounds: list[int], start: int, end: int) -> None:
    """Adds a range to a sorted list of starts and ends, merging what it touches."""
    low, high = bisect_left(bounds, start), bisect_right(bounds, end)
    bounds[low:high] = [start, end][low & 1 : 2 - (high & 1)]
