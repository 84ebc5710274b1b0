"""The words that steer an executor, of which some may be sizes that vary between calls."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import lru_cache, partial

from ..dialects.sizes import Size, evaluated
from .device import Buffer
from .plan import Plan

MOST_KEPT = 256
"""Sets of sizes whose words are remembered."""
_MASK = (1 << 64) - 1  # a negative number is kept in two's complement


class Words:
    def __init__(self, plan: Plan, words: Sequence[int]) -> None:
        self._fixed = array("Q", (0 if isinstance(x, Size) else x & _MASK for x in words))
        places: dict[Size, list[int]] = {}
        for at, word in enumerate(words):
            if isinstance(word, Size):
                places.setdefault(word, []).append(at)
        names, end = [dim.name for dim in plan.dims], len(plan.arguments)
        self._dims = slice(end - len(names), end) if places else None
        self._filled = lru_cache(MOST_KEPT)(partial(_filled, self._fixed, places, names))

    def at(self, operands: Sequence[Buffer | bytes]) -> array[int]:
        """The words for the sizes of a call. They must not be changed."""
        return self._fixed if self._dims is None else self._filled(*operands[self._dims])


def _filled(
    fixed: array[int], places: dict[Size, list[int]], names: list[str], *dims: bytes
) -> array[int]:
    values = {name: int.from_bytes(dim, "little") for name, dim in zip(names, dims, strict=True)}
    words = fixed[:]
    for size, positions in places.items():
        word = evaluated(size, values) & _MASK
        for at in positions:
            words[at] = word
    return words
