"""Runs a plan with one copy to the device and one launch of a CUDA graph.

A launch's operands never change: they are offsets from the slots of a table at a fixed address. So
the graph is built once. Each call writes its own table, with its scalars and small host arrays
behind it, into a pinned block of the ring, and queues one copy of it ahead of the graph.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..device import Buffer, Executor
from ..plan import SLOT_SHIFT, Launch, Plan, Ref, Send, Wait
from .driver import KernelLaunch
from .memory import INLINE_BYTES, CudaMemory, HostArgument
from .ring import Block, Call

_SECTOR_BYTES = 32

Exchange = tuple[Send | Wait, tuple[int, ...]]


def _aligned(nbytes: int) -> int:
    """Up to whole sectors, so that a warp's accesses touch no more of them than they must."""
    return -(-nbytes // _SECTOR_BYTES) * _SECTOR_BYTES


class CudaExecutor(Executor):
    def __init__(self, device: CudaMemory, plan: Plan, functions: dict[str, Any]) -> None:
        self._device, self._plan, self._functions = device, plan, functions
        self._constants = device.upload(np.frombuffer(plan.constants, np.uint8))
        arrays = sum(_aligned(spec.nbytes) for spec in plan.arguments if spec.shape)
        scalars = sum(_SECTOR_BYTES for spec in plan.arguments if not spec.shape)
        self._capacity = _aligned(8 * plan.slots) + scalars + min(arrays, INLINE_BYTES)
        self._table = device.allocate(self._capacity)
        device.ring.grow_to(self._capacity)

        # Exchanges between processes cut the launches into several graphs.
        self._segments: list[Callable[[], None] | Exchange] = []
        for launches, steps in itertools.groupby(self._steps(), _is_launch):
            if launches:
                self._segments.append(device.driver.graph([step[1] for step in steps]))
            else:
                self._segments += steps

    def _steps(self) -> list[Any]:
        """Each step of a call: a kernel's name with its launch, or an `Exchange`."""
        steps: list[Any] = []
        for step, iterations in self._plan.unrolled():
            if not isinstance(step, Launch):
                assert isinstance(step, Send | Wait), "lower-to-simt turns copies into kernels"
                steps.append((step, iterations))
                continue
            kernel = self._plan.kernels[step.kernel]
            if kernel.tasks:
                words = (self._table.address, *(ref.word(iterations) for ref in step.refs))
                shape = kernel.tasks, kernel.block, kernel.shared_bytes
                launch = KernelLaunch(self._functions[step.kernel], *shape, words)
                steps.append((step.kernel, launch))
        return steps

    def run(self, operands: Sequence[Buffer | bytes]) -> None:
        self._call(operands, self._segments)

    def profile(self, operands: Sequence[Buffer | bytes]) -> dict[str, dict[str, float]]:
        totals: dict[str, Counter[str]] = {name: Counter() for name in self._plan.kernels}

        def measured(name: str, launch: KernelLaunch) -> Callable[[], None]:
            return lambda: totals[name].update(self._device.driver.measure(launch))

        self._call(operands, [measured(*s) if _is_launch(s) else s for s in self._steps()])
        return {name: dict(counters) for name, counters in totals.items()}

    def _call(
        self, operands: Sequence[Buffer | bytes], segments: Sequence[Callable[[], None] | Exchange]
    ) -> None:
        device, plan = self._device, self._plan
        with device.working() as driver:
            arena = device.allocate(plan.arena_bytes, "this program's working memory")
            block = device.ring.next_block()
            device.ring.raise_unread()
            held: list[object] = [self]
            slots, used = self._pack(block, arena, operands, held)
            sources = {getattr(operand, "pending", None) for operand in operands}
            call = Call(source for source in sources if source is not None)
            try:
                driver.upload(self._table.address, block.table[:used])
                driver.describe_call(plan, slots)
                self._queue(segments, slots)
            finally:
                device.ring.submit(call, plan, held)
            device.make_lenders_wait(held)
            for result in operands[len(plan.arguments) :]:
                result.pending = call  # pyright: ignore[reportAttributeAccessIssue]
            if driver.stream is None:
                device.ring.wait(call)
                call.check()

    def _pack(
        self, block: Block, arena: Buffer, operands: Sequence[Buffer | bytes], held: list[object]
    ) -> tuple[list[int], int]:
        """Writes the call's table into `block`. Returns its slots, and its size in bytes."""
        slots = [block.address, arena.address, self._constants.address]
        used = _aligned(8 * self._plan.slots)
        for operand in operands:
            if isinstance(operand, bytes):
                data = np.frombuffer(operand, np.uint8)
            elif isinstance(operand, HostArgument):
                data = operand.owner
            else:
                slots.append(operand.address)
                if operand.views:  # perhaps another library's, whose allocator knows nothing of us
                    held.append(operand)
                continue
            if used + len(data) <= self._capacity:
                block.table[used : used + len(data)] = data
                slots.append(self._table.address + used)
                used += _aligned(len(data))
            else:
                held.append(buffer := self._device.upload(data))
                slots.append(buffer.address)
        block.table[: 8 * len(slots)].view(np.uint64)[:] = slots
        return slots, used

    def _queue(self, segments: Sequence[Callable[[], None] | Exchange], slots: list[int]) -> None:
        def address(ref: Ref, iterations: tuple[int, ...]) -> int:
            return slots[ref.slot] + ref.word(iterations) - (ref.slot << SLOT_SHIFT)

        with contextlib.ExitStack() as stack:
            exchanges: Any = None
            if self._plan.exchanged:
                exchanges = stack.enter_context(self._device.driver.exchanges(self._plan))
            for segment in segments:
                match segment:
                    case (Send() as step, at):
                        ends = address(step.source, at), address(step.destination, at)
                        exchanges.start(step, *ends)
                    case (Wait() as step, _):
                        exchanges.wait(step)
                    case _:
                        segment()  # pyright: ignore[reportCallIssue]


def _is_launch(step: tuple[Any, ...]) -> bool:
    return isinstance(step[0], str)
