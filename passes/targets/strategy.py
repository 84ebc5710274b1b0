"""The protocol of a strategy.

A strategy is a frozen dataclass. An instance is a schedule: `Cells(lanes=4, unroll=1, blocks=2)` is
`schedule cells(lanes = 4, unroll = 1, blocks = 2)` in IR. The `schedule` pass calls `choose` and
writes the result into the IR. A lowering pass reads it back, perhaps edited by hand, and calls
`verify`, `grid` and `lower`.

The docstrings of the class, of `choose` and of each field become `docs/strategies.md`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from xdsl.utils.exceptions import VerifyException

from ...dialects.base import require
from ...dialects.index import Index, Var
from ...dialects.kern import NestSchedule
from ...dialects.target import Target
from ..lowering import Code
from ..lowering.points import Point
from ..nests import Form, Nest, form_of
from .fields import fields_of

CodeT = TypeVar("CodeT", bound=Code)


@dataclass(frozen=True)
class Strategy:
    """Typed fields, and their form in IR."""

    name: ClassVar[str]
    """Its name in IR."""
    example: ClassVar[str]
    """A Python expression for which it is chosen, with `f32[8, 16]` for an argument."""
    selected_by: ClassVar[str | None] = None
    """The field of the target that must be 1 for it to be offered a nest."""

    @classmethod
    def is_offered(cls, target: Target) -> bool:
        return not cls.selected_by or bool(getattr(target, cls.selected_by))

    @classmethod
    def read(cls, schedule: NestSchedule) -> Self:
        """Raises `VerifyException` for a field that is unknown, missing, repeated or invalid."""
        given, known = dict(schedule.fields), {each.name: each for each in fields_of(cls)}
        faults = [f"there is no field '{name}'" for name in given if name not in known]
        needed = (name for name, each in known.items() if each.default is None)
        faults += [f"'{name}' is missing" for name in needed if name not in given]
        if faults:
            raise VerifyException(f"{faults[0]}; '{cls.name}' takes {', '.join(known)}")
        require(len(given) == len(schedule.fields), "a field is given twice")
        return cls(**{name: known[name].read(value) for name, value in given.items()})

    @property
    def schedule(self) -> NestSchedule:
        values = ((each, int(getattr(self, each.name))) for each in fields_of(type(self)))
        return NestSchedule(self.name, tuple((x.name, n) for x, n in values if n != x.default))


class Choice(NamedTuple):
    """What a strategy makes of a nest."""

    nests: Sequence[Nest]
    """Scheduled and independent, for one launch. Usually there is one."""
    finishing: Sequence[Nest] = ()
    """If a reduction was split, the nests that add its shares. The back end schedules them."""


@dataclass(frozen=True)
class NestStrategy(Strategy, ABC, Generic[CodeT]):
    """A strategy for the nests of a `kern.kernel`, whose code is built with a `CodeT`."""

    takes_varying_sizes: ClassVar[bool] = False
    """Whether its loops end at `extent_of` the axes. If not, it never gets a nest that varies."""
    sums_strips: ClassVar[bool] = False
    """Whether it takes a product whose epilogue has sums. If not, it never gets one."""

    @classmethod
    def shares_launches(cls) -> bool:
        """Whether other nests can run beside its own, in one kernel."""
        return True

    @classmethod
    @abstractmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """Schedules the nest, or gives None to leave it to the next strategy in the list."""

    @abstractmethod
    def verify(self, nest: Nest, target: Target) -> None:
        """Raises `VerifyException` unless the fields suit each other and the nest."""

    @abstractmethod
    def grid(self, nest: Nest) -> int:
        """How many tasks or blocks share the work. On CUDA it may be a `Size`."""

    @abstractmethod
    def lower(self, code: CodeT, start: Point, nest: Nest, number: Index, /) -> None:
        """Builds the code of the task or block `number`. At `start` no axis is bound yet."""

    def verify_grid(self, nest: Nest) -> None:
        """Follows `verify`, for a target whose schedules state a grid that must match `grid`."""

    def apply(self, nest: Nest, axes: Iterable[Var] | None = None) -> Nest:
        """The nest with this schedule, and with its axes in the order `axes` if that is given."""
        return replace(
            nest, axes=tuple(nest.axes if axes is None else axes), schedule=self.schedule
        )


def checked_form(nest: Nest) -> Form:
    """For `verify`: the nest's form, which one that was written by hand may lack."""
    if isinstance(form := form_of(nest), str):
        raise VerifyException(form)
    return form


def cut_axes(nest: Nest, inner: int) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    """The nest's outer axes, and its last `inner` ones."""
    if (cut := len(nest.axes) - inner) < 0:
        raise VerifyException(f"inner cannot be {inner}; the nest has {len(nest.axes)} axes")
    return nest.axes[:cut], nest.axes[cut:]
