"""Attention and its gradient on one matrix of the batch.

pack the keys into panels, and the values into rows
for each block of queries, over the panels of keys that its band and block mask leave:
    scores = the inner dots, tile by tile
    for each row: the softmax or its gradient, which leaves the weights in the scores' place
    each dot over the keys is complete, and is stored; each over the queries adds to its sums
store the sums
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Guard, Index, Var
from .....dialects.types import I32, I64, dtype_of
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Folding, Load, Nest, Node, Reduce, extent_of, volume
from ....nests.attention import Attention, Inner, Outer, attention_in
from ....rounding import ceil_div
from ...attention_blocks import is_live
from ...ordering import spread
from ..loops import fold, task_loop
from ..matmul.microkernel import multiply_tile
from ..packing import Packer, Span
from .blocking import Area, Blocking


def lower_attention(blocking: Blocking, start: Point, nest: Nest, task: Index, tasks: int) -> None:
    assert nest.scratch is not None
    code, view = start.code, attention_in(nest)
    sizes = blocking.scratch_sizes(view)
    size = sum(sizes.values())
    base = code.identifier(simd.WorkerOp, nest.scratch.count // size) * size
    areas = {area: base + at for area, at in zip(sizes, accumulate(sizes.values(), initial=0))}
    with task_loop(code, extent_of(view.batch) * blocking.parts, task, tasks) as unit:
        point = start.at(spread(view.batch, unit // blocking.parts))
        point.hoist(view.stores)
        matrix = _Matrix(code, point, view, blocking, start.memory[nest.scratch], areas)
        matrix.run(unit % blocking.parts)


@dataclass(frozen=True)
class _Keys:
    """The keys that a block of queries visits. Its scores are held by position among them."""

    count: Index
    at: Callable[[Index], Index]
    """The key at a position. Within a panel, they are consecutive."""


class _Matrix(NamedTuple):
    """The work on one matrix of the batch."""

    code: Code
    point: Point
    view: Attention
    blocking: Blocking
    scratch: SSAValue
    areas: Mapping[Area, Index]

    def run(self, part: Index) -> None:
        code, view, blocking = self.code, self.view, self.blocking
        over_keys = [each for each in view.outer if each.summed == view.j]
        over_queries = [each for each in view.outer if each.summed == view.i]
        # Parts take the blocks of queries in turn, or for the keys' gradients, split the keys.
        first_key, size, turns = ZERO, view.j.extent, blocking.parts
        if not over_keys and turns > 1:
            size = ceil_div(ceil_div(view.j.extent, blocking.panel), turns) * blocking.panel
            first_key, part, turns = part * size, ZERO, 1
        own = Span([view.j], first_key, code.minimum(size, view.j.extent - first_key))
        for inner in view.inner:
            self._pack_panels(inner, own)
        for outer in over_keys:
            self._pack_rows(outer.operand, own, outer.axis)
        for outer in over_queries:
            self._clear(outer, own)
        step = turns * blocking.rows
        with code.loop(view.i.extent - part * blocking.rows, step=step) as loop:
            first = part * blocking.rows + loop.index
            queries = Span([view.i], first, code.minimum(blocking.rows, view.i.extent - first))
            keys = self._visited(queries, own)
            is_sparse = view.band or view.blocks
            with code.when(code.below(0, keys.count) if is_sparse and not over_keys else None):
                self._block(queries, keys, over_keys, over_queries)
        for outer in over_queries:
            with code.loop(own.count) as key:
                sums = self.areas["sums", outer.dot] + (own.start + key.index) * self._head(outer)
                point = self.point.at({view.j: own.start + key.index})
                self._finish(point, outer, ZERO, outer.axis.extent, self.scratch, sums)

    def _block(
        self, queries: Span, keys: _Keys, over_keys: Sequence[Outer], over_queries: Sequence[Outer]
    ) -> None:
        code, view = self.code, self.view
        sides = {inner.i_side: inner.axis for inner in view.inner}
        for load, axis in (sides | {each.operand: each.axis for each in over_queries}).items():
            self._pack_rows(load, queries, axis)
        for number, inner in enumerate(view.inner):
            self._score(number, inner, queries, keys)
        reductions = (view.softmax.peak, view.softmax.total) if view.softmax else ()
        statistics = {node: code.local(self.blocking.rows, node.dtype) for node in reductions}
        with code.loop(queries.count) as row:
            point = self.point.at({view.i: queries.start + row.index})
            self._weigh(point, row.index, keys)
            for node, memory in statistics.items():
                code.store(point.known[node], memory, row.index)
        for outer in over_keys:
            self._sum_over_keys(outer, queries, keys, statistics)
        for outer in over_queries:
            self._sum_over_queries(outer, queries, keys)

    def _visited(self, queries: Span, own: Span) -> _Keys:
        """With a block mask, it first lists the panels that matter."""
        code, view, panel = self.code, self.view, self.blocking.panel
        reached = self._reached(queries, own)
        if view.blocks is None:
            return _Keys(Index.of(reached.count), lambda position: reached.start + position)
        # The list is in the scratch, as the bits of its floats.
        floats, area = dtype_of(self.scratch), self.areas["live", 0]
        integers, panels = I64 if floats.bytes == 8 else I32, self.blocking.keys(view) // panel
        with code.loop(reached.count, [code.constant(0, I64)], step=panel) as loop:
            key, count = reached.start + loop.index, code.variable(loop.values[0], view.j.extent)
            number = code.bitcast(code.index(key // panel, integers), floats)
            code.store(number, self.scratch, area + count // panel)
            spans = {view.i: (queries.start, self.blocking.rows), view.j: (key, panel)}
            more = code.index(count + code.minimum(panel, reached.count - loop.index), I64)
            loop.values = [code.select(is_live(self.point, view.blocks, spans), more, *loop.values)]

        def at(position: Index) -> Index:
            number = code.bitcast(code.load(self.scratch, area + position // panel), integers)
            return code.variable(number, panels) * panel + position % panel

        return _Keys(code.variable(loop.values[0], view.j.extent + 1), at)

    def _reached(self, queries: Span, keys: Span) -> Span:
        """The keys that are in the band of any of the queries, from the start of a panel."""
        if (band := self.view.band) is None:
            return keys
        code, panel = self.code, self.blocking.panel
        first = code.maximum(keys.start, (queries.start - band.high + 1) // panel * panel)
        if band.high >= volume([self.view.i]):
            first = keys.start
        end = code.minimum(keys.start + keys.count, queries.start + self.blocking.rows - band.low)
        return Span(keys.axes, first, end - first)

    def _head(self, outer: Outer) -> int:
        return self.blocking.head(outer.axis)

    def _scores(self, number: int, row: Index, position: Index) -> Index:
        return self.areas["scores", number] + row * self.blocking.line(self.view) + position

    def _weights(self, outer: Outer, row: Index, position: Index) -> SSAValue:
        number = self._distinct_weights.index(outer.weights)
        return self.code.load(self.scratch, self._scores(number, row, position))

    @property
    def _distinct_weights(self) -> list[Node]:
        return list(dict.fromkeys(each.weights for each in self.view.outer))

    def _panel(self, inner: Inner, k: Index, key: Index) -> Index:
        panel, head = self.blocking.panel, self.blocking.head(inner.axis)
        return self.areas["panels", inner.j_side] + (key // panel * head + k) * panel + key % panel

    def _pack_panels(self, inner: Inner, keys: Span) -> None:
        Packer(self.point, inner.j_side, self.blocking.lanes).copy(
            Span([inner.axis], ZERO, Index.of(inner.axis.extent)),
            keys,
            lambda k, key, x: self.code.store(
                x, self.scratch, self._panel(inner, k, keys.start + key)
            ),
        )

    def _pack_rows(self, load: Load, rows: Span, axis: Var) -> None:
        start, head = self.areas["rows", load], self.blocking.head(axis)
        Packer(self.point, load, self.blocking.lanes).copy(
            rows,
            Span([axis], ZERO, Index.of(head)),
            lambda row, k, x: self.code.store(x, self.scratch, start + row * head + k),
        )

    def _clear(self, outer: Outer, keys: Span) -> None:
        code, lanes, head = self.code, self.blocking.lanes, self._head(outer)
        start = self.areas["sums", outer.dot] + keys.start * head
        with code.loop(keys.count * head, step=lanes) as loop:
            code.store(code.constant(0, outer.dot.dtype, lanes), self.scratch, start + loop.index)

    def _tile(
        self,
        depth: Index | int,
        left: Callable[[int, Index], SSAValue],
        right: Callable[[Index], Index],
        vectors: int,
    ) -> list[tuple[int, int, SSAValue]]:
        """Each row, column and sum of a tile. `right` gives an address in the scratch."""
        code, lanes, rows = self.code, self.blocking.lanes, range(self.blocking.tile_rows)
        columns, address = range(0, vectors * lanes, lanes), cache(right)
        sums = multiply_tile(
            code,
            self.view.inner[0].dot.dtype,
            lanes,
            depth,
            [partial(left, row) for row in rows],
            [lambda k, at=at: code.load(self.scratch, address(k) + at, lanes) for at in columns],
        )
        places = ((row, column) for row in rows for column in columns)
        return [(*place, value) for place, value in zip(places, sums, strict=True)]

    def _score(self, number: int, inner: Inner, queries: Span, keys: _Keys) -> None:
        code, blocking = self.code, self.blocking
        start, head = self.areas["rows", inner.i_side], blocking.head(inner.axis)
        with (
            code.loop(keys.count, step=blocking.panel) as panel,
            code.loop(queries.count, step=blocking.tile_rows) as strip,
        ):
            key = keys.at(panel.index)
            for row, column, value in self._tile(
                inner.axis.extent,
                lambda row, k: code.load(self.scratch, start + (strip.index + row) * head + k),
                lambda k: self._panel(inner, k, key),
                vectors=2,
            ):
                at = self._scores(number, strip.index + row, panel.index + column)
                code.store(value, self.scratch, at)

    def _weigh(self, point: Point, row: Index, keys: _Keys) -> None:
        """Turns one row of the inner dots into weights, and leaves its statistics in `point`."""
        code, view, lanes = self.code, self.view, self.blocking.score_lanes
        given: list[Node] = [inner.dot for inner in view.inner]
        # To the end of a tile of keys, which a dot over the queries reads whole.
        unit = max(lanes, self.blocking.tile_rows)
        count = (keys.count + (unit - 1)) // unit * (unit // lanes)

        def sweep(results: Sequence[Node], reduction: Folding | None) -> None:
            reductions = [reduction] if reduction else []
            point.hoist([*results, *(each.args[0] for each in reductions)])

            def visit(vector: Index) -> list[SSAValue]:
                first = vector * lanes
                key = keys.at(first) + code.lane(lanes)
                mask = code.holds([Guard(0, key, view.j.extent)] if view.j.extent % unit else [])
                places = [self._scores(n, row, first) for n in range(max(len(given), len(results)))]
                known = {x: code.load(self.scratch, at, lanes) for x, at in zip(given, places)}
                inner = point.at({view.j: key}, mask, known)
                terms = inner.values([each.args[0] for each in reductions])
                for value, at in zip(inner.values(results), places):
                    code.store(code.splat(value, lanes), self.scratch, at)
                return [
                    code.splat(code.select(mask, term, code.identity(each.kind, each.dtype)), lanes)
                    for each, term in zip(reductions, terms, strict=True)
                ]

            for each, total in zip(
                reductions, fold(code, count, reductions, [lanes] * len(reductions), visit)
            ):
                point.known[each] = code.combine_lanes(each.kind, each.dtype, total)

        if (softmax := view.softmax) is not None:
            sweep([softmax.score], softmax.peak)
            given = [softmax.score]
        sweep(self._distinct_weights, softmax.total if softmax else None)
        point.store(softmax.stores if softmax else ())

    def _sum_over_keys(
        self, outer: Outer, queries: Span, keys: _Keys, statistics: Mapping[Reduce, SSAValue]
    ) -> None:
        code, blocking, head = self.code, self.blocking, self._head(outer)
        vectors = blocking.vectors(outer.axis)
        width = vectors * blocking.lanes
        tile = code.local(blocking.tile_rows * width, outer.dot.dtype)
        with (
            code.loop(head, step=width) as part,
            code.loop(queries.count, step=blocking.tile_rows) as strip,
        ):
            start = self.areas["rows", outer.operand] + part.index
            for row, column, value in self._tile(
                keys.count,
                lambda row, k: self._weights(outer, strip.index + row, k),
                lambda k: start + keys.at(k) * head,
                vectors,
            ):
                code.store(value, tile, row * width + column)
            with code.loop(code.minimum(blocking.tile_rows, queries.count - strip.index)) as loop:
                at = strip.index + loop.index
                known: dict[Node, SSAValue] = {
                    x: code.load(memory, at) for x, memory in statistics.items()
                }
                point = self.point.at({self.view.i: queries.start + at}, known=known)
                count = (
                    width
                    if head == outer.axis.extent
                    else code.minimum(width, outer.axis.extent - part.index)
                )
                self._finish(point, outer, part.index, count, tile, loop.index * width)

    def _sum_over_queries(self, outer: Outer, queries: Span, keys: _Keys) -> None:
        code, blocking, head = self.code, self.blocking, self._head(outer)
        vectors = blocking.vectors(outer.axis)
        with (
            code.loop(keys.count, step=blocking.tile_rows) as strip,
            code.loop(head, step=vectors * blocking.lanes) as part,
        ):
            key = keys.at(strip.index)
            for row, column, value in self._tile(
                queries.count,
                lambda row, k: self._weights(outer, k, strip.index + row),
                lambda k: self.areas["rows", outer.operand] + k * head + part.index,
                vectors,
            ):
                at = self.areas["sums", outer.dot] + (key + row) * head + part.index + column
                before = code.load(self.scratch, at, blocking.lanes)
                code.store(code.combine("add", outer.dot.dtype, before, value), self.scratch, at)

    def _finish(
        self,
        point: Point,
        outer: Outer,
        first: Index,
        count: Index | int,
        sums: SSAValue,
        at: Index,
    ) -> None:
        """Stores `count` of one row's results from `first`, whose sums start `at` in `sums`."""
        code, lanes, axis = self.code, self.blocking.lanes, outer.axis
        point.hoist(outer.stores)
        with code.loop(count, step=lanes) as loop:
            position = first + loop.index + code.lane(lanes)
            mask = code.holds([Guard(0, position, axis.extent)] if axis.extent % lanes else [])
            known: dict[Node, SSAValue] = {outer.dot: code.load(sums, at + loop.index, lanes)}
            point.at({axis: position}, mask, known).store(outer.stores)
