"""Polynomials in bounded integer variables, as plain dicts, and bounds on their values.

    {(b, t): 2, (t,): -1, (): 5}   is   2 b t - t + 5

The bounds are exact for a polynomial that is linear in each of its variables, since its extremes
lie at corners of their box. For any other they are safe, but may be loose. Where that leaves
the sign open, as it does for nested minima, they are found by trying every value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_EXPANSIONS = 3
"""Compound variables that `extremes` looks into. Each multiplies its work."""
MOST_POINTS = 1 << 18
"""Values that `extremes` tries, which takes about a millisecond."""


class Variable:
    """An integer from `low` to `high`. Those with one `key` are equal."""

    __slots__ = ("high", "key", "low")

    def __init__(self, key: str, low: int, high: int) -> None:
        self.key, self.low, self.high = key, low, high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def expansions(self) -> Sequence[Polynomial]:
        """Other ways to write it, which show how it moves with other variables."""
        return ()

    @property
    def operands(self) -> Sequence[Polynomial]:
        """Those that a compound variable is a function of."""
        return ()

    def apply(self, first: Any, second: Any) -> Any:
        """That function, on arrays."""
        raise NotImplementedError


Monomial = tuple[Variable, ...]
"""A product, in the order of its variables' keys."""
Polynomial = Mapping[Monomial, Any]
"""The coefficients are integers or fractions, and never 0."""


def add(first: Polynomial, second: Polynomial, scale: Any = 1) -> Polynomial:
    """first + scale * second"""
    total = dict(first)
    for monomial, coefficient in second.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def multiply(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for ours, scale in first.items():
        row = {_product(ours, theirs): coefficient for theirs, coefficient in second.items()}
        total = add(total, row, scale)
    return total


def _product(first: Monomial, second: Monomial) -> Monomial:
    return tuple(sorted(first + second, key=lambda variable: variable.key))


def rank(monomial: Monomial) -> tuple[int, list[str]]:
    """Sorts the highest degree first, in an order that multiplication keeps."""
    return -len(monomial), [variable.key for variable in monomial]


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division over the integers: the quotient and the remainder."""
    leading = min(divisor, key=rank)
    quotient: dict[Monomial, int] = {}
    remainder: dict[Monomial, int] = {}
    while dividend:
        term = min(dividend, key=rank)
        times, rest = divmod(dividend[term], divisor[leading])
        if rest or (others := without(term, leading)) is None:
            remainder[term] = dividend[term]
            dividend = add(dividend, {term: dividend[term]}, -1)
        else:
            quotient[others] = times
            dividend = add(dividend, multiply({others: times}, divisor), -1)
    return quotient, remainder


def without(monomial: Monomial, part: Monomial) -> Monomial | None:
    """The other factors of `monomial`, if it has those of `part`."""
    others = list(monomial)
    for variable in part:
        if variable not in others:
            return None
        others.remove(variable)
    return tuple(others)


def substitute(polynomial: Polynomial, variable: Variable, value: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in polynomial.items():
        term: Polynomial = {tuple(each for each in monomial if each != variable): coefficient}
        for _ in range(monomial.count(variable)):
            term = multiply(term, value)
        total = add(total, term)
    return total


def extremes(polynomial: Polynomial) -> tuple[int, int]:
    """Inclusive bounds of a polynomial whose values are integers."""
    low, high = _relaxed(polynomial, frozenset(), MOST_EXPANSIONS)
    low, high = math.ceil(low), math.floor(high)
    if low <= 0 <= high and low < high and any(x.operands for x in _variables(polynomial)):
        return _by_enumeration(polynomial) or (low, high)
    return low, high


def _by_enumeration(polynomial: Polynomial) -> tuple[int, int] | None:
    """The exact bounds. None if there are too many points, or if 64 bits may not hold a sum."""
    # A variable in which it is linear has its extremes at its two ends.
    is_linear: dict[Variable, bool] = {}
    parts = [polynomial]
    for part in parts:
        sizes = (abs(n) * math.prod(max(-x.low, x.high) for x in term) for term, n in part.items())
        if sum(sizes) >> 62:
            return None
        for x in _variables(part):
            parts += () if x in is_linear else x.operands
            is_linear[x] = part is polynomial and all(term.count(x) < 2 for term in part)
    axes = {
        x: (x.low, x.high) if linear else range(x.low, x.high + 1)
        for x, linear in is_linear.items()
        if not x.operands
    }
    if math.prod(map(len, axes.values())) > MOST_POINTS:
        return None
    grid = (np.arange(a.start, a.stop) if isinstance(a, range) else a for a in axes.values())
    values: dict[Variable, Any] = dict(zip(axes, np.ix_(*grid)))

    def value_of(x: Variable) -> Any:
        if x not in values:
            values[x] = x.apply(*map(total, x.operands))
        return values[x]

    def total(part: Polynomial) -> Any:
        return sum(n * math.prod(map(value_of, term)) for term, n in part.items())

    found = total(polynomial)
    return int(found.min()), int(found.max())


def _variables(polynomial: Polynomial) -> list[Variable]:
    return list(dict.fromkeys(variable for monomial in polynomial for variable in monomial))


def _relaxed(polynomial: Polynomial, opaque: frozenset[Variable], depth: int) -> tuple[Any, Any]:
    """The tightest bounds over the ways to write it. The `opaque` variables stay as they are."""
    variables = _variables(polynomial)
    # A variable that stands alone moves with nothing, so its own bounds are the best.
    for variable in variables if depth and len(variables) > 1 else ():
        if variable not in opaque and (expansions := variable.expansions()):
            ways = [substitute(polynomial, variable, each) for each in expansions]
            found = [_relaxed(way, opaque | {variable}, depth - 1) for way in (polynomial, *ways)]
            return max(low for low, _ in found), min(high for _, high in found)
    return _over_box(polynomial)


def _over_box(polynomial: Polynomial) -> tuple[Any, Any]:
    """The bounds if all variables move apart."""
    variables = _variables(polynomial)
    if all(each.low >= 0 for each in variables):
        signs = {coefficient > 0 for monomial, coefficient in polynomial.items() if monomial}
        if len(signs) < 2:  # it is monotonic
            at_low = sum(n * math.prod(x.low for x in term) for term, n in polynomial.items())
            at_high = sum(n * math.prod(x.high for x in term) for term, n in polynomial.items())
            return min(at_low, at_high), max(at_low, at_high)
    for variable in variables:
        if any(monomial.count(variable) > 1 for monomial in polynomial):
            polynomial = _linearized(polynomial, variable)
    # The search is quicker in plain integers.
    variables, scale = (
        _variables(polynomial),
        math.lcm(*(n.denominator for n in polynomial.values())),
    )
    numbers, box = {x: at for at, x in enumerate(variables)}, [(x.low, x.high) for x in variables]
    terms = {tuple(numbers[x] for x in term): int(n * scale) for term, n in polynomial.items()}
    low, high = _least(terms, box), -_least({term: -n for term, n in terms.items()}, box)
    return -(-low // scale), high // scale


def _least(terms: Mapping[tuple[int, ...], int], box: Sequence[tuple[int, int]]) -> int:
    """Of a polynomial that is linear in each variable. They are numbered, and `box` has their ends.

    A variable whose slope has one sign all over the box goes to the end that it slopes down to.
    Only if there is none are both ends of one tried.
    """
    slopes: dict[int, tuple[int, int]] = {}
    for term, n in terms.items():
        for variable in term:
            ends = [n, n]
            for other in term:
                if other != variable:
                    ends = sorted(x * y for x in (ends[0], ends[-1]) for y in box[other])
            low, high = slopes.get(variable, (0, 0))
            slopes[variable] = low + ends[0], high + ends[-1]
    if not slopes:
        return terms.get((), 0)
    settled = {x: box[x][low < 0] for x, (low, high) in slopes.items() if low >= 0 or high <= 0}
    if settled:
        return _least(_fixed(terms, settled), box)
    commonest = max(slopes, key=lambda x: sum(x in term for term in terms))
    return min(_least(_fixed(terms, {commonest: end}), box) for end in box[commonest])


def _fixed(
    terms: Mapping[tuple[int, ...], int], values: Mapping[int, int]
) -> dict[tuple[int, ...], int]:
    total: dict[tuple[int, ...], int] = {}
    for term, n in terms.items():
        rest = tuple(x for x in term if x not in values)
        total[rest] = total.get(rest, 0) + n * math.prod(values.get(x, 1) for x in term)
    return total


def _linearized(polynomial: Polynomial, variable: Variable) -> Polynomial:
    """With x = low + u, and each power of u as a variable of its own."""
    shifted = substitute(polynomial, variable, {(variable,): 1, (): variable.low})
    span, total = variable.high - variable.low, dict[Monomial, Any]()
    for monomial, coefficient in shifted.items():
        degree = monomial.count(variable)
        power = (Variable(f"{variable.key}^{degree}", 0, span**degree),) if degree else ()
        total[_product(tuple(x for x in monomial if x != variable), power)] = coefficient
    return total
