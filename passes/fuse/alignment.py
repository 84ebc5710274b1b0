"""Finds the axes on which two nests can run as one.

Two offsets that must be equal are matched stride by stride, and an axis is split where the other
side has a shorter one. For the store `[i]` over (i: 48) and the load `[6 * p + q]` over
(p: 8, q: 6), `i` is split into (8, 6), and the halves become `p` and `q`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ...dialects.index import Index, Var, magnitude, row_major
from ...dialects.sizes import exact_quotient, lowest
from ..nests import extent_of


class Alignment:
    """Gives the axes of two nests in terms of common ones."""

    def __init__(
        self, first: Sequence[Var], second: Sequence[Var], new_axis: Callable[[int], Var]
    ) -> None:
        self.sides = list(first), list(second)
        """The axes that each nest now runs over."""
        self.values: dict[Var, Index] = {}
        self.new_axis = new_axis

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(dict.fromkeys(self.sides[0] + self.sides[1]))

    def leftover(self, side: int) -> list[Var]:
        """The axes of one nest that the other does not have."""
        return [axis for axis in self.sides[side] if axis not in self.sides[1 - side]]

    def equate(self, first: Index, second: Index) -> bool:
        """Tries to make an offset of each nest equal. Changes nothing if it fails."""
        saved = self.sides, self.values
        if not self._equate(first.substitute(self.values), second.substitute(self.values)):
            self.sides, self.values = saved
            return False
        return True

    def pair_leftovers(self) -> bool:
        """Tries to lay the remaining axes of the two nests over one another."""
        ends = self.leftover(0), self.leftover(1)
        if not all(ends) or extent_of(ends[0]) != extent_of(ends[1]):
            return not all(ends)
        return self.equate(*map(row_major, ends))

    def _equate(self, first: Index, second: Index) -> bool:
        while first != second:
            if first.constant != second.constant:
                return False
            common = set(first.terms) & set(second.terms)
            ours, theirs = (_finest(set(each.terms) - common) for each in (first, second))
            if ours is None or theirs is None or ours[1] != theirs[1]:
                return False
            (a, _), (b, _) = ours, theirs
            if a not in self.leftover(0) or b not in self.leftover(1):
                return False
            if a.extent == b.extent:
                step = self._replace(b, [a])
            else:
                short, long = (a, b) if exact_quotient(b.extent, a.extent) else (b, a)
                if not (times := exact_quotient(long.extent, short.extent)) or lowest(times) < 0:
                    return False
                step = self._replace(long, [self.new_axis(times), short])
            first, second = first.substitute(step), second.substitute(step)
        return True

    def _replace(self, axis: Var, parts: Sequence[Var]) -> dict[Var, Index]:
        step = {axis: row_major(parts)}
        self.values = {old: new.substitute(step) for old, new in self.values.items()} | step
        first, second = (
            [new for old in side for new in (parts if old == axis else [old])]
            for side in self.sides
        )
        self.sides = first, second
        return step


def _finest(terms: Iterable[tuple[object, int]]) -> tuple[Var, int] | None:
    """The axis with the smallest stride, and that stride."""
    axes = [(atom, factor) for atom, factor in terms if isinstance(atom, Var)]
    return min(axes, key=lambda term: (magnitude(term[1]), term[0].key), default=None)
