"""Quasi-affine index expressions, kept simplified with the help of their variables' ranges.

An `Index` is a constant plus a sum of multiples of atoms: variables, floor divisions and
remainders. Each variable knows its range, so that reshaping there and back leaves nothing:

    x = 16 * i + j          with 0 <= j < 16
    x // 16 == i,  x % 16 == j,  x // 4 == 4 * i + j // 4,  4 * (x // 4) + x % 4 == x
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .types import Shape, strides_of


class Atom:
    """Something that an `Index` sums. Atoms with one `key` are equal."""

    __slots__ = ("high", "key", "low", "variables")
    key: str
    low: int
    high: int  # inclusive
    variables: frozenset[Var]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def index(self) -> Index:
        return Index({self: 1}) if self.low != self.high else Index({}, self.low)


class Var(Atom):
    """A variable in 0 <= v < extent. Its `index` is 0 where the extent is 1."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}:{extent}"
        self.low, self.high = 0, max(extent - 1, 0)
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name


class FloorDiv(Atom):
    __slots__ = ("divisor", "of")

    def __init__(self, of: Index, divisor: int) -> None:
        self.of, self.divisor, self.variables = of, divisor, of.variables
        self.key = f"({of.key})/{divisor}"
        self.low, self.high = of.low // divisor, of.high // divisor

    def __repr__(self) -> str:
        return f"{_factor(self.of)} floordiv {self.divisor}"


class Mod(Atom):
    __slots__ = ("divisor", "of")

    def __init__(self, of: Index, divisor: int) -> None:
        self.of, self.divisor, self.variables = of, divisor, of.variables
        self.key = f"({of.key})%{divisor}"
        self.low, self.high = 0, divisor - 1

    def __repr__(self) -> str:
        return f"{_factor(self.of)} mod {self.divisor}"


class Index:
    """An immutable expression with `+`, `-`, and `*`, `//` and `%` by an integer."""

    __slots__ = ("constant", "high", "key", "low", "terms", "variables")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        ordered = [(atom, factor) for atom, factor in terms.items() if factor]
        if len(ordered) > 1:
            ordered.sort(key=lambda term: (-abs(term[1]), term[0].key))
        self.terms: tuple[tuple[Atom, int], ...] = tuple(ordered)
        self.constant = low = high = constant
        key, variables = "", _NO_VARIABLES
        for atom, factor in ordered:
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            key += f"{factor}*{atom.key}+"
            variables = variables | atom.variables
        self.low, self.high = low, high  # inclusive bounds, not always reached
        self.key, self.variables = f"{key}{constant}", variables

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return value.index if isinstance(value, Atom) else Index({}, value)

    @staticmethod
    def sum(scaled: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        """The sum of `index * factor` over the pairs, plus `constant`."""
        terms: dict[Atom, int] = {}
        for index, scale in scaled:
            constant += index.constant * scale
            for atom, factor in index.terms:
                terms[atom] = terms.get(atom, 0) + factor * scale
        return _recombined(terms, constant)

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    @property
    def as_atom(self) -> Atom | None:
        """The atom, if this is exactly one."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant:
            return self.terms[0][0]
        return None

    def stride(self, variable: Var) -> int | None:
        """How far one step of `variable` moves; None if it is under a division or remainder."""
        stride = 0
        for atom, factor in self.terms:
            if variable in atom.variables:
                if not isinstance(atom, Var):
                    return None
                stride = factor
        return stride

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        """Replaces variables, all at once."""
        if self.variables.isdisjoint(values):
            return self
        return Index.sum(
            ((_substituted(atom, values), factor) for atom, factor in self.terms), self.constant
        )

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(dict(self.terms), self.constant + other) if other else self
        return Index.sum(((self, 1), (other, 1)))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + -other if isinstance(other, int) else Index.sum(((self, 1), (other, -1)))

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, scale: int) -> Index:
        if scale == 1:
            return self
        return Index({atom: factor * scale for atom, factor in self.terms}, self.constant * scale)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        if (parts := rest._coarse_part(divisor)) is not None:
            step, coarse, _ = parts
            return whole + coarse // (divisor // step)
        for atom, factor in rest.terms:
            if isinstance(atom, FloorDiv) and factor == 1:  # (x // a + y) // b = (x + a y) // (a b)
                others = rest - atom.index
                return whole + (atom.of + others * atom.divisor) // (atom.divisor * divisor)
        if isinstance(atom := rest.as_atom, Mod) and atom.divisor % divisor == 0:
            return whole + atom.of // divisor % (atom.divisor // divisor)
        return whole + FloorDiv(rest, divisor).index

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        for atom, factor in rest.terms:
            if isinstance(atom, Mod) and factor * atom.divisor % divisor == 0:
                opened = {each: scale for each, scale in rest.terms if each is not atom}
                for each, scale in atom.of.terms:
                    opened[each] = opened.get(each, 0) + scale * factor
                return Index(opened, rest.constant + atom.of.constant * factor) % divisor
        if (parts := rest._coarse_part(divisor)) is not None:
            step, coarse, fine = parts
            return coarse % (divisor // step) * step + fine
        return Mod(rest, divisor).index

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, such that self = whole * divisor + rest."""
        quotient, remainder = divmod(self.constant, divisor)
        whole = {atom: factor // divisor for atom, factor in self.terms if factor % divisor == 0}
        rest = {atom: factor for atom, factor in self.terms if factor % divisor}
        return Index(whole, quotient), Index(rest, remainder)

    def _coarse_part(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A step that divides `divisor`, with self = step * coarse + fine and 0 <= fine < step."""
        step = divisor
        for _, factor in self.terms:
            if (step := math.gcd(step, factor)) == 1:
                return None
            coarse, fine = self._split(step)
            if (shift := fine.low // step) == fine.high // step:
                return step, coarse + shift, fine - shift * step
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        text = ""
        for atom, factor in self.terms:
            term = f"({atom})" if factor != 1 and not isinstance(atom, Var) else str(atom)
            term = term if abs(factor) == 1 else f"{abs(factor)} * {term}"
            text += (" - " if factor < 0 else " + ") + term
        if self.constant or not text:
            text += f" - {-self.constant}" if self.constant < 0 else f" + {self.constant}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


_NO_VARIABLES: frozenset[Var] = frozenset()
ZERO = Index({})


def _factor(index: Index) -> str:
    return str(index) if isinstance(index.as_atom, Var) else f"({index})"


def _substituted(atom: Atom, values: Mapping[Var, Index]) -> Index:
    if isinstance(atom, Var):
        return values.get(atom) or atom.index
    assert isinstance(atom, FloorDiv | Mod)
    inner = atom.of.substitute(values)
    return inner // atom.divisor if isinstance(atom, FloorDiv) else inner % atom.divisor


def _recombined(terms: dict[Atom, int], constant: int) -> Index:
    """Undoes d * (x // d) + x % d, and d * (x // d % e) + x % d."""
    for atom, factor in terms.items():
        if not isinstance(atom, Mod) or not factor:
            continue
        for other, other_factor in terms.items():
            if other_factor != factor * atom.divisor or isinstance(other, Var):
                continue
            quotient = atom.of // atom.divisor
            if quotient == other.index:
                whole = atom.of
            elif isinstance(other, Mod) and quotient % other.divisor == other.index:
                whole = atom.of % (atom.divisor * other.divisor)
            else:
                continue
            rest = {each: scale for each, scale in terms.items() if each not in (atom, other)}
            if not any(each in (atom, other) for each, _ in whole.terms):
                return Index.sum(((Index(rest, constant), 1), (whole, factor)))
    return Index(terms, constant)


def flatten(indices: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of an element."""
    return Index.sum(zip(indices, strides_of(shape), strict=True))


def row_major(axes: Sequence[Var]) -> Index:
    """The row-major position of a point among all those of `axes`."""
    return flatten([axis.index for axis in axes], tuple(axis.extent for axis in axes))


def unflatten(offset: Index, shape: Shape) -> tuple[Index, ...]:
    """The indices of the element at a row-major offset that lies inside `shape`."""
    indices: list[Index] = []
    outermost = True
    for extent, stride in zip(shape, strides_of(shape), strict=True):
        if extent <= 1 or stride == 0:
            indices.append(ZERO)
            continue
        indices.append(offset // stride if outermost else offset // stride % extent)
        outermost = False
    return tuple(indices)


@dataclass(frozen=True)
class Guard:
    """The condition low <= index < high."""

    low: int
    index: Index
    high: int

    @property
    def always(self) -> bool:
        return self.low <= self.index.low and self.index.high < self.high

    @property
    def never(self) -> bool:
        return self.index.high < self.low or self.high <= max(self.index.low, self.low)

    def substitute(self, values: Mapping[Var, Index]) -> Guard:
        return Guard(self.low, self.index.substitute(values), self.high)

    def __repr__(self) -> str:
        return f"{self.low} <= {self.index} < {self.high}"


def bounds(index: Index, guards: Sequence[Guard]) -> tuple[int, int]:
    """Inclusive bounds of `index` over the points at which all of `guards` hold."""
    low = high = index.constant
    for atom, factor in index.terms:
        least, most = atom.low, atom.high
        if isinstance(atom, FloorDiv):
            least, most = (end // atom.divisor for end in bounds(atom.of, guards))
        low += factor * (least if factor > 0 else most)
        high += factor * (most if factor > 0 else least)
    factors = dict(index.terms)
    for position, guard in enumerate(guards):
        # Write index as scale * guard.index + rest, and bound the two apart.
        scales = {factors.get(atom, 0) // factor for atom, factor in guard.index.terms}
        for scale in scales - {0}:
            least, most = bounds(index - guard.index * scale, guards[position + 1 :])
            ends = guard.low * scale, (guard.high - 1) * scale
            low, high = max(low, least + min(ends)), min(high, most + max(ends))
    return low, high
