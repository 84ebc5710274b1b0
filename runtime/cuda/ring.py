"""A ring buffer of the calls that are in flight, and the pinned memory that each one holds.

A call's block starts with two 32-bit words that its kernels write straight to the host: the code
of a failed check, and the number of the kernel that last started. So neither needs a copy back,
and the second can still be read after a fault has taken the device down. The rest of the block is
the call's table, from which the copy to the device reads at some later time.

A failed check is raised when a result of its call is read, or one computed from it. Where that may
never happen, since the results were dropped or went to another library, a later call raises it.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..device import EarlierIndexError
from ..plan import Plan
from .driver import Bytes, Driver, DriverError, Event

DEPTH = 8  # how many calls the host may run ahead
PATIENCE = 4 * DEPTH  # for how many further calls a failure waits for a result to be read
STATUS_BYTES = 64


class Failure:
    """A failed check, shared by the calls whose results it has spoiled."""

    def __init__(self, plan: Plan, code: int, deadline: int) -> None:
        self.plan, self.code, self.deadline = plan, code, deadline
        self.calls: weakref.WeakSet[Call] = weakref.WeakSet()  # those that still have a result
        self.is_exported = self.is_raised = False


class Call:
    """The outcome of one call, which its results point to."""

    __slots__ = ("__weakref__", "failure", "finished", "is_exported", "note", "sources")

    def __init__(self, sources: Iterable[Call]) -> None:
        self.finished = False
        self.is_exported = False  # whether another library has taken a result
        self.note = ""  # for its failure
        self.failure: Failure | None = None
        self.sources = tuple(sources)  # the calls that made its arguments, whose failures spread
        self.inherit()

    def inherit(self) -> None:
        for source in self.sources:
            if source.failure is not None:
                self.fail(source.failure)
                return

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        failure.calls.add(self)
        failure.is_exported |= self.is_exported

    def check(self) -> None:
        if (failure := self.failure) is not None:
            failure.is_raised = True
            error = failure.plan.failure(failure.code)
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
        self._unread: list[Failure] = []
        self._submitted = 0

    def grow_to(self, table_bytes: int) -> None:
        if table_bytes <= self._capacity:
            return
        self._wait_for_all()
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
        self._submitted += plan is not None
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

    def _wait_for_all(self) -> None:
        if self._flights:
            self.wait(self._flights[-1].call)

    def _retire(self) -> None:
        call, block, plan, _ = self._flights.popleft()
        call.inherit()
        if call.failure is None and plan and (code := int(block.status[0])):
            call.fail(self._failure(plan, code))
        call.sources, call.finished = (), True
        self._blocks.append(block)

    def _failure(self, plan: Plan, code: int) -> Failure:
        """A check that fails again before it has been raised is still one failure."""
        for failure in self._unread:
            if failure.plan is plan and failure.code == code and not failure.is_raised:
                return failure
        self._unread.append(Failure(plan, code, self._submitted + PATIENCE))
        return self._unread[-1]

    def raise_unread(self) -> None:
        """Raises a failure that reading a result is not likely to."""
        if not self._unread:
            return
        self._unread = [failure for failure in self._unread if not failure.is_raised]
        for failure in self._unread:
            if failure.is_exported or not failure.calls or self._submitted >= failure.deadline:
                self._wait_for_all()  # queued calls may fail alike, and need not be raised again
                failure.is_raised = True
                error = EarlierIndexError(*failure.plan.failure(failure.code).args)
                error.add_note("It happened in an earlier call, whose results were not read.")
                raise error

    def last_failures(self) -> list[IndexError]:
        """Those that were never raised. It waits for no exchange, whose other end may be gone."""
        plans = [flight.plan for flight in self._flights if flight.plan]
        if any(plan.failures for plan in plans) and not any(plan.exchanged for plan in plans):
            self._wait_for_all()
        return [each.plan.failure(each.code) for each in self._unread if not each.is_raised]

    def blame(self, error: DriverError) -> DriverError:
        """`error`, with the kernel that was running when the device failed, if one was."""
        for _, block, plan, _ in reversed(self._flights):
            if plan and (number := int(block.status[1])):
                name, kernel = next(itertools.islice(plan.kernels.items(), number - 1, None))
                origin = f", from {kernel.locations[0]}" if kernel.locations else ""
                return DriverError(f"{error}\n  in kernel {name}{origin}")
        return error
