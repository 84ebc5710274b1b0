"""Attention and its gradient on one matrix of the batch.

pack the keys into panels, and the values into strips
for each block of queries, over the panels of keys that its band and block mask leave:
    scores = the inner dots, tile by tile
    for each row: the softmax or its gradient, which leaves the weights in the scores' place
    each dot over the keys is complete, and is stored; each over the queries adds to its sums
store the sums
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

from xdsl.ir import SSAValue

from .....dialects import simd
from .....dialects.index import ZERO, Guard, Index, Var
from .....dialects.types import I32, I64, dtype_of
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Folding, Load, Nest, Node, ancestors, extent_of, volume
from ....nests.attention import Attention, Inner, Outer, attention_in
from ....rounding import ceil_div
from ...attention_blocks import is_live
from ...ordering import spread
from ..loops import fold, task_loop
from ..packing import Packer, Span
from ..sizing import widest_along
from .blocking import Area, Blocking
from .prefetch import Ahead
from .tiles import Tiles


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
        later = code.minimum(unit // blocking.parts + 1, extent_of(view.batch) - 1)
        ahead = Ahead(point, view, spread(view.batch, later) if blocking.looks_ahead else None)
        matrix = _Matrix(code, point, view, blocking, start.memory[nest.scratch], areas, ahead)
        matrix.run(unit % blocking.parts)


@dataclass(frozen=True)
class _Keys:
    """The keys that a block of queries visits. Its scores are held by position among them."""

    count: Index
    at: Callable[[Index], Index]
    """The key at a position. Within a panel, they are consecutive."""
    has_gaps: bool = False


class _Matrix(NamedTuple):
    """The work on one matrix of the batch."""

    code: Code
    point: Point
    view: Attention
    blocking: Blocking
    scratch: SSAValue
    areas: Mapping[Area, Index]
    ahead: Ahead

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
            self._pack_strips(outer, own)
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
                point = self.point.at({view.j: own.start + key.index})
                self._finish(point, outer, self._sums(outer, own.start + key.index))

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
            self.ahead.fetch(queries.start + row.index)
            self._weigh(point, row.index, keys)
            for node, memory in statistics.items():
                code.store(point.known[node], memory, row.index)
        for outer in over_keys:
            self._sum_over_keys(outer, queries, keys)
            with code.loop(queries.count) as row:
                known: dict[Node, SSAValue] = {
                    node: code.load(memory, row.index) for node, memory in statistics.items()
                }
                point = self.point.at({view.i: queries.start + row.index}, known=known)
                self._finish(point, outer, self._sums(outer, row.index))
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

        return _Keys(code.variable(loop.values[0], view.j.extent + 1), at, has_gaps=True)

    def _reached(self, queries: Span, keys: Span) -> Span:
        """The keys that are in the band of any of the queries, in whole panels."""
        if (band := self.view.band) is None:
            return keys
        code, panel = self.code, self.blocking.panel
        first = code.maximum(keys.start, (queries.start - band.high + 1) // panel * panel)
        if band.high >= volume([self.view.i]):
            first = keys.start
        end = (queries.start + self.blocking.rows - band.low + (panel - 1)) // panel * panel
        return Span(keys.axes, first, code.minimum(keys.start + keys.count, end) - first)

    def _head(self, outer: Outer) -> int:
        return self.blocking.head(outer.axis)

    def _scores(self, number: int, row: Index, position: Index) -> Index:
        return self.areas["scores", number] + row * self.blocking.line(self.view) + position

    def _number_of(self, outer: Outer) -> int:
        """The area of scores in which its weights are."""
        return self._distinct_weights.index(outer.weights)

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

    def _strip(self, outer: Outer, key: Index, column: Index) -> Index:
        """What the weights of the keys multiply lies in strips as wide as a tile."""
        width, keys = self.blocking.width(outer.axis), self.blocking.keys(self.view)
        place = (column // width * keys + key) * width + column % width
        return self.areas["strips", outer.operand] + place

    def _pack_strips(self, outer: Outer, keys: Span) -> None:
        Packer(self.point, outer.operand, self.blocking.lanes).copy(
            keys,
            Span([outer.axis], ZERO, Index.of(self._head(outer))),
            lambda key, k, x: self.code.store(x, self.scratch, self._strip(outer, key, k)),
        )

    def _sums(self, outer: Outer, row: Index) -> Index:
        return self.areas["sums", outer.dot] + row * self._head(outer)

    def _clear(self, outer: Outer, keys: Span) -> None:
        code, lanes, head = self.code, self.blocking.lanes, self._head(outer)
        start = self._sums(outer, keys.start)
        with code.loop(keys.count * head, step=lanes) as loop:
            code.store(code.constant(0, outer.dot.dtype, lanes), self.scratch, start + loop.index)

    @property
    def _tiles(self) -> Tiles:
        return Tiles(self.code, self.scratch, self.blocking.lanes, self.blocking.tile_rows)

    def _score(self, number: int, inner: Inner, queries: Span, keys: _Keys) -> None:
        code, blocking = self.code, self.blocking
        start, head = self.areas["rows", inner.i_side], blocking.head(inner.axis)
        with code.loop(keys.count, step=blocking.panel) as panel:
            key = keys.at(panel.index)
            for rows in self._tiles.strips(queries.count):
                sums = self._tiles.multiply(
                    inner.axis.extent,
                    lambda k, rows=rows: [start + row * head + k for row in rows],
                    lambda k: self._panel(inner, k, key),
                    blocking.panel,
                )
                self._tiles.put(sums, [self._scores(number, row, panel.index) for row in rows])

    def _weigh(self, point: Point, row: Index, keys: _Keys) -> None:
        """Turns one row of the inner dots into weights, and leaves its statistics in `point`."""
        view, blocking = self.view, self.blocking
        given: list[Node] = [inner.dot for inner in view.inner]
        lanes, weights = blocking.score_lanes, self._distinct_weights
        if (softmax := view.softmax) is not None:
            self._sweep(point, row, keys, given, [softmax.score], softmax.peak, lanes)
            given = [softmax.score]
            widest = widest_along(ancestors(weights, [softmax.score, softmax.peak]), view.j)
            lanes = blocking.lanes if widest <= softmax.score.dtype.bytes else lanes
        self._sweep(point, row, keys, given, weights, softmax.total if softmax else None, lanes)
        point.store(softmax.stores if softmax else ())

    def _sweep(
        self,
        point: Point,
        row: Index,
        keys: _Keys,
        given: Sequence[Node],
        results: Sequence[Node],
        reduction: Folding | None,
        lanes: int,
    ) -> None:
        """Replaces a row of `given` by one of `results`, and reduces along it."""
        code, reductions = self.code, [reduction] if reduction else []
        point.hoist([*results, *(each.args[0] for each in reductions)])

        def visit(first: Index, mask: SSAValue | None) -> list[SSAValue]:
            places = [self._scores(n, row, first) for n in range(max(len(given), len(results)))]
            known = {x: code.load(self.scratch, at, lanes) for x, at in zip(given, places)}
            inner = point.at({self.view.j: keys.at(first) + code.lane(lanes)}, mask, known)
            terms = inner.values([each.args[0] for each in reductions])
            for value, at in zip(inner.values(results), places):
                code.store(code.splat(value, lanes), self.scratch, at)
            return [
                code.splat(code.select(mask, term, code.identity(each.kind, each.dtype)), lanes)
                for each, term in zip(reductions, terms, strict=True)
            ]

        # A maximum waits long for the one before it, so it takes two vectors at a time.
        width = lanes * (2 if reduction and reduction.kind == "max" else 1)
        count = code.maximum(keys.count, 0)

        def step(number: Index) -> list[SSAValue]:
            terms = [visit(number * width + at, None) for at in range(0, width, lanes)]
            return reduce(partial(code.combine_each, reductions), terms)

        totals = fold(code, count // width, reductions, [lanes] * len(reductions), step)
        if self.view.j.extent % width:
            with code.loop(count % width, totals, step=lanes) as tail:
                first = count // width * width + tail.index
                terms = visit(first, code.below(first + code.lane(lanes), count))
                tail.values = code.combine_each(reductions, tail.values, terms)
            totals = tail.values
        for each, total in zip(reductions, totals, strict=True):
            point.known[each] = code.combine_lanes(each.kind, each.dtype, total)

    def _sum_over_keys(self, outer: Outer, queries: Span, keys: _Keys) -> None:
        width, number = self.blocking.width(outer.axis), self._number_of(outer)
        with self.code.loop(self._head(outer), step=width) as part:
            for rows in self._tiles.strips(queries.count):
                sums = self._tiles.multiply(
                    keys.count,
                    lambda k, rows=rows: [self._scores(number, row, k) for row in rows],
                    lambda k: self._strip(outer, keys.at(k), part.index),
                    width,
                    run=self.blocking.panel if keys.has_gaps else None,
                )
                self._tiles.put(sums, [self._sums(outer, row) + part.index for row in rows])

    def _sum_over_queries(self, outer: Outer, queries: Span, keys: _Keys) -> None:
        width, number = self.blocking.width(outer.axis), self._number_of(outer)
        start, head = self.areas["rows", outer.operand], self._head(outer)
        for positions in self._tiles.strips(keys.count):
            rows = [self._sums(outer, keys.at(position)) for position in positions]
            with self.code.loop(head, step=width) as part:
                sums = self._tiles.multiply(
                    queries.count,
                    lambda k, own=positions: [self._scores(number, k, each) for each in own],
                    lambda k, part=part: start + k * head + part.index,
                    width,
                )
                self._tiles.put(sums, [row + part.index for row in rows], adds=True)

    def _finish(self, point: Point, outer: Outer, sums: Index) -> None:
        """Stores one row's results, from where its sums start in the scratch."""
        code, lanes, axis = self.code, self.blocking.lanes, outer.axis
        point.hoist(outer.stores)
        with code.loop(axis.extent, step=lanes) as loop:
            position = loop.index + code.lane(lanes)
            mask = code.holds([Guard(0, position, axis.extent)] if axis.extent % lanes else [])
            total = code.load(self.scratch, sums + loop.index, lanes)
            point.at({axis: position}, mask, {outer.dot: total}).store(outer.stores)
