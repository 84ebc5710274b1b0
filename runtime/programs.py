"""A function from flat arguments to flat results: compiled for a device, or interpreted."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from .array import Array
from .device import Binary, Buffer, Device, EarlierIndexError
from .operands import Leaf, number_as, private_copy
from .plan import Plan, Spec, spec_of
from .targets import host_device

LOST = "The donated arguments did not survive this call."
INTACT = "The donated arguments are intact."

_ARRAYS = (np.ndarray, Array)
_PACKERS: dict[np.dtype[Any], Callable[[Any], bytes]] = {
    np.dtype(np.float64): struct.Struct("d").pack,
    np.dtype(np.bool_): struct.Struct("?").pack,
}


@contextmanager
def given_up_after(leaves: Sequence[Leaf], donated: Collection[int]) -> Iterator[None]:
    """For a call that writes no argument: the donated ones are deleted only if it succeeds."""
    try:
        yield
    except BaseException as error:
        if donated:
            error.add_note(INTACT)
        raise
    for at in donated:
        if isinstance(leaf := leaves[at], Array):
            leaf.delete()


class Program(ABC):
    device: Device
    arguments: tuple[Spec, ...]
    results: tuple[Spec, ...]

    @abstractmethod
    def run(self, leaves: Sequence[Leaf], donated: Collection[int]) -> list[Array]:
        """The results for `leaves`, which match `arguments`. Deletes the arrays at `donated`."""


class Compiled(Program):
    def __init__(self, device: Device, plan: Plan, binary: Binary) -> None:
        self.device, self.plan, self.source = device, plan, binary.source
        self.arguments, self.results = plan.arguments, plan.results
        self._executor = device.load(plan, binary)
        self._written = frozenset(plan.aliases.values())
        self._outputs = [
            (plan.aliases.get(position), spec.nbytes) for position, spec in enumerate(plan.results)
        ]

    def run(self, leaves: Sequence[Leaf], donated: Collection[int]) -> list[Array]:
        try:
            operands = self._operands(leaves, donated)
        except Exception as error:
            if donated:
                error.add_note(INTACT)
            raise
        given = [leaf for at in donated if isinstance(leaf := leaves[at], Array)]
        try:
            self._executor.run(operands)
        except (MemoryError, EarlierIndexError) as error:  # both come before anything runs
            if given:
                error.add_note(INTACT)
            given = []
            raise
        except BaseException as error:
            if donated:
                error.add_note(LOST if given else INTACT)
            raise
        finally:
            for array in given:
                array.delete()
        if donated and self.results and (call := operands[-1].pending):
            call.note = LOST if given else INTACT  # a GPU's failures come when a result is read
        return list(map(Array, self.results, operands[len(leaves) :]))

    def run_into(
        self, leaves: Sequence[Leaf], places: Mapping[int, Buffer], writable: Collection[int] = ()
    ) -> list[Array]:
        """Like `run`, but the results at these positions go to `places`, and nothing is deleted.

        A result that replaces one of the `writable` arguments may be made in its memory.
        """
        operands = self._operands(leaves, writable, places)
        self._executor.run(operands)
        return list(map(Array, self.results, operands[len(leaves) :]))

    def profile(self, leaves: Sequence[Leaf]) -> dict[str, dict[str, float]]:
        return self._executor.profile(self._operands(leaves, ()))

    def _operands(
        self,
        leaves: Sequence[Leaf],
        donated: Collection[int],
        places: Mapping[int, Buffer] | None = None,
    ) -> list[Any]:
        device, written = self.device, self._written
        operands: list[Buffer | bytes] = []
        copied: list[int] = []
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Array) and (buffer := leaf.buffer).device is device:
                operands.append(buffer)
                if at in written and (buffer.views or at not in donated):
                    copied.append(at)
            elif at in written:
                operands.append(private_copy(leaf, self.arguments[at], device))
            elif isinstance(leaf, _ARRAYS):
                operands.append(device.borrow(np.asarray(leaf)))
            elif pack := _PACKERS.get(dtype := self.arguments[at].dtype):
                operands.append(pack(leaf))
            else:
                operands.append(number_as(leaf, dtype).tobytes())
        if written and len(set(map(id, operands))) < len(operands):
            counts = Counter(map(id, operands))
            copied = [*{*copied, *(at for at in written if counts[id(operands[at])] > 1)}]
        for at in copied:
            operands[at] = private_copy(leaves[at], self.arguments[at], device)
        allocate = device.allocate
        if places:
            return operands + [
                places.get(number) or allocate(n) if at is None else operands[at]
                for number, (at, n) in enumerate(self._outputs)
            ]
        return operands + [allocate(n) if at is None else operands[at] for at, n in self._outputs]


class Interpreted(Program):
    """The target `numpy`."""

    def __init__(self, function: FuncOp, *, check_nans: bool = False) -> None:
        self.device, self._function, self._check_nans = host_device(), function, check_nans
        self.arguments = tuple(map(spec_of, function.function_type.inputs))
        self.results = tuple(map(spec_of, function.function_type.outputs))

    def run(self, leaves: Sequence[Leaf], donated: Collection[int]) -> list[Array]:
        from .interpreter import interpret

        with given_up_after(leaves, donated):
            arrays = [
                np.asarray(leaf) if isinstance(leaf, Array | np.ndarray) else number_as(leaf, dtype)
                for leaf, (_, dtype) in zip(leaves, self.arguments)
            ]
            results = interpret(self._function, arrays, check_nans=self._check_nans)
        return [Array.from_numpy(result) for result in results]
