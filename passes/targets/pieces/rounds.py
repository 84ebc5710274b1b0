"""The table of a launch whose tasks work in rounds, with all pieces of a row in one round."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from .work import count_pieces

GRAIN = 128
"""A piece starts at a multiple of this many elements, so that its vectors are aligned."""


class Turn(NamedTuple):
    """What one task does in one round: `length` elements of a row, from `start` on."""

    row: int
    start: int
    length: int
    first: int
    """The task with the row's first piece. Those with the others follow it."""
    pieces: int


IDLE = Turn(0, 0, 0, 0, 0)


def turns_of(sizes: Sequence[int], chunk: int, tasks: int) -> list[Turn]:
    """Round by round, a turn for each task.

    Pieces are longer than `chunk` only in a row that is too long for all the tasks together.
    """
    turns: list[Turn] = []
    for rows in _first_fit_decreasing(sizes, chunk, tasks):
        length, own = _even_length([sizes[row] for row in rows], tasks), list[Turn]()
        for row in rows:
            starts, first = range(0, sizes[row], length), len(own)
            own += (Turn(row, x, min(length, sizes[row] - x), first, len(starts)) for x in starts)
        turns += own + [IDLE] * (tasks - len(own))
    return turns


def _first_fit_decreasing(sizes: Sequence[int], chunk: int, tasks: int) -> list[list[int]]:
    """The rows of each round."""
    rounds, free = list[list[int]](), list[int]()
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        pieces = count_pieces([sizes[row]], chunk)
        at = next((n for n, room in enumerate(free) if room >= pieces), len(free))
        if at == len(free):
            rounds.append([])
            free.append(tasks)
        rounds[at].append(row)
        free[at] -= pieces
    return rounds


def _even_length(sizes: Sequence[int], tasks: int) -> int:
    """The shortest pieces of which there are no more than tasks."""
    lengths = range(GRAIN, max(sizes) + GRAIN, GRAIN)
    return lengths[bisect_left(lengths, True, key=lambda n: count_pieces(sizes, n) <= tasks)]
