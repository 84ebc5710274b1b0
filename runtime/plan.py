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
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..dialects.sizes import bound, from_json, to_json
from ..dialects.types import BY_NUMPY_NAME, layout_of

if TYPE_CHECKING:
    from xdsl.ir import Attribute

ERROR_SLOT, ARENA_SLOT, CONSTANTS_SLOT, FIRST_ARGUMENT_SLOT = range(4)
SLOT_SHIFT = 44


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
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    body: tuple[Step, ...]


Step = Launch | Copy | Send | Wait | Loop


class Kernel(NamedTuple):
    """How to launch a kernel, and the work of one launch."""

    tasks: int  # tasks on a CPU, blocks on a GPU; may be 0
    block: int = 1  # threads in a block
    shared_bytes: int = 0
    flops: int = 0
    nbytes: int = 0
    locations: tuple[str, ...] = ()  # the source lines that it came from


@dataclass(frozen=True)
class Plan:
    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]
    aliases: dict[int, int]  # result -> the donated argument whose buffer it takes
    arena_bytes: int
    constants: bytes
    kernels: dict[str, Kernel]
    steps: tuple[Step, ...]
    failures: dict[int, str]  # error word -> message
    ranks: int = 1  # the processes that its exchanges are among

    @property
    def slots(self) -> int:
        return FIRST_ARGUMENT_SLOT + len(self.arguments) + len(self.results)

    @cached_property
    def exchanged(self) -> tuple[str, ...]:
        """What each `Send` carries. It is empty for a program that runs alone."""
        return tuple(
            step.contents + (f", {times} times" if times != 1 else "")
            for step, times in self.weighted()
            if isinstance(step, Send)
        )

    def failure(self, code: int) -> IndexError:
        """The exception for an error word other than 0."""
        return IndexError(self.failures.get(code, f"a kernel failed check {code}"))

    def unrolled(self) -> Iterator[tuple[Launch | Copy | Send | Wait, tuple[int, ...]]]:
        """Each step of a call in order, with the iterations to pass to `Ref.word`."""
        return _unroll(self.steps, ())

    def launch_counts(self) -> dict[str, int]:
        """How often a call launches each kernel."""
        counts = dict.fromkeys(self.kernels, 0)
        for step, times in self.weighted():
            if isinstance(step, Launch):
                counts[step.kernel] += times
        return counts

    def weighted(self) -> Iterator[tuple[Launch | Copy | Send | Wait, int]]:
        """Each step once, with the number of times that a call takes it."""
        return _weigh(self.steps, 1)

    def to_json(self) -> dict[str, Any]:
        """Everything but `constants`, as lists, strings and numbers."""
        return {
            "arguments": [spec.to_json() for spec in self.arguments],
            "results": [spec.to_json() for spec in self.results],
            "aliases": list(self.aliases.items()),
            "arena_bytes": self.arena_bytes,
            "kernels": self.kernels,
            "steps": [_encode(step) for step in self.steps],
            "failures": list(self.failures.items()),
            "ranks": self.ranks,
        }

    @staticmethod
    def from_json(data: dict[str, Any], constants: bytes) -> Plan:
        return Plan(
            arguments=tuple(map(Spec.from_json, data["arguments"])),
            results=tuple(map(Spec.from_json, data["results"])),
            aliases=dict(data["aliases"]),
            arena_bytes=data["arena_bytes"],
            constants=constants,
            kernels={
                name: Kernel._make([*numbers, tuple(locations)])
                for name, (*numbers, locations) in data["kernels"].items()
            },
            steps=tuple(map(_decode, data["steps"])),
            failures=dict(data["failures"]),
            ranks=data["ranks"],
        )


def _unroll(
    steps: Sequence[Step], iterations: tuple[int, ...]
) -> Iterator[tuple[Launch | Copy | Send | Wait, tuple[int, ...]]]:
    for step in steps:
        if isinstance(step, Loop):
            for i in range(step.count):
                yield from _unroll(step.body, (*iterations, i))
        else:
            yield step, iterations


def _weigh(steps: Sequence[Step], times: int) -> Iterator[tuple[Launch | Copy | Send | Wait, int]]:
    for step in steps:
        if isinstance(step, Loop):
            yield from _weigh(step.body, times * step.count)
        else:
            yield step, times


def _encode(step: Step) -> list[Any]:
    if isinstance(step, Loop):
        return ["Loop", step.count, [_encode(inner) for inner in step.body]]
    return [type(step).__name__, *step]


def _decode(data: list[Any]) -> Step:
    match data:
        case ["Launch", kernel, refs]:
            return Launch(kernel, tuple(map(_ref, refs)))
        case ["Copy", source, destination, nbytes]:
            return Copy(_ref(source), _ref(destination), nbytes)
        case ["Send", tag, source, destination, nbytes, scatter, contents]:
            return Send(tag, _ref(source), _ref(destination), nbytes, scatter, contents)
        case ["Wait", tag]:
            return Wait(tag)
        case ["Loop", count, body]:
            return Loop(count, tuple(map(_decode, body)))
        case _:
            raise ValueError(f"not a step: {data}")


def _ref(data: list[Any]) -> Ref:
    slot, offset, moves = data
    return Ref(slot, offset, tuple((stride, swap) for stride, swap in moves))
