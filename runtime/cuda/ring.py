"""The calls that are in flight, and the pinned memory that each one holds.

A call's block starts with two 32-bit words that its kernels write straight to the host: the code
of a failed check, and the number of the kernel that last started. So neither needs a copy back,
and the second can still be read after a fault has taken the device down. The rest of the block is
the call's table, from which the copy to the device reads at some later time.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..plan import Plan
from .driver import Bytes, Driver, DriverError, Event

DEPTH = 8  # how many calls the host may run ahead
STATUS_BYTES = 64


class Call:
    """The outcome of one call, which its results point to."""

    __slots__ = ("failure", "finished", "note", "sources")

    def __init__(self, sources: Iterable[Call]) -> None:
        self.finished = False
        self.note = ""  # for its failure
        self.failure: tuple[Plan, int] | None = None
        self.sources = tuple(sources)  # the calls that made its arguments, whose failures spread

    def check(self) -> None:
        if self.failure is not None:
            plan, code = self.failure
            error = plan.failure(code)
            if self.note:
                error.add_note(self.note)
            raise error


class Block:
    def __init__(self, memory: Bytes, event: Event) -> None:
        self.address: int = memory.ctypes.data
        self.status = memory[:8].view(np.uint32)
        self.table = memory[STATUS_BYTES:]
        self.event = event


class _Flight(NamedTuple):
    call: Call
    block: Block
    plan: Plan | None
    held: object  # what must outlive the call on the device: its code, and borrowed tensors


class Ring:
    """All of its methods need the driver to be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._blocks: deque[Block] = deque()  # the idle ones
        self._flights: deque[_Flight] = deque()
        self._capacity = 0
        self._outgrown: list[Block] = []  # kept, since freeing pinned memory stalls the device

    def grow_to(self, table_bytes: int) -> None:
        if table_bytes <= self._capacity:
            return
        if self._flights:
            self.wait(self._flights[-1].call)
        capacity = 1 << max(table_bytes - 1, 4095).bit_length()
        memory = self._driver.pinned(DEPTH * (STATUS_BYTES + capacity))
        blocks = deque(Block(part, self._driver.event()) for part in np.split(memory, DEPTH))
        self._outgrown += self._blocks
        self._blocks, self._capacity = blocks, capacity

    def next_block(self) -> Block:
        """An idle block for `submit`. Waits for the oldest call if there is none."""
        if not self._blocks:
            self.wait(self._flights[0].call)
        while self._flights and self._flights[0].block.event.is_done():
            self._retire()
        self._blocks[0].status[:] = 0
        return self._blocks[0]

    def submit(self, call: Call, plan: Plan | None, held: object) -> None:
        """Notes that all work that uses the block from `next_block` has been queued."""
        block = self._blocks.popleft()
        self._flights.append(_Flight(call, block, plan, held))
        block.event.record()

    def hold(self, thing: object) -> Call:
        """Keeps `thing` alive until the work that has been queued, which it gives, is done."""
        self.grow_to(1)
        self.next_block()
        self.submit(call := Call(()), None, thing)
        return call

    def wait(self, call: Call) -> None:
        while not call.finished:
            self._flights[0].block.event.wait()
            self._retire()

    def _retire(self) -> None:
        call, block, plan, _ = self._flights.popleft()
        inherited = next((source.failure for source in call.sources if source.failure), None)
        code = int(block.status[0])
        call.failure = inherited or ((plan, code) if plan and code else None)
        call.sources, call.finished = (), True
        self._blocks.append(block)

    def blame(self, error: DriverError) -> DriverError:
        """`error`, with the kernel that was running when the device failed, if one was."""
        for _, block, plan, _ in reversed(self._flights):
            if plan and (number := int(block.status[1])):
                name, kernel = next(itertools.islice(plan.kernels.items(), number - 1, None))
                origin = f", from {kernel.locations[0]}" if kernel.locations else ""
                return DriverError(f"{error}\n  in kernel {name}{origin}")
        return error
