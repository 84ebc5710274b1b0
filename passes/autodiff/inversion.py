"""Inverts an access: given an element, finds the points of an iteration space that read it.

For a convolution's read x[2 * i + k], with k < 3, the element j is read at the points

    k = 2 * r + j mod 2,   i = j floordiv 2 - r,   for r < 2

at which k and i are in range. So its gradient sums over a window, not over the whole output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from ...dialects.index import FloorDiv, Guard, Index, Mod, Var, magnitude
from ...dialects.index_syntax import Access
from ...dialects.sizes import VaryingSizeError, bound, gcd, lowest, varies
from ..rounding import ceil_div


@dataclass(frozen=True)
class Preimage:
    """Each point of `free` at which `guards` hold gives one point of the space, as `values`."""

    values: dict[Var, Index]
    free: list[Var]
    guards: list[Guard]

    def substitute(self, elements: Mapping[Var, Index]) -> "Preimage":
        """The same points, with other axes for the element."""
        values = {axis: value.substitute(elements) for axis, value in self.values.items()}
        guards = (guard.substitute(elements) for guard in self.guards)
        return Preimage(values, self.free, [guard for guard in guards if not guard.always])


def invert(access: Access, space: Sequence[Var], element: Sequence[Index]) -> Preimage:
    """The points of `space` at which `access` reads `element`, each of them once."""
    solver = _Solver(space, {v.name for index in element for v in index.variables})
    for index, wanted in zip(access.indices, element, strict=True):
        solver.solve(solver.linear(index) - wanted)
    guards = [
        *(Guard(0, value, variable.extent) for variable, value in solver.values.items()),
        *solver.guards,
        *(guard.substitute(solver.values) for guard in access.guards),
    ]
    guards = [guard for guard in dict.fromkeys(guards) if not guard.always]
    return Preimage({v: solver.values[v] for v in space}, list(solver.free), guards)


class _Solver:
    """Eliminates one unknown for each equation. Those that remain are `free`."""

    def __init__(self, space: Sequence[Var], taken: set[str]) -> None:
        self.values = {variable: variable.index for variable in space}
        self.free = dict.fromkeys(variable for variable in space if variable.high)
        self.guards: list[Guard] = []
        self.taken = taken | {variable.name for variable in space}
        self.divisions: dict[tuple[Index, int], tuple[Index, Index]] = {}

    def linear(self, index: Index) -> Index:
        """`index` over new unknowns q and r for each e floordiv d and e mod d, as e = d q + r."""
        terms: list[tuple[Index, int]] = []
        for atom, factor in index.terms:
            if isinstance(atom, FloorDiv | Mod):
                quotient, remainder = self._divide(atom.of, atom.divisor)
                terms.append((quotient if isinstance(atom, FloorDiv) else remainder, factor))
            else:
                terms.append((atom.index, factor))
        return Index.sum(terms, index.constant)

    def _divide(self, of: Index, divisor: int) -> tuple[Index, Index]:
        if (of, divisor) not in self.divisions:
            whole = FloorDiv(of, divisor)
            least = whole.least
            quotient, remainder = self._fresh(whole.most - least + 1), self._fresh(divisor)
            self.values |= {quotient: quotient.index, remainder: remainder.index}
            self.divisions[of, divisor] = quotient.index + least, remainder.index
            self.solve(self.linear(of) - (quotient.index + least) * divisor - remainder.index)
        return self.divisions[of, divisor]

    def solve(self, zero: Index) -> None:
        zero = zero.substitute(self.values)
        while factors := {v: s for v in self.free if (s := zero.stride(v))}:
            # The equation is: the sum of factor * unknown = rest.
            rest = Index(dict(factors.items())) - zero
            if vanishing := [s for s in factors.values() if lowest(abs(s)) == 0]:
                raise VaryingSizeError(f"an index's factor {vanishing[0]} may be 0")
            common = reduce(gcd, factors.values(), 0)
            self.guards.append(Guard(0, rest % common, 1))
            rest, factors = rest // common, {v: s // common for v, s in factors.items()}
            pivot = max(factors, key=lambda v: (bound(v.extent), -magnitude(factors[v])))
            is_dense = abs(factors[pivot]) == 1 and 2 * bound(pivot.extent) > rest.high - rest.low
            if not is_dense and (split := _congruence(factors)) is not None:
                # The other factors share a divisor, which fixes this unknown's remainder.
                unknown, divisor = split
                factor, quotient = (
                    factors.pop(unknown),
                    self._fresh(ceil_div(unknown.extent, divisor)),
                )
                inverse = factor if varies(divisor) else pow(factor, -1, divisor)
                remainder = rest * inverse % divisor
                self._assign(unknown, quotient.index * divisor + remainder)
                others = Index({v: s // divisor for v, s in factors.items()})
                zero = others + quotient.index * factor - (rest - remainder * factor) // divisor
                continue
            factor = factors.pop(pivot)
            rest = (rest - Index(dict(factors.items()))) * (1 if factor > 0 else -1)
            self.guards.append(Guard(0, rest % abs(factor), 1))
            self._assign(pivot, rest // abs(factor))
            return
        self.guards.append(Guard(0, zero, 1))

    def _fresh(self, extent: int) -> Var:
        name = next(f"r{n}" for n in range(len(self.taken) + 1) if f"r{n}" not in self.taken)
        self.taken.add(name)
        if Var(name, extent).high:
            self.free[Var(name, extent)] = None
        return Var(name, extent)

    def _assign(self, unknown: Var, value: Index) -> None:
        del self.free[unknown]
        self.values = {v: each.substitute({unknown: value}) for v, each in self.values.items()}
        self.guards = [guard.substitute({unknown: value}) for guard in self.guards]


def _congruence(factors: dict[Var, int]) -> tuple[Var, int] | None:
    for unknown in sorted(factors, key=lambda v: bound(v.extent)):
        factor = factors[unknown]
        divisor = reduce(gcd, (s for v, s in factors.items() if v is not unknown), 0)
        has_inverse = factor in (1, -1) or not (varies(factor) or varies(divisor))
        if bound(divisor) > 1 and has_inverse:
            return unknown, divisor
    return None
