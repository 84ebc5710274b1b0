"""Gives PyTorch's symbolic sizes the bounds that backlit's need.

PyTorch knows some, such as the length of a table of positions. Any other size gets room to grow,
and the graph compiles again if it outgrows that.
"""

import math
from collections.abc import Collection, Iterator

import sympy

from ...dialects.sizes import Dim
from ...passes.rounding import power_at_least
from .sizes import Sizes, Values

GROWTH, LEAST_BOUND = 16, 256
"""A bound is at most this many times a size, or this large. Strategies are chosen at the bound."""
ROOM = {"cpu": 256 << 20, "cuda": 32 << 20}
"""Bounds grow until a tensor would have this many bytes. On a CPU, untouched pages cost nothing."""
BUDGET_GROWTH = 1.25
"""Under a budget a bound is the next power of two past this, since the plan is for the bound."""


class Bounds:
    """For each symbol of a graph, a dim or a fixed value.

    Symbols that are equal share a dim until a call tells them apart. PyTorch gives each tensor of a
    key-value cache a length of its own, and with those no two layers would share a kernel.
    """

    def __init__(self, sizes: Sizes, values: Values, limits: Values) -> None:
        """The symbols in `limits` vary up to those, unless negative. Others keep their `values`."""
        self.sizes: dict[sympy.Symbol, int] = dict(values)
        self.dims: dict[sympy.Symbol, tuple[Dim, int]] = {}
        """A symbol is its dim times a number, if PyTorch has found it to be a multiple of that."""
        equal: dict[int, list[sympy.Symbol]] = {}
        for symbol in limits:
            if values[symbol] >= 0:  # under a budget, the limits are those of an earlier call
                equal.setdefault(values[symbol], []).append(symbol)
        for number, (value, symbols) in enumerate(equal.items()):
            unit = math.gcd(value, math.lcm(*map(sizes.unit, symbols)))
            low = min(value, max(0, *(sizes.range(symbol)[0] for symbol in symbols)))
            high = max(value, min(limits[symbol] for symbol in symbols))
            # Names by position, since PyTorch's would keep equal programs apart in the cache.
            dim = Dim(f"s{number}", min=-(-low // unit), max=high // unit)
            for symbol in symbols if dim.min < dim.max else ():
                self.sizes[symbol], self.dims[symbol] = dim * unit, (dim, unit)

    def fit(self, values: Values) -> dict[str, int] | None:
        """The dims' values in a call with these sizes, or None if it needs other bounds."""
        found: dict[str, int] = {}
        for symbol, value in values.items():
            if symbol in self.dims:
                dim, unit = self.dims[symbol]
                own = found.setdefault(dim.name, value // unit)
                if own * unit != value or not dim.min <= own <= dim.max:
                    return None
            elif value != self.sizes.get(symbol):
                return None
        return found


def limits_to_try(
    sizes: Sizes, values: Values, fixed: Collection[sympy.Symbol], kind: str, has_budget: bool
) -> Iterator[dict[sympy.Symbol, int]]:
    """Bounds for the symbols that may vary: roomy ones, and under a budget, then the tightest."""
    free = (x for x in values if x in sizes.of_tensors and x not in fixed)
    least = {x: values[x] for x in free if values[x] >= 0}  # an amount of padding may be negative
    least |= {x: sizes.range(x)[1] for x in least if x in sizes.declared}
    if not has_budget:
        yield _grown(sizes, values, least, ROOM[kind])
        return
    roomy = _within_range(sizes, {x: math.ceil(n * BUDGET_GROWTH) for x, n in least.items()})
    yield roomy
    if roomy != least:
        yield least


def _within_range(sizes: Sizes, wanted: Values) -> dict[sympy.Symbol, int]:
    return {x: min(power_at_least(n), sizes.range(x)[1]) for x, n in wanted.items()}


def _grown(sizes: Sizes, values: Values, least: Values, room: int) -> dict[sympy.Symbol, int]:
    """Doubles the bounds in turn, for as long as there is room."""
    limits = _within_range(sizes, {x: n + 1 for x, n in least.items()})
    most = _within_range(sizes, {x: max(GROWTH * n, LEAST_BOUND) for x, n in least.items()})
    while growing := [x for x in limits if limits[x] < most[x]]:
        for symbol in growing:
            doubled = limits | {symbol: min(2 * limits[symbol], most[symbol])}
            if sizes.largest_bytes({**values, **doubled}) <= room:
                limits = doubled
            else:
                most[symbol] = limits[symbol]
    return limits


def describe_change(old: Bounds, values: Values) -> str:
    """Why a call with these sizes does not fit."""
    changes: dict[str, None] = {}
    for symbol, value in values.items():
        if old.fit({symbol: value}) is not None:
            continue
        if symbol in old.dims:
            dim, unit = old.dims[symbol]
            changes[f"grew to {value}, past its bound of {dim.max * unit}"] = None
        else:
            changes[f"changed from {old.sizes.get(symbol)} to {value}"] = None
    return f"a size {', and one '.join(changes)}" if changes else "sizes that were equal differ"
