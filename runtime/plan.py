"""A planned program as plain data: all that an executor needs, with no IR behind it.

Kernels find their operands through one table of 64-bit words, written afresh for each call:

    slot 0    the address of the 32-bit error word
    slot 1    the arena
    slot 2    the constants
    slot 3..  the arguments, then the results

A launch operand is one word, `slot << 44 | byte offset`, so nothing else changes between calls.
If shapes vary, the last arguments are the values of the dims, as i64, in the order of their names.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from ..dialects.dtypes import BY_NUMPY_NAME
from ..dialects.errors import StepLimitError
from ..dialects.sizes import Dim, Size, bound, dims_in, from_json, to_json

if TYPE_CHECKING:
    from xdsl.ir import Attribute

ERROR_SLOT, ARENA_SLOT, CONSTANTS_SLOT, FIRST_ARGUMENT_SLOT = range(4)
SLOT_SHIFT = 44
CONSTANT_ALIGNMENT = 64
FIRST_LOOP_FAILURE = 1 << 30
"""Error words from here on are those of loops. Those below are the checks in kernels."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    return BY_NUMPY_NAME[name].numpy


class Spec(NamedTuple):
    """The shape and element type of an argument or a result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """At the bound, if the shape varies."""
        return bound(math.prod(self.shape)) * self.dtype.itemsize

    def to_json(self) -> list[Any]:
        return [[*map(to_json, self.shape)], self.dtype.name]

    @staticmethod
    def from_json(data: list[Any]) -> Spec:
        return Spec(tuple(map(from_json, data[0])), numpy_dtype(data[1]))

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


def spec_of(type: Attribute) -> Spec:
    from ..dialects.types import layout_of

    shape, dtype = layout_of(type)
    return Spec(shape, dtype.numpy)


class Ref(NamedTuple):
    """An address that may move with the enclosing loops.

    `moves` has one `(stride, swap)` for each loop, outermost first; missing ones are zero.
    Iteration `i` adds `i * stride` (a scan's slice) and, when `i` is odd, `swap` (a double buffer).
    """

    slot: int
    offset: int
    moves: tuple[tuple[int, int], ...] = ()

    def word(self, iterations: Sequence[int] = ()) -> int:
        """The launch operand, in the given iteration of each enclosing loop."""
        offset = self.offset
        for (stride, swap), i in zip(self.moves, iterations, strict=False):
            offset += i * stride + (i & 1) * swap
        return (self.slot << SLOT_SHIFT) + offset


class Launch(NamedTuple):
    """Runs every task or block of a kernel. `refs` are its inputs, then its results."""

    kernel: str
    refs: tuple[Ref, ...]


class Copy(NamedTuple):
    """Copies `nbytes` (more than 0) between places that do not overlap."""

    source: Ref
    destination: Ref
    nbytes: int


class Send(NamedTuple):
    """Starts an exchange among all ranks, which goes on until the `Wait` with the same `tag`.

    Part `r` of `destination` receives `nbytes` from rank `r`: that rank's whole `source`, or with
    `scatter`, the part of its `source` that has the receiver's number.
    """

    tag: int
    source: Ref
    destination: Ref
    nbytes: int
    scatter: bool
    contents: str  # what is sent, on which all ranks must agree


class Wait(NamedTuple):
    tag: int


class Loop(NamedTuple):
    """`after` runs once at the end, in the iteration that would have come next."""

    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    body: tuple[Step, ...]
    after: tuple[Step, ...] = ()


class While(NamedTuple):
    """A `Loop` that runs while the byte at `condition` is not 0.

    It ends after `max_steps` all the same, and then sets the error word to `failure`.
    """

    condition: Ref
    max_steps: int | None
    failure: int
    body: tuple[Step, ...]
    after: tuple[Step, ...] = ()


class Switch(NamedTuple):
    """Runs the branch named by the integer of `nbytes` (1 or 4) at `selector`, clamped."""

    selector: Ref
    nbytes: int
    branches: tuple[tuple[Step, ...], ...]


Action = Launch | Copy | Send | Wait
Step = Action | Loop | While | Switch


class Kernel(NamedTuple):
    """How to launch a kernel, and the work of one launch."""

    tasks: int  # tasks on a CPU, blocks on a GPU; may be 0
    block: int = 1  # threads in a block
    shared_bytes: int = 0
    flops: int = 0
    nbytes: int = 0
    locations: tuple[str, ...] = ()  # the source lines that it came from
    is_cooperative: bool = False  # whether all its blocks must run at the same time


@dataclass(frozen=True)
class Plan:
    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]
    aliases: dict[int, int]  # result -> the donated argument whose buffer it takes
    arena_bytes: int
    constants: bytes | memoryview  # a view is aligned, so that a CPU can read it in place
    kernels: dict[str, Kernel]
    steps: tuple[Step, ...]
    failures: dict[int, str]  # error word -> message
    ranks: int = 1  # the processes that its exchanges are among

    @property
    def slots(self) -> int:
        return FIRST_ARGUMENT_SLOT + len(self.arguments) + len(self.results)

    @cached_property
    def dims(self) -> list[Dim]:
        """Those whose values are the last arguments."""
        return dims_in(extent for spec in self.arguments for extent in spec.shape)

    @cached_property
    def exchanged(self) -> tuple[str, ...]:
        """What each `Send` carries. It is empty for a program that runs alone."""
        return tuple(
            step.contents + (f", {times} times" if times != 1 else "")
            for step, times in self.weighted()
            if isinstance(step, Send)
        )

    @property
    def stops_at_failure(self) -> bool:
        """Whether a `While` ends once the error word is set. Ranks must all go on together."""
        return bool(self.failures) and not self.exchanged

    @property
    def may_not_end(self) -> bool:
        steps = walk(self.steps)
        return any(isinstance(step, While) and step.max_steps is None for step in steps)

    def failure(self, code: int) -> IndexError:
        """The exception for an error word other than 0."""
        kind = StepLimitError if code >= FIRST_LOOP_FAILURE else IndexError
        return kind(self.failures.get(code, f"a kernel failed check {code}"))

    def unrolled(self) -> Iterator[tuple[Action, tuple[int, ...]]]:
        """Each step of a plan whose course is fixed, with the iterations for `Ref.word`."""
        return _unroll(self.steps, ())

    def launch_counts(self) -> dict[str, int]:
        """How often a call launches each kernel, counted as in `weighted`."""
        counts = dict.fromkeys(self.kernels, 0)
        for step, times in self.weighted():
            if isinstance(step, Launch):
                counts[step.kernel] += times
        return counts

    def weighted(self) -> Iterator[tuple[Action, int]]:
        """Each step once, with the most times that a call takes it.

        The body of a loop that nothing bounds counts once.
        """
        return _weigh(self.steps, 1)

    def most(self, kind: type[Action]) -> int:
        """The most steps of a kind in one call, which takes only one branch of a switch."""
        return _most(self.steps, kind)

    def to_json(self) -> dict[str, Any]:
        """Everything but `constants`, as lists, strings and numbers."""
        return {
            "arguments": [spec.to_json() for spec in self.arguments],
            "results": [spec.to_json() for spec in self.results],
            "aliases": list(self.aliases.items()),
            "arena_bytes": self.arena_bytes,
            "kernels": self.kernels,
            "steps": _encode(self.steps),
            "failures": list(self.failures.items()),
            "ranks": self.ranks,
        }

    @staticmethod
    def from_json(data: dict[str, Any], constants: bytes | memoryview) -> Plan:
        return Plan(
            arguments=tuple(map(Spec.from_json, data["arguments"])),
            results=tuple(map(Spec.from_json, data["results"])),
            aliases=dict(data["aliases"]),
            arena_bytes=data["arena_bytes"],
            constants=constants,
            kernels={
                name: kernel._replace(locations=tuple(kernel.locations))
                for name, fields in data["kernels"].items()
                for kernel in [Kernel(*fields)]
            },
            steps=_decode(data["steps"]),
            failures=dict(data["failures"]),
            ranks=data["ranks"],
        )


def bodies_of(step: Step) -> Sequence[tuple[Sequence[Step], int]]:
    """The steps inside `step`, each group with the most times that it runs."""
    match step:
        case Loop(count, body, after):
            return (body, bound(count)), (after, 1)
        case While(_, max_steps, _, body, after):
            return (body, 1 if max_steps is None else max_steps), (after, 1)
        case Switch(_, _, branches):
            return [(branch, 1) for branch in branches]
        case _:
            return ()


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, and those inside it."""
    for step in steps:
        yield step
        for body, _ in bodies_of(step):
            yield from walk(body)


def _unroll(
    steps: Sequence[Step], iterations: tuple[int, ...]
) -> Iterator[tuple[Action, tuple[int, ...]]]:
    for step in steps:
        if isinstance(step, While | Switch):
            raise ValueError("the course of this plan depends on its data")
        if isinstance(step, Loop):
            for i in range(step.count):
                yield from _unroll(step.body, (*iterations, i))
            yield from _unroll(step.after, (*iterations, step.count))
        else:
            yield step, iterations


def _weigh(steps: Sequence[Step], times: int) -> Iterator[tuple[Action, int]]:
    for step in steps:
        if isinstance(step, Action):
            yield step, times
        for body, runs in bodies_of(step):
            yield from _weigh(body, times * runs)


def _most(steps: Sequence[Step], kind: type[Action]) -> int:
    total = 0
    for step in steps:
        inner = [runs * _most(body, kind) for body, runs in bodies_of(step)]
        total += max(inner) if isinstance(step, Switch) else sum(inner) + isinstance(step, kind)
    return total


_RECORDS: dict[str, Any] = {each.__name__: each for each in (Ref, *get_args(Step))}


def _encode(item: Any) -> Any:
    """A tuple becomes a list that starts with the name of its type."""
    if isinstance(item, Size):
        return ["Size", to_json(item)]
    return [type(item).__name__, *map(_encode, item)] if isinstance(item, tuple) else item


def _decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    if data[0] == "Size":
        return from_json(data[1])
    items = [_decode(each) if isinstance(each, list) else each for each in data[1:]]
    return tuple(items) if data[0] == "tuple" else _RECORDS[data[0]](*items)
