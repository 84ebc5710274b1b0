"""Runs a plan in native code: encodes its steps for pool.c, and fills the table for each call."""

from __future__ import annotations

import ctypes
import functools
import json
import weakref
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np

from ...dialects.diagnostics import Error
from ..collectives import Exchanges
from ..device import Binary, Buffer, Device, Executor
from ..native import load_library, unload_library
from ..plan import (
    ARENA_SLOT,
    CONSTANTS_SLOT,
    ERROR_SLOT,
    FIRST_ARGUMENT_SLOT,
    Copy,
    Launch,
    Loop,
    Plan,
    Ref,
    Send,
    Step,
    Switch,
    Wait,
    While,
)
from ..words import Words
from .memory import Arenas
from .toolchain import find_compiler

_LAUNCH, _COPY, _HOST, _TEST, _LOOP, _WHILE, _SWITCH = range(7)
_NO_LIMIT = (1 << 63) - 1
_MAX_DEPTH = 64
_NO_REF = Ref(ERROR_SLOT, 0)


def pool_source() -> str:
    return Path(__file__).with_name("pool.c").read_text()


@functools.cache
def _native_run() -> Callable[[int, int, object, int | None], None]:
    run = load_library(find_compiler().build(pool_source()), ctypes.PyDLL).backlit_run
    run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p]
    run.restype = None
    return run


class CpuExecutor(Executor):
    def __init__(self, device: Device, arenas: Arenas, plan: Plan, binary: Binary) -> None:
        self._plan = plan
        self._arenas = arenas
        self._arenas.serve(self, plan.arena_bytes)
        self._constants = device.upload(np.frombuffer(plan.constants, np.uint8))
        # Behind the slots lie the error word and room for the scalars, 16 bytes each.
        self._error_word = plan.slots + plan.slots % 2
        scalars = sum(not spec.shape for spec in plan.arguments)
        self._blank_table = array("Q", [0]) * (self._error_word + 2 + 2 * scalars)
        self._blank_table[CONSTANTS_SLOT] = self._constants.address
        self._run = _native_run()
        self._functions: dict[str, int] = {}
        manifest = json.loads(binary.files["manifest"])
        for unit, symbols in manifest["units"].items():
            library = load_library(binary.files[unit])
            weakref.finalize(self, unload_library, library).atexit = False
            for name, symbol in symbols.items():
                self._functions[name] = ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
        # Steps are numbered for the profile: the kernels, all copies, then each host step.
        self._numbers = {name: number for number, name in enumerate(plan.kernels)}
        self._host_steps: dict[int, Send | Wait] = {}
        steps = self._encode(plan.steps, 0)
        self._program = Words(plan, [manifest["threads"], len(steps), *steps])

    def _encode(self, steps: Sequence[Step], depth: int) -> list[int]:
        if depth >= _MAX_DEPTH:
            raise Error(f"loops are nested more than {_MAX_DEPTH - 1} deep")
        words: list[int] = []
        copies = len(self._numbers)
        for step in steps:
            match step:
                case Loop(count):
                    words += self._loop(_LOOP, step, count, 0, depth)
                case While(condition, max_steps, failure):
                    limit = _NO_LIMIT if max_steps is None else max_steps
                    words += _step(_TEST, 0, [condition])
                    words += self._loop(_WHILE, step, limit, failure, depth)
                case Switch(selector, nbytes, branches):
                    bodies = [self._encode(branch, depth) for branch in branches]
                    starts = list(accumulate(map(len, bodies), initial=5 + len(bodies)))
                    words += _step(_TEST, 0, [selector])
                    words += [_SWITCH, starts[-1], nbytes, len(bodies), *starts, *chain(*bodies)]
                case Launch(name, refs):
                    if name not in self._functions:
                        raise Error(f"@{name} is launched, but is not a 'simd.kernel'")
                    tasks = self._plan.kernels[name].tasks
                    words += _step(_LAUNCH, self._numbers[name], refs, tasks, self._functions[name])
                case Copy(source, destination, nbytes):
                    words += _step(_COPY, copies, [source, destination, Ref(0, nbytes)])
                case Send() | Wait():
                    number = copies + 1 + len(self._host_steps)
                    self._host_steps[number] = step
                    refs = step[1:3] if isinstance(step, Send) else (_NO_REF, _NO_REF)
                    words += _step(_HOST, number, refs)
        return words

    def _loop(
        self, kind: int, step: Loop | While, limit: int, failure: int, depth: int
    ) -> list[int]:
        """The words of pool.c's `Loop`."""
        body, after = self._encode(step.body, depth + 1), self._encode(step.after, depth + 1)
        fields = [limit, len(body), failure, self._plan.stops_at_failure]
        return [kind, 6 + len(body) + len(after), *fields, *body, *after]

    def run(self, operands: Sequence[Buffer | bytes], tallies: int | None = None) -> None:
        words = self._program.at(operands)
        program = words.buffer_info()[0]
        table = self._blank_table[:]
        address, error = table.buffer_info()[0], self._error_word
        table[ERROR_SLOT] = address + 8 * error
        place = error
        for slot, operand in enumerate(operands, FIRST_ARGUMENT_SLOT):
            if isinstance(operand, bytes):
                place += 2
                table[place], table[slot] = int.from_bytes(operand, "little"), address + 8 * place
            else:
                table[slot] = operand.address
        arena = self._arenas.take(self._plan.arena_bytes)
        table[ARENA_SLOT] = arena[0]
        try:
            if self._host_steps:
                self._run_with_exchanges(program, address, tallies)
            else:
                self._run(program, address, None, tallies)
        finally:
            self._arenas.idle.append(arena)
        if table[error]:
            raise self._plan.failure(table[error])

    def _run_with_exchanges(self, program: int, table: int, tallies: int | None) -> None:
        def host_step(number: int, source: int, destination: int) -> None:
            step = self._host_steps[number]
            if isinstance(step, Send):
                exchanges.start(step, source, destination)
            else:
                exchanges.wait(step)

        with Exchanges(self._plan) as exchanges:
            self._run(program, table, host_step, tallies)

    def profile(self, operands: Sequence[Buffer | bytes]) -> dict[str, dict[str, float]]:
        tallies = np.zeros((len(self._numbers) + 1 + len(self._host_steps), 2))
        self.run(operands, tallies.ctypes.data)
        copies = len(self._numbers)
        rows = dict(zip(self._numbers, tallies))
        rows |= {"(copies)": tallies[copies], "(exchanges)": tallies[copies + 1 :].sum(axis=0)}
        return {
            name: dict(zip(("seconds", "launches"), row.tolist())) for name, row in rows.items()
        }


def _step(
    kind: int, number: int, refs: Sequence[Ref], tasks: int = 0, function: int = 0
) -> list[int]:
    """The words of pool.c's `Step`."""
    rest = [ref.word() for ref in refs]
    for position, ref in enumerate(refs):
        for depth, (stride, swap) in enumerate(ref.moves):
            if stride or swap:
                rest += [position, depth, stride, swap]
    return [kind, 6 + len(rest), tasks, number, function, len(refs), *rest]
