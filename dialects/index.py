"""Quasi-affine index expressions, kept simplified with the help of their variables' ranges.

An `Index` is a constant plus a sum of multiples of atoms: variables, floor divisions and
remainders. Each variable knows its range, so that reshaping there and back leaves nothing:

    x = 16 * i + j          with 0 <= j < 16
    x // 16 == i,  x % 16 == j,  x // 4 == 4 * i + j // 4,  4 * (x // 4) + x % 4 == x

Extents, factors, divisors and constants may be sizes that vary, and the same rules hold: with
0 <= j < t, (t * i + j) // t == i. A range is kept twice. `least` and `most` may be sizes, and hold
in each call; `low` and `high` are integers, and hold in all calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from .sizes import (
    Size,
    bound,
    divide,
    exact_quotient,
    gcd,
    key_of,
    lowest,
    maximum,
    minimum,
    surely,
)
from .types import Shape, strides_of


class Atom:
    """Something that an `Index` sums. Atoms with one `key` are equal."""

    __slots__ = ("_index", "high", "key", "least", "low", "most", "variables")
    key: str
    least: int
    most: int  # inclusive
    low: int
    high: int
    variables: frozenset[Var]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def index(self) -> Index:
        if (index := getattr(self, "_index", None)) is None:
            index = self._index = Index({self: 1}) if self.low != self.high else Index({}, self.low)
        return index


class Var(Atom):
    """A variable in 0 <= v < extent. Its `index` is 0 where the extent is 1."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name}:{key_of(extent)}"
        self.least = self.low = 0
        if isinstance(extent, Size):  # an axis that may be empty must stay in every index
            self.most, self.high = extent - 1, max(extent.high - 1, 1)
        else:
            self.most = self.high = max(extent - 1, 0)
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name


class FloorDiv(Atom):
    __slots__ = ("divisor", "of")

    def __init__(self, of: Index, divisor: int) -> None:
        self.of, self.divisor, self.variables = of, divisor, of.variables
        self.key = f"({of.key})/{key_of(divisor)}"
        if isinstance(divisor, Size):
            self.least = min(of.low, 0)
            whole = exact_quotient(of.most + 1, divisor)
            self.most = max(of.high, 0) // max(divisor.low, 1) if whole is None else whole - 1
        else:
            self.least, self.most = of.least // divisor, of.most // divisor
        self.low, self.high = lowest(self.least), bound(self.most)

    def __repr__(self) -> str:
        return f"{_factor(self.of)} floordiv {self.divisor}"


class Mod(Atom):
    __slots__ = ("divisor", "of")

    def __init__(self, of: Index, divisor: int) -> None:
        self.of, self.divisor, self.variables = of, divisor, of.variables
        self.key = f"({of.key})%{key_of(divisor)}"
        self.least = self.low = 0
        self.most, self.high = divisor - 1, max(bound(divisor) - 1, 0)

    def __repr__(self) -> str:
        return f"{_factor(self.of)} mod {self.divisor}"


class Index:
    """An immutable expression with `+`, `-`, and `*`, `//` and `%` by an integer or a size."""

    __slots__ = ("constant", "high", "key", "least", "low", "most", "terms", "variables")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        ordered = [(atom, factor) for atom, factor in terms.items() if factor]
        if len(ordered) > 1:
            ordered.sort(key=lambda term: (-magnitude(term[1]), term[0].key))
        self.terms: tuple[tuple[Atom, int], ...] = tuple(ordered)
        self.constant = least = most = constant
        key, variables = "", _NO_VARIABLES
        for atom, factor in ordered:
            if isinstance(factor, Size):
                ends = _scaled_range(atom.least, atom.most, factor)
                least, most = least + ends[0], most + ends[1]
                key += f"({factor.key})*{atom.key}+"
            else:
                least += factor * (atom.least if factor > 0 else atom.most)
                most += factor * (atom.most if factor > 0 else atom.least)
                key += f"{factor}*{atom.key}+"
            variables = variables | atom.variables
        self.least, self.most = least, most  # inclusive bounds, not always reached
        self.low = least.low if isinstance(least, Size) else least
        self.high = most.high if isinstance(most, Size) else most
        self.key = f"{key}{constant.key if isinstance(constant, Size) else constant}"
        self.variables = variables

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
    def has_sizes(self) -> bool:
        """Whether a factor, a divisor or the constant varies between calls."""
        inner = [atom for atom, _ in self.terms if isinstance(atom, FloorDiv | Mod)]
        numbers = [self.constant, *(n for _, n in self.terms), *(atom.divisor for atom in inner)]
        return any(isinstance(n, Size) for n in numbers) or any(x.of.has_sizes for x in inner)

    def with_sizes(self, change: Callable[[int], int]) -> Index:
        """The expression with `change` of each of its numbers, the variables' extents too."""

        def changed(atom: Atom) -> Index:
            if isinstance(atom, Var):
                return Var(atom.name, change(atom.extent)).index
            assert isinstance(atom, FloorDiv | Mod)
            inner, divisor = atom.of.with_sizes(change), change(atom.divisor) or 1
            return inner // divisor if isinstance(atom, FloorDiv) else inner % divisor

        return Index.sum(((changed(x), change(n)) for x, n in self.terms), change(self.constant))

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
            if isinstance(atom, Var):
                if atom.key == variable.key:
                    stride = factor
            elif variable in atom.variables:
                return None
        return stride

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        """Replaces variables, all at once."""
        if self.variables.isdisjoint(values):
            return self
        return Index.sum(
            [(_substituted(atom, values), factor) for atom, factor in self.terms], self.constant
        )

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return self._shifted(other) if other else self
        return Index.sum(((self, 1), (other, 1)))

    __radd__ = __add__

    def _shifted(self, by: int) -> Index:
        """self + by. With plain integers, the terms need not be sorted and summed again."""
        if not (type(by) is type(self.constant) is type(self.least) is type(self.most) is int):
            return Index(dict(self.terms), self.constant + by)
        new = object.__new__(Index)
        new.terms, new.variables, new.constant = self.terms, self.variables, self.constant + by
        new.least = new.low = self.least + by
        new.most = new.high = self.most + by
        new.key = f"{self.key[: self.key.rfind('+') + 1]}{new.constant}"
        return new

    def __sub__(self, other: Index | int) -> Index:
        return Index.sum(((self, 1), (other, -1))) if isinstance(other, Index) else self + -other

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
        if (quotient := rest._only_quotient(divisor)) is not None:
            return whole + quotient
        if not rest.terms:
            return whole + rest.constant // divisor
        if (parts := rest._coarse_part(divisor)) is not None:
            step, coarse, _ = parts
            return whole + coarse // (divisor // step)
        for atom, factor in rest.terms:
            if isinstance(atom, FloorDiv) and factor == 1:  # (x // a + y) // b = (x + a y) // (a b)
                others = rest - atom.index
                return whole + (atom.of + others * atom.divisor) // (atom.divisor * divisor)
        if isinstance(atom := rest.as_atom, Mod) and _divides(divisor, atom.divisor):
            return whole + atom.of // divisor % (atom.divisor // divisor)
        return whole + FloorDiv(rest, divisor).index

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if (quotient := rest._only_quotient(divisor)) is not None:
            return rest - quotient * divisor
        if not rest.terms:
            return Index.of(rest.constant % divisor)
        for atom, factor in rest.terms:
            if isinstance(atom, Mod) and _divides(divisor, factor * atom.divisor):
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
        quotient, remainder = divide(self.constant, divisor)
        whole, rest = dict[Atom, int](), dict[Atom, int]()
        for atom, factor in self.terms:
            if (times := exact_quotient(factor, divisor)) is None:
                rest[atom] = factor
            else:
                whole[atom] = times
        return Index(whole, quotient), Index(rest, remainder)

    def _only_quotient(self, divisor: int) -> int | None:
        """self // divisor, if that is one integer at all points."""
        if not isinstance(divisor, Size):
            return self.low // divisor if self.low // divisor == self.high // divisor else None
        fits = lambda n: surely(n * divisor <= self.least) and surely(self.most < (n + 1) * divisor)
        return next(filter(fits, (0, -1)), None)

    def _coarse_part(self, divisor: int) -> tuple[int, Index, Index] | None:
        """A step that divides `divisor`, with self = step * coarse + fine and 0 <= fine < step."""
        step = divisor
        for _, factor in self.terms:
            if (step := gcd(step, factor)) == 1:
                return None
            coarse, fine = self._split(step)
            if (shift := fine._only_quotient(step)) is not None:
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
            sign, size = _signed(factor)
            text += sign + (term if size == 1 else f"{size} * {term}")
        if self.constant or not text:
            text += "{}{}".format(*_signed(self.constant))
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


_NO_VARIABLES: frozenset[Var] = frozenset()
ZERO = Index({})


def magnitude(n: int) -> int:
    """The most that abs(n) can be."""
    return max(n.high, -n.low) if isinstance(n, Size) else abs(n)


def _scaled_range(least: int, most: int, factor: int) -> tuple[int, int]:
    """Of `factor` times a number from `least` to `most`."""
    if lowest(factor) >= 0 or bound(factor) <= 0:
        ends = factor * least, factor * most
        return ends if lowest(factor) >= 0 else (ends[1], ends[0])
    largest = magnitude(factor) * max(magnitude(least), magnitude(most))
    return -largest, largest


def _divides(divisor: int, n: int) -> bool:
    return exact_quotient(n, divisor) is not None


def _signed(n: int) -> tuple[str, int]:
    return (" - ", -n) if lowest(n) < 0 and bound(n) <= 0 else (" + ", n)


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
        if extent in (0, 1) or stride == 0:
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
        return surely(self.low <= self.index.least) and surely(self.index.most < self.high)

    @property
    def never(self) -> bool:
        is_empty = surely(self.high <= self.low)
        return (
            is_empty or surely(self.index.most < self.low) or surely(self.high <= self.index.least)
        )

    def substitute(self, values: Mapping[Var, Index]) -> Guard:
        return Guard(self.low, self.index.substitute(values), self.high)

    def __repr__(self) -> str:
        return f"{self.low} <= {self.index} < {self.high}"


def bounds(index: Index, guards: Sequence[Guard]) -> tuple[int, int]:
    """Inclusive bounds of `index` over the points at which all of `guards` hold."""
    low = high = index.constant
    for atom, factor in index.terms:
        least, most = atom.least, atom.most
        if isinstance(atom, FloorDiv) and not isinstance(atom.divisor, Size):
            least, most = (end // atom.divisor for end in bounds(atom.of, guards))
        least, most = _scaled_range(least, most, factor)
        low, high = low + least, high + most
    factors = dict(index.terms)
    for position, guard in enumerate(guards):
        # Write index as scale * guard.index + rest, and bound the two apart.
        scales = (divide(factors.get(atom, 0), factor)[0] for atom, factor in guard.index.terms)
        for scale in filter(None, dict.fromkeys(scales if index.terms else [1])):
            least, most = bounds(index - guard.index * scale, guards[position + 1 :])
            ends = _scaled_range(guard.low, guard.high - 1, scale)
            low, high = maximum(low, least + ends[0]), minimum(high, most + ends[1])
    return low, high
