"""The table in which a task finds its pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...rounding import ceil_div

PIECE_COST = 128
"""What it takes to start on a piece, in elements, so that tiny tensors do not count as free."""


class Work(NamedTuple):
    """How a member's rows are cut. Its lists follow one another in the launch's second table."""

    sizes: list[int]
    firsts: list[int]
    """For each row, its first piece."""
    rows: list[int]
    """For each piece, its row."""
    starts: list[int]
    """For each task and one more, its first piece. Empty if each task takes one."""

    @property
    def words(self) -> list[int]:
        return self.sizes + self.firsts + self.rows + self.starts

    @staticmethod
    def of(sizes: Sequence[int], chunk: int, tasks: int) -> Work:
        """The longest rows come first, so that short ones even out the end."""
        rows, firsts, costs = list[int](), [0] * len(sizes), list[int]()
        for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
            firsts[row] = len(rows)
            for start in range(0, sizes[row], chunk):
                rows.append(row)
                costs.append(min(chunk, sizes[row] - start) + PIECE_COST)
        starts = [] if tasks >= len(rows) else list(_even_cuts(costs, tasks))
        return Work(list(sizes), firsts, rows, starts)


def count_pieces(sizes: Sequence[int], chunk: int) -> int:
    return sum(ceil_div(size, chunk) for size in sizes)


def _even_cuts(costs: Sequence[int], tasks: int) -> Iterator[int]:
    """Where each task starts, and the last one ends. Each takes its share of what is left."""
    position, left = 0, sum(costs)
    for later in reversed(range(tasks)):
        yield position
        goal = left * later // (later + 1)
        while left > goal and position < len(costs) - later:
            left, position = left - costs[position], position + 1
    yield len(costs)
