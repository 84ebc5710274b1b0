"""Runs a plan with one copy to the device and one launch of a CUDA graph.

A launch's operands never change: they are offsets from the slots of a table at a fixed address. So
the graph is built once. Each call writes its own table, with its scalars and small host arrays
behind it, into a pinned block of the ring, and queues one copy of it ahead of the graph.

Loops and branches are conditional nodes of that graph. An exchange between processes cuts the graph
into several, and the host then runs the loops and branches that lie round it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..device import Buffer, Executor
from ..plan import SLOT_SHIFT, Plan, Send
from ..words import Words
from .driver import Conditional, KernelLaunch
from .memory import INLINE_BYTES, CudaMemory, HostArgument
from .nodes import Exchange, Gate, Node, Nodes, Run
from .ring import Block, Call

_SECTOR_BYTES = 32

Segment = Callable[[], None] | Exchange | tuple[Gate, "list[Segment]"]
"""What the host does: it queues work, makes an exchange, or reads a gate and follows it."""


def _aligned(nbytes: int) -> int:
    """Up to whole sectors, so that a warp's accesses touch no more of them than they must."""
    return -(-nbytes // _SECTOR_BYTES) * _SECTOR_BYTES


class CudaExecutor(Executor):
    def __init__(
        self,
        device: CudaMemory,
        plan: Plan,
        functions: dict[str, Any],
        control_kernel: Callable[[str], Any],
    ) -> None:
        self._device, self._plan = device, plan
        self._functions, self._control_kernel = functions, control_kernel
        self._constants = device.upload(np.frombuffer(plan.constants, np.uint8))
        self._nodes = nodes = Nodes(plan, device.driver.has_conditionals)
        arrays = sum(_aligned(spec.nbytes) for spec in plan.arguments if spec.shape)
        scalars = sum(_SECTOR_BYTES for spec in plan.arguments if not spec.shape)
        self._words_bytes = _aligned(8 * (plan.slots + len(nodes.words)))
        self._capacity = self._words_bytes + scalars + min(arrays, INLINE_BYTES)
        self._table = device.allocate(self._capacity)
        device.ring.grow_to(self._capacity)

        self._conditionals: dict[int, Conditional] = {}  # by their gate's place in the table
        self._segments = self._cut(nodes.nodes)
        handles = {at: node.handle or 0 for at, node in self._conditionals.items()}
        self._words = Words(plan, nodes.words_with(handles))

    def _cut(self, nodes: Sequence[Node]) -> list[Segment]:
        segments: list[Segment] = []
        for fits, group in itertools.groupby(nodes, self._fits_in_graph):
            if fits:
                segments.append(self._device.driver.graph([*map(self._graph_node, group)]))
                continue
            for node in group:
                assert not isinstance(node, Run)
                segments.append((node, self._cut(node.body)) if isinstance(node, Gate) else node)
        return segments

    def _fits_in_graph(self, node: Node) -> bool:
        if isinstance(node, Gate):
            return self._device.driver.has_conditionals and all(map(self._fits_in_graph, node.body))
        return isinstance(node, Run)

    def _graph_node(self, node: Node) -> KernelLaunch | Conditional:
        if isinstance(node, Gate):
            body = [*map(self._graph_node, node.body)]
            return self._conditionals.setdefault(node.at, Conditional(body, node.repeats))
        assert isinstance(node, Run)
        return self._launch(node)

    def _launch(self, node: Run) -> KernelLaunch:
        function = (self._control_kernel if node.is_control else self._functions.get)(node.kernel)
        arguments = self._table.address, *node.arguments
        return KernelLaunch(function, *node.shape, arguments, node.is_cooperative)

    def run(self, operands: Sequence[Buffer | bytes]) -> None:
        self._call(operands, self._segments, self._words)

    def profile(self, operands: Sequence[Buffer | bytes]) -> dict[str, dict[str, float]]:
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)

        def measure(node: Run) -> None:
            counters = self._device.driver.measure(self._launch(node))
            totals["(control)" if node.is_control else node.kernel].update(counters, launches=1)

        def measured(node: Node) -> Segment:
            if isinstance(node, Gate):
                return node, [*map(measured, node.body)]
            return partial(measure, node) if isinstance(node, Run) else node

        nodes = self._nodes
        self._call(operands, [*map(measured, nodes.nodes)], Words(self._plan, nodes.words))
        return {name: dict(counters) for name, counters in totals.items()}

    def _call(
        self, operands: Sequence[Buffer | bytes], segments: Sequence[Segment], words: Words
    ) -> None:
        device, plan = self._device, self._plan
        with device.working() as driver:
            arena = device.allocate(plan.arena_bytes, "this program's working memory")
            block = device.ring.next_block()
            device.ring.raise_unread()
            held: list[object] = [self]
            slots, used = self._pack(block, arena, operands, held)
            if self._nodes.words:
                self._pack_words(block, slots, words.at(operands))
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
        used = self._words_bytes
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

    def _pack_words(self, block: Block, slots: list[int], words: Sequence[int]) -> None:
        """Writes what follows the plan's slots."""
        table = block.table[: self._words_bytes].view(np.uint64)
        table[len(slots) : len(slots) + len(words)] = words
        if bases := self._nodes.bases:
            table[list(bases.values())] += table[[slot for slot, _ in bases]]

    def _queue(self, segments: Sequence[Segment], slots: list[int]) -> None:
        with contextlib.ExitStack() as stack:
            exchanges: Any = None
            if self._plan.exchanged:
                exchanges = stack.enter_context(self._device.driver.exchanges(self._plan))
            self._walk(segments, slots, exchanges)

    def _walk(self, segments: Sequence[Segment], slots: list[int], exchanges: Any) -> None:
        def address(ref: int) -> int:
            slot, offset = divmod(ref, 1 << SLOT_SHIFT)
            return offset + (slots[slot] if slot < len(slots) else self._read(slot))

        for segment in segments:
            match segment:
                case Exchange(Send() as step, ends):
                    exchanges.start(step, *map(address, ends))
                case Exchange(step):
                    exchanges.wait(step)
                case (gate, body):
                    while self._read(gate.at):
                        self._walk(body, slots, exchanges)
                        if not gate.repeats:
                            break
                case _:
                    segment()

    def _read(self, at: int) -> int:
        """A word of the table, once the queued work is done."""
        word = np.zeros(1, np.uint64)
        self._device.driver.download(self._table.address + 8 * at, word.view(np.uint8))
        return int(word[0])
