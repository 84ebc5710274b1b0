"""The fields of a strategy, and the values that a schedule may give them.

In IR every value is an integer. A field's annotation says which are allowed:

    int                                  1 or more
    bool                                 0 or 1
    an IntEnum                           its members
    Annotated[int, Between(0, 4)]        also PowerOfTwo and OneOf
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from xdsl.utils.exceptions import VerifyException


@dataclass(frozen=True)
class Between:
    """Both ends are included. With no `high` there is no upper limit."""

    low: int
    high: int | None = None

    def __contains__(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)

    def __str__(self) -> str:
        return f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"


class PowerOfTwo(Between):
    def __contains__(self, value: int) -> bool:
        return super().__contains__(value) and value.bit_count() == 1

    def __str__(self) -> str:
        return f"a power of two, {super().__str__()}"


@dataclass(frozen=True)
class OneOf:
    values: tuple[int, ...]

    def __contains__(self, value: int) -> bool:
        return value in self.values

    def __str__(self) -> str:
        *others, last = map(str, self.values)
        return f"{', '.join(others)} or {last}" if others else last


class Field(NamedTuple):
    name: str
    type: type[int]
    allowed: Between | OneOf
    default: int | None
    """A field that has one is left out of IR while it has that value."""

    def read(self, value: int) -> int:
        """The integer of a schedule as a value of this field's type."""
        if value not in self.allowed:
            raise VerifyException(f"{self.name} cannot be {value}; it must be {self.allowed}")
        return self.type(value)


@cache
def fields_of(strategy: Any) -> tuple[Field, ...]:
    """A strategy class's fields in the order of IR.

    The keyword-only ones, which base classes add, come last: the outermost base's at the very end.
    """
    hints, declared = get_type_hints(strategy, include_extras=True), dataclasses.fields(strategy)
    ordered = [each for each in declared if not each.kw_only]
    ordered += [each for each in reversed(declared) if each.kw_only]
    return tuple(
        Field(x.name, *_values(hints[x.name]), x.default if isinstance(x.default, int) else None)
        for x in ordered
    )


def _values(hint: Any) -> tuple[type[int], Between | OneOf]:
    if get_origin(hint) is Annotated:
        return get_args(hint)
    if hint is bool:
        return bool, OneOf((0, 1))
    if hint is int:
        return int, Between(1)
    assert issubclass(hint, IntEnum), f"a field of the type {hint} cannot be written as an integer"
    return hint, OneOf(tuple(map(int, hint)))
