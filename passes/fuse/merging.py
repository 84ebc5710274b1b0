"""Merges groups greedily, the pair that saves the most bytes first."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice

from ..nests import (
    Apply,
    Buffer,
    Dot,
    Form,
    Nest,
    Reduce,
    ancestors,
    contiguous_axis,
    form_of,
    is_attention,
    volume,
)
from ..nests.form import LONG_ROW, MANY_ROWS
from .attention import with_epilogue
from .groups import Graph, Group
from .joining import NewAxis, align, in_slices, inlined, overlaid
from .stored import CHEAP

MAX_NODES = 400
MAX_STORES = 12
NEAR = 160
"""How many ops earlier work may move, if that keeps its results alive for longer."""
MAX_SLICES = 6
SHORT_ROW = 10


@dataclass
class Merger:
    graph: Graph
    new_axis: NewAxis
    slices_products: bool
    """Whether the target can compute several dots in one nest."""
    refused: dict[tuple[Nest, Nest], str] = field(default_factory=lambda: {})

    def run(self) -> None:
        for start in list(self.graph.groups):
            group = start.current()
            while group.nest is not None and self._grow(group):
                group = group.current()

    def _grow(self, group: Group) -> bool:
        """Merges `group` with the best partner that will have it."""
        graph = self.graph
        saved: dict[Group, int] = {}
        for buffer in group.reads:
            for writer in graph.writers[buffer]:
                vanishes = self._dies(buffer, group)
                saved[writer] = saved.get(writer, 0) + buffer.bytes * (3 if vanishes else 2)
        size = max(buffer.count for buffer in group.reads + group.writes)
        for buffer in group.reads:
            if 2 * buffer.count >= size and len(graph.readers[buffer]) <= 64:
                earlier = (
                    g for g in graph.readers[buffer] if 0 < group.position - g.position < NEAR
                )
                for sibling in islice(sorted(earlier, key=lambda g: -g.position), 6):
                    saved[sibling] = saved.get(sibling, 0) + buffer.bytes
        for partner in sorted(saved, key=lambda each: (-saved[each], -each.position)):
            if partner.nest is None:
                continue
            if (reason := self._merge(partner, group)) is None:
                return True
            group.notes |= {buffer: reason for buffer in partner.writes if buffer in group.reads}
        return False

    def _dies(self, buffer: Buffer, reader: Group) -> bool:
        graph = self.graph
        alone = len(graph.readers[buffer]) == 1 and reader in graph.readers[buffer]
        return alone and len(graph.writers[buffer]) == 1 and buffer not in graph.outputs

    def _merge(self, first: Group, second: Group) -> str | None:
        assert first.nest is not None and second.nest is not None
        if (known := self.refused.get((first.nest, second.nest))) is not None:
            return known
        passed = [buffer for buffer in first.writes if buffer in second.reads]
        dead = [buffer for buffer in passed if self._dies(buffer, second)]
        added = sum(buffer.bytes for buffer in second.writes)
        frees = bool(dead) and (added <= 4 * sum(buffer.bytes for buffer in dead))
        places = self.graph.place(first, second, frees or second.position - first.position < NEAR)
        if isinstance(places, str):
            return places
        nest = self._joined(first.nest, second.nest, passed, dead)
        if isinstance(nest, str):
            self.refused[first.nest, second.nest] = nest
            return nest
        self.graph.merge(first, second, nest, places)
        return None

    def _joined(
        self, first: Nest, second: Nest, passed: list[Buffer], dead: list[Buffer]
    ) -> Nest | str:
        if len(first.nodes) + len(second.nodes) > MAX_NODES:
            return "the kernel would be too long"
        if len(first.stores) + len(second.stores) - len(dead) > MAX_STORES:
            return "the kernel would write too many tensors"
        if is_attention(second):
            return "attention reads its operands many times"
        if is_attention(first):
            return with_epilogue(first, second, dead)
        if first.is_ordered:
            return "a scatter or running reduction ends its kernel"
        nest = "a scatter or running reduction takes only work that is not stored"
        if not second.is_ordered:
            nest = self._side_by_side(first, second, passed, dead)
        if isinstance(nest, str) and not first.foldings and dead and len(first.stores) == 1:
            nest = _not_worth_inlining(first, second) or inlined(first, second)
            if not isinstance(nest, str):
                nest = nest.normalized()
                return form if isinstance(form := form_of(nest), str) else nest
        return nest

    def _side_by_side(
        self, first: Nest, second: Nest, passed: list[Buffer], dead: list[Buffer]
    ) -> Nest | str:
        dots = first.of_type(Dot), second.of_type(Dot)
        if all(dots):
            return "both are matmuls"
        if any(dots) and (first.of_type(Reduce) or second.of_type(Reduce)):
            return "a reduction does not join a matmul"
        if any(dots) and not passed:
            return "a matmul joins only work on its own result"
        loads = [load for load in second.loads if load.buffer is passed[0]] if passed else []
        if self.slices_products and len(dots[0]) == 1 and 1 < len(loads) <= MAX_SLICES:
            first = in_slices(first, loads, self.new_axis)
        alignment = align(first, second, self.new_axis, by_inputs=not any(dots))
        if isinstance(alignment, str):
            return alignment
        nest = overlaid(first, second, alignment, dead)
        if any(load.buffer in passed for load in nest.loads):
            return "it reads the tensor in another order than it is written in"
        if isinstance(form := form_of(nest), str):
            return form
        shared = frozenset(alignment.sides[0]) & frozenset(alignment.sides[1])
        return _unprofitable(nest, form, shared) or nest.normalized()


def _unprofitable(nest: Nest, form: Form, shared: frozenset[object]) -> str | None:
    """Why a legal nest would be slower than its two parts, which have the axes `shared`."""
    own = {axis for axis in nest.axes if axis not in shared}
    if form.product is not None:
        dots = form.product.dots
        if own != {axis for dot in dots for axis in dot.over}:
            return "it would be computed again for each tile of the matmul"
        if len({dot.args[0] for dot in dots}) > 1 and len({dot.args[1] for dot in dots}) > 1:
            return "the slices of the matmul share no operand"
        return None
    reduced = [frozenset(node.over) for node in nest.foldings]
    if own and own not in reduced:
        return "it would be computed again for each element of a broadcast"
    along = [node for node in nest.foldings if node not in form.across]
    feeding = ancestors(
        arg for node in nest.nodes if node.axes & set(form.row) for arg in node.args
    )
    rereads = any(node in feeding for node in along) or (along and form.across)
    if rereads and volume(form.row) > LONG_ROW and volume(nest.axes) < MANY_ROWS * volume(form.row):
        return "its few long rows must be split among threads"
    if along and form.across and volume(form.row) < SHORT_ROW and volume(nest.axes) > LONG_ROW:
        return "its rows are too short to be the lanes of a sum across them"
    if form.across and contiguous_axis(nest) not in form.row:
        return "its reductions run along different axes"
    return None


def _not_worth_inlining(producer: Nest, consumer: Nest) -> str | None:
    buffer = producer.stores[0].buffer
    loads = [load for load in consumer.loads if load.buffer is buffer]
    operands = ancestors(arg for dot in consumer.of_type(Dot) for arg in dot.args)
    if not any(load in operands for load in loads):
        points = max(volume(store.axes) for store in consumer.stores)
        points = points if operands else volume(consumer.axes)
        if points * len(loads) > buffer.count:
            return "it would be computed more than once"
        return None
    cost = sum(node.op.COST for node in producer.of_type(Apply))
    read = sum(each.bytes for each in {load.buffer for load in producer.loads})
    windowed = sum(volume(load.axes) for load in loads) > buffer.count
    if cost > CHEAP or read > 1.3 * buffer.bytes or windowed or buffer.dtype.bytes == 2:
        return "it would be computed again for each tile of the matmul"
    return None
