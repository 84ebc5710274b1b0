"""The `segments` strategy: segmented reductions, such as an SpMM fused with its SDDMM (FusedMM)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from xdsl.ir import SSAValue

from ....dialects import simd
from ....dialects.base import require
from ....dialects.index import ZERO, Guard, Index, Var
from ....dialects.sizes import bound, maximum
from ....dialects.target import Target
from ....dialects.ten.indexing import NOT_SORTED
from ....dialects.types import BOOL, I32, I64, DType
from ...lowering import Code
from ...lowering.points import Point
from ...nests import Check, Form, Load, Nest, Node, Reduce, Store, extent_of, volume
from ...rounding import ceil_div, power_at_least
from ..carries import carry_offset, chunks_of, require_carries, segments_of, with_carries
from ..fields import Between, PowerOfTwo
from ..ordering import spread
from ..strategy import Choice
from .base import CACHE_LINE, CpuStrategy, Lanes
from .lookahead import CACHED, large
from .loops import task_loop
from .packing import combined_lanes
from .row_walk import Row
from .sizing import lanes_for, tasks_for, vector_order

CHUNK = 2048
"""Entries of a chunk. The order of a sum follows from it, and so not from the number of threads."""
BLOCK = 64
"""Entries of a block. The rows that they gather stay in L1 from one pass to the next."""
DOT_STEP = 32
"""Elements in a step of a dot product. A usual rank then needs no loop, at any vector width."""
MOST_VECTORS = 8
"""Of a segment's sums that are in registers at once."""
AHEAD = 128
"""How many entries before its use a gathered row is prefetched. Tuned."""
SCALARS_AHEAD = 512
"""The same for single values, of which many share a cache line. Tuned."""
UNCACHED = 2 << 20
"""Bytes from which a table of scalars is prefetched too."""
MOST_LINES = 8
"""Of one row that are prefetched. The hardware follows a longer one by itself."""


@dataclass(frozen=True)
class SegmentedReduction(CpuStrategy):
    """Tasks take equal numbers of entries, whatever the lengths of the segments.

    A block of entries takes several passes. Values for each entry are computed in vectors across
    entries. A dot product runs along its own axis, and the lanes of several are then added at once.
    The last pass adds each segment in registers, with vectors along the payload.
    """

    name = "segments"
    example = "bl.sparse.coo((f32[9000], (i32[9000], i32[9000])), (500, 400)) @ f32[400, 32]"
    takes_varying_sizes = True

    chunk: int
    """Entries of a chunk, whose first segment goes to a carry that a second launch adds."""
    block: Annotated[int, Between(1, 1024)]
    """Entries of a block."""
    lanes: Lanes
    """Elements of a vector."""
    unroll: Annotated[int, PowerOfTwo(1, 64)]
    """Vectors in a step of a dot product, as in `rows`."""
    vectors: Annotated[int, Between(1, MOST_VECTORS)]
    """Vectors of the payload that one pass over a block adds."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a sorted scatter, with the work on its entries."""
        if form.kind != "segments":
            return None
        segments = segments_of(nest)
        payload = vector_order(segments.payload, nest, target)
        reduced = [axis for axis in nest.axes if axis not in segments.store.axes]
        axes = [segments.entry, *payload, *vector_order(reduced, nest, target)]
        nest, finishing = with_carries(Nest(tuple(axes), nest.stores), CHUNK)
        lanes = min(lanes_for(nest, axis, target) for axis in axes)
        needed = ceil_div(volume(payload[-1:]), lanes)
        vectors = ceil_div(needed, ceil_div(needed, MOST_VECTORS))
        tasks = min(tasks_for(nest, lanes, target), bound(chunks_of(segments, CHUNK)))
        step = min(DOT_STEP, power_at_least(volume(axes[-1:] if reduced else ())))
        unroll = max(step // lanes, 1)
        strategy = cls(CHUNK, BLOCK, lanes, unroll, vectors, tasks=tasks)
        return Choice([strategy.apply(nest)], finishing)

    def verify(self, nest: Nest, target: Target) -> None:
        require_carries(nest, self.chunk)
        require(self.chunk % self.block == 0, "chunk must be a multiple of block")
        require(self.block % self.lanes == 0, "block must be a multiple of lanes")

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        start.hoist(nest.stores)
        passes = _Passes(self, start, nest)
        count, chunks = passes.entry.extent, chunks_of(passes.segments, self.chunk)
        with task_loop(code, chunks, task, self.tasks) as number:
            first = number * self.chunk
            carry = passes.open_carry(number, first)
            with code.loop(code.minimum(self.chunk, count - first), step=self.block) as loop:
                begin = first + loop.index
                passes.run(begin, code.minimum(self.block, count - begin), carry)


class _Passes:
    """The passes over one block. Values for each entry go from one to the next on the stack."""

    def __init__(self, strategy: SegmentedReduction, start: Point, nest: Nest) -> None:
        self.strategy, self.start, self.code, self.nest = strategy, start, start.code, nest
        self.segments, self.block = segments_of(nest), strategy.block
        self.entry, self.lanes, own = self.segments.entry, strategy.lanes, {self.segments.entry}
        self.lookups = [load for load in nest.loads if load.axes == own and load.symbols]
        self.depths: dict[Node, int] = {}
        """How many passes that go entry by entry must be complete before a node is known."""
        for node in nest.nodes:
            before = max((self.depths[arg] for arg in node.args), default=0)
            self.depths[node] = before + (isinstance(node, Reduce) or node in self.lookups)
        self.kept = {
            arg: self.code.local(self.block + self.lanes, _held(arg))
            for node in nest.nodes
            for arg in node.args
            if arg.axes == own
            if node.axes != own
            or node is self.segments.store
            or arg in self.lookups
            or self.depths[node] > self.depths[arg]
        }
        self.partials = {
            node: self.code.local(self.block * self.lanes, node.dtype)
            for node in self.segments.reductions
        }
        keys = self.segments.key.args  # they are sorted, so the hardware follows their rows
        gathers = [
            load
            for load in nest.loads
            if load.buffer.bytes > (CACHED if load.axes > own else UNCACHED) and load.symbols
            if all(x.check.args != keys and not self.depths[x.check] for x in load.symbols)
        ]
        self.far_rows = [load for load in gathers if load not in self.lookups]
        self.far_scalars = [load for load in gathers if load in self.lookups]

    def open_carry(self, number: Index, first: Index) -> tuple[Index, SSAValue] | None:
        """Clears a chunk's carry. Gives where that is, and the key of the chunk's first segment."""
        code, segments, store = self.code, self.segments, self.segments.store
        if self.nest.scratch is None:
            return None
        assert store.kind is not None
        size, nothing = extent_of(segments.payload), code.identity(store.kind, store.dtype)
        with code.loop(size) as loop:
            code.store(nothing, self.start.memory[self.nest.scratch], number * size + loop.index)
        point = self.start.at({self.entry: first})
        return carry_offset(segments, number), code.convert(
            point.value(segments.key), _held(segments.key)
        )

    def run(self, begin: Index, size: Index, carry: tuple[Index, SSAValue] | None) -> None:
        for depth in range(max(self.depths.values()) + 1):
            reductions = [node for node in self.partials if self.depths[node] == depth]
            if depth:
                self._entry_by_entry(begin, size, depth, reductions)
            self._across_entries(begin, size, depth, reductions)
        key = self.segments.key
        self._check_first_key(begin)
        self.code.store(self.code.constant(-1, _held(key)), self.kept[key], size)  # ends the last
        (self._combine if self.segments.payload else self._scan)(begin, size, carry)

    def _at(self, begin: Index, place: Index, depth: int, mask: SSAValue | None = None) -> Point:
        """The entries at `place` in the block, with what the passes before `depth` have kept."""
        code, point = self.code, self.start.at({self.entry: begin + place}, mask)
        for node, array in self.kept.items():
            if self.depths[node] < depth:
                point.known[node] = code.load(array, place)
                if isinstance(node, Check):
                    index = code.variable(point.known[node], maximum(node.extent, 1))
                    point.indices[node.symbol], point.known[node] = index, code.index(index, I64)
        return point

    def _across_entries(
        self, begin: Index, size: Index, depth: int, reductions: Sequence[Reduce]
    ) -> None:
        code, lanes = self.code, self.lanes
        whole = size // lanes * lanes
        with code.loop(whole, step=lanes) as loop:
            self._vector(begin, loop.index, None, depth, reductions)
        with code.when(code.below(whole, size)):  # only in the last block: masks are slow on AVX2
            self._vector(
                begin, whole, code.below(whole + code.lane(lanes), size), depth, reductions
            )

    def _vector(
        self,
        begin: Index,
        first: Index,
        mask: SSAValue | None,
        depth: int,
        reductions: Sequence[Reduce],
    ) -> None:
        code, lanes = self.code, self.lanes
        place = first + code.lane(lanes)
        point = self._at(begin, place, depth, mask)
        for node in reductions:
            places = ((first + n) * lanes for n in range(lanes))
            vectors = [code.load(self.partials[node], each, lanes) for each in places]
            point.known[node] = combined_lanes(code, node.kind, node.dtype, vectors)
        now = [node for node in self.kept if self.depths[node] == depth]
        point.known |= {x: code.load(self.kept[x], place) for x in now if x in self.lookups}
        for node in (node for node in now if node not in self.lookups):
            value = point.value(node)
            if isinstance(node, Check):
                value = code.index(point.indices[node.symbol], _held(node))
            code.store(value, self.kept[node], place)
        point.store([x for x in self.segments.entry_stores if self.depths[x] == depth])
        if depth == max(self.depths.values()):
            self._prefetch_streams(begin + first + SCALARS_AHEAD)

    def _check_first_key(self, begin: Index) -> None:
        """Against the block before. The others are checked where a segment ends."""
        code, key = self.code, self.segments.key
        with code.when(code.below(0, begin)):
            before = self.start.at({self.entry: begin - 1})
            before.value(key)
            last = code.index(before.indices[key.symbol], _held(key))
            self._check_order(last, code.load(self.kept[key], ZERO))

    def _check_order(self, key: SSAValue, following: SSAValue) -> None:
        code = self.code
        is_a_key = code.compare("ge", following, code.constant(0, _held(self.segments.key)))
        with code.when(code.both(is_a_key, code.compare("lt", following, key))):
            code.fail(NOT_SORTED)

    def _entry_by_entry(
        self, begin: Index, size: Index, depth: int, nodes: Sequence[Reduce]
    ) -> None:
        """Gathers scalars, faster than a vector instruction does. A reduction leaves a vector."""
        later, much_later = (self._ahead(begin, size, n) for n in (AHEAD, SCALARS_AHEAD))
        with self.code.loop(size) as loop:
            if nodes and nodes[0] is self.segments.reductions[0]:
                self._prefetch(self.far_rows, later + loop.index)
            scalars = [load for load in self.far_scalars if self.depths[load] == depth]
            self._prefetch(scalars, much_later + loop.index)
            point = self._at(begin, loop.index, depth)
            for load in (load for load in self.lookups if self.depths[load] == depth):
                self.code.store(point.value(load), self.kept[load], loop.index)
            for node in nodes:
                axes = [axis for axis in self.nest.axes if axis in node.over]
                row = Row(axes, self.lanes, self.strategy.unroll)
                (vector,) = row.walk_lanes(point, [node], partial(_terms, node))
                self.code.store(vector, self.partials[node], loop.index * self.lanes)

    def _ahead(self, begin: Index, size: Index, distance: int) -> Index:
        """The start of a later block of that size, which is still inside the list."""
        return self.code.minimum(begin + distance, self.entry.extent - size)

    def _prefetch(self, gathers: Sequence[Load], entry: Index) -> None:
        """A prefetch cannot fault, so its indices are not checked."""
        point = self.start.at(dict.fromkeys(self.nest.axes, ZERO) | {self.entry: entry})
        checks = list(dict.fromkeys(symbol.check for load in gathers for symbol in load.symbols))
        indices = point.values([check.args[0] for check in checks])  # real loads, and so checked
        for check, index in zip(checks, indices, strict=True):
            point.known[check] = wide = self.code.convert(index, I64)
            point.indices[check.symbol] = self.code.variable(wide, maximum(check.extent, 1))
        _fetch(point, {load: _run_length(load) for load in gathers})

    def _prefetch_streams(self, entry: Index) -> None:
        """A pass takes too short a run of the entries' own arrays for the hardware to get ahead."""
        streams = (each for each in large(self.nest.nodes) if each.axes == {self.entry})
        _fetch(self.start.at({self.entry: entry}), dict.fromkeys(streams, self.lanes))

    def _combine(self, begin: Index, size: Index, carry: tuple[Index, SSAValue] | None) -> None:
        code, store, payload = self.code, self.segments.store, self.segments.payload
        (*outer, last), width = payload, self.lanes * self.strategy.vectors
        with code.loop(extent_of(outer)) as line, code.loop(last.extent, step=width) as piece:
            places = (piece.index + n + code.lane(self.lanes) for n in range(0, width, self.lanes))
            vectors = [
                (spread(outer, line.index) | {last: x}, code.holds([Guard(0, x, last.extent)]))
                for x in places
            ]
            code.location = store.location or code.location
            self._combine_piece(begin, size, carry, vectors)

    def _combine_piece(
        self,
        begin: Index,
        size: Index,
        carry: tuple[Index, SSAValue] | None,
        vectors: Sequence[tuple[dict[Var, Index], SSAValue | None]],
    ) -> None:
        code, store, keys = self.code, self.segments.store, self.kept[self.segments.key]
        kind, dtype, lanes = store.kind, store.dtype, self.lanes
        assert kind is not None
        nothing = [code.identity(kind, dtype, lanes)] * len(vectors)
        later = self._ahead(begin, size, AHEAD)
        with code.loop(size, nothing) as loop:
            if not self.partials:
                self._prefetch(self.far_rows, later + loop.index)
            entry = self._at(begin, loop.index, len(self.depths))
            entry.hoist([store])
            points = [entry.at(indices, mask) for indices, mask in vectors]
            totals = [
                code.combine(kind, dtype, total, point.value(store.value))
                for total, point in zip(loop.values, points, strict=True)
            ]
            key, following = (code.load(keys, loop.index + n) for n in range(2))
            with code.when(code.compare("ne", key, following), totals) as end:
                self._check_order(key, following)
                self._end_segment(key, carry, points, totals)
                end.values = nothing
            loop.values = end.values

    def _scan(self, begin: Index, size: Index, carry: tuple[Index, SSAValue] | None) -> None:
        """Without a payload. Vectors are added lane by lane, until one holds a segment's end.

        That one gets a segmented prefix scan, which leaves each segment's total at its end.
        """
        code, store, lanes = self.code, self.segments.store, self.lanes
        keys, kind, dtype = self.kept[self.segments.key], store.kind, store.dtype
        assert kind is not None
        totals, ends = code.local(self.block + lanes, dtype), code.local(self.block + 1, I32)
        nothing = code.identity(kind, dtype, lanes)
        is_first, is_last = code.below(code.lane(lanes), 1), code.below(lanes - 2, code.lane(lanes))
        with code.loop(size, [code.constant(0, I64), nothing], step=lanes) as loop:
            (found, running), place = loop.values, loop.index + code.lane(lanes)
            point = self._at(begin, place, len(self.depths), code.below(place, size))
            terms = code.splat(point.value(store.value), lanes)
            key, following = code.load(keys, place), code.load(keys, place + 1)

            def scanned() -> list[SSAValue]:
                before = code.combine(kind, dtype, code.combine_lanes(kind, dtype, running), terms)
                total = self._prefixes(key, code.select(is_first, before, terms))
                code.store(total, totals, place)
                goes_on = code.both(is_last, code.compare("eq", key, following))
                count = code.minimum(lanes, size - loop.index)
                return [
                    self._list_ends(ends, found, loop.index, count),
                    code.select(goes_on, total, nothing),
                ]

            added = lambda: [found, code.combine(kind, dtype, running, terms)]
            loop.values = list(
                code.choose(code.any(code.compare("ne", key, following)), scanned, added)
            )
        with code.loop(code.variable(loop.values[0], self.block + 1)) as loop:
            place = code.variable(code.load(ends, loop.index), self.block)
            point, total = self._at(begin, place, len(self.depths)), code.load(totals, place)
            key, following = (code.load(keys, place + n) for n in range(2))
            self._check_order(key, following)
            self._end_segment(key, carry, [point], [total])

    def _prefixes(self, key: SSAValue, total: SSAValue) -> SSAValue:
        """Hillis and Steele's scan, among the lanes that have one key."""
        code, store, lanes = self.code, self.segments.store, self.lanes
        assert store.kind is not None
        no_key = code.constant(-1, _held(self.segments.key), lanes)
        for step in range(lanes.bit_length() - 1):
            earlier = range(lanes - (1 << step), 2 * lanes - (1 << step))
            is_same = code.compare("eq", key, code.shuffle(no_key, key, earlier))
            both = code.combine(store.kind, store.dtype, code.shuffle(total, total, earlier), total)
            total = code.select(is_same, both, total)
        return total

    def _list_ends(self, ends: SSAValue, found: SSAValue, first: Index, count: Index) -> SSAValue:
        """Appends the places where a segment ends, with no branch, and gives the new length."""
        code, keys = self.code, self.kept[self.segments.key]
        with code.loop(count, [found]) as loop:
            place = first + loop.index
            code.store(code.index(place, I32), ends, code.variable(loop.values[0], self.block))
            pair = (code.load(keys, place + n) for n in range(2))
            is_end = code.cast(code.compare("ne", *pair), BOOL, I64)
            loop.values = [code.apply("add", I64, loop.values[0], is_end)]
        return loop.values[0]

    def _end_segment(
        self,
        key: SSAValue,
        carry: tuple[Index, SSAValue] | None,
        points: Sequence[Point],
        totals: Sequence[SSAValue],
    ) -> None:
        self.code.choose(
            carry and self.code.compare("ne", key, carry[1]),
            partial(_to_result, self.segments.store, points, totals),
            partial(self._to_carry, carry, points, totals),
        )

    def _to_carry(
        self,
        carry: tuple[Index, SSAValue] | None,
        points: Sequence[Point],
        totals: Sequence[SSAValue],
    ) -> None:
        code, store = self.code, self.segments.store
        assert carry is not None and self.nest.scratch is not None and store.kind is not None
        for point, total in zip(points, totals, strict=True):
            memory, offset = point.memory[self.nest.scratch], carry[0].substitute(point.indices)
            before = code.load(memory, offset, mask=point.mask)
            code.store(
                code.combine(store.kind, store.dtype, before, total), memory, offset, point.mask
            )


def _fetch(point: Point, lengths: Mapping[Load | Store, int]) -> None:
    """Prefetches so many elements from where each access is at `point`."""
    runs = {(each.buffer, point.offset(each)): length for each, length in lengths.items()}
    for (buffer, start), length in runs.items():
        line = CACHE_LINE // buffer.dtype.bytes
        for number in range(min(MOST_LINES, ceil_div(length, line))):
            at, offset = point.code.address(start + number * line)
            point.code.effect(simd.PrefetchOp, (point.memory[buffer], at), offset=offset)


def _to_result(store: Store, points: Sequence[Point], totals: Sequence[SSAValue]) -> None:
    for point, total in zip(points, totals, strict=True):
        point.at({}, known={store.value: total}).store([store])


def _terms(node: Reduce, point: Point, position: Index) -> list[SSAValue]:
    return point.values(node.args)


def _held(node: Node) -> DType:
    return I32 if isinstance(node, Check) and bound(node.extent) <= I32.highest else node.dtype


def _run_length(load: Load) -> int:
    """How many consecutive elements one entry reads."""
    return volume(axis for axis in load.axes if load.offset.stride(axis) == 1)
