"""The `owners` and `serial` strategies: deterministic scatters, without atomics or sorting.

Each destination belongs to one warp or one thread, which makes its updates in order. What an update
moves is its payload: the axes along which its indices stay the same, such as an embedding's row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from xdsl.dialects import arith

from ....dialects import simt
from ....dialects.base import require
from ....dialects.index import ZERO, Index, Var
from ....dialects.simt import WARP
from ....dialects.sizes import bound, gcd
from ....dialects.target import Target
from ....dialects.types import BOOL, I32
from ...lowering.points import Point
from ...nests import Form, Nest, Store, extent_of, volume
from ...rounding import ceil_div
from ..ordering import spread
from ..strategy import Choice, cut_axes
from .base import CudaStrategy, Lanes, require_ordered
from .sizing import BLOCK, in_memory_order, lanes_for
from .threads import Threads, at_position

UPDATES_PER_OWNER = 16
"""Every owner reads all the indices, so it needs this many updates of its own to pay for that."""
WARPS_PER_MULTIPROCESSOR = 32
"""Enough to hide the memory's latency. More owners would only read the indices more often."""
MIN_OWNERS = 4
"""Fewer do not pay for the voting."""


@dataclass(frozen=True)
class _Scatter(CudaStrategy):
    inner: int
    """How many of the nest's last axes go in order, since their updates may collide."""
    lanes: Lanes
    """Elements of a vector, along the payload."""


@dataclass(frozen=True)
class OwnedScatter(_Scatter):
    """A scatter whose destinations are divided among warps, by their number modulo `owners`.

    Every warp reads all the indices, 32 at a time, and votes on which are its own. It then makes
    those updates in order, with its threads along a part of the payload.
    """

    name = "owners"
    example = "f32[5000, 256].at[i32[4096]].add(f32[4096, 256])"
    takes_varying_sizes = True

    owners: int
    """Warps that divide the destinations. An odd number spreads strided indices best."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a scatter with many updates and destinations, such as an embedding's gradient."""
        store, *others = nest.stores
        if not _is_scatter(nest, form) or others or not store.symbols:
            return None
        free, lanes = _free_axes_and_lanes(nest, form)
        destinations = store.buffer.count // volume(free)
        room = (
            target.multiprocessors
            * WARPS_PER_MULTIPROCESSOR
            // bound(_warps_per_owner(store, free, lanes))
        )
        owners = min(volume(form.row) // UPDATES_PER_OWNER, destinations, room)
        if owners < MIN_OWNERS:
            return None
        odd = owners if owners % 2 else owners - 1
        return Choice([cls(len(form.row), lanes, odd).apply(nest, [*free, *form.row])])

    def verify(self, nest: Nest, target: Target) -> None:
        require_ordered(nest, self.inner)
        store, *others = nest.stores
        require(store.symbols and not others and not nest.foldings, "it needs one indexed store")
        payload = extent_of(_payload(store, nest.axes[: -self.inner]))
        require(payload % self.lanes == 0, f"lanes must divide the payload of {payload}")

    def grid(self, nest: Nest) -> int:
        warps = _warps_per_owner(nest.stores[0], nest.axes[: -self.inner], self.lanes)
        return ceil_div(warps * self.owners, BLOCK // WARP)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        (free, ordered), (store,) = cut_axes(nest, self.inner), nest.stores
        lanes, owners = self.lanes, self.owners
        payload = _payload(store, free)
        batch = [axis for axis in free if axis not in payload]
        parts = ceil_div(extent_of(payload), WARP * lanes)
        warp, lane = block * (code.size // WARP) + code.thread // WARP, code.thread % WARP
        with code.when(code.below(warp, extent_of(batch) * owners * parts)):
            start = start.at(spread(batch, warp // (owners * parts)))
            position = (warp % parts * WARP + lane) * lanes + code.lane(lanes)
            worker = at_position(start, payload, position)
            with code.loop(extent_of(ordered), step=WARP) as loop:
                candidate = at_position(
                    start.at(dict.fromkeys(payload, ZERO)), ordered, loop.index + lane
                )
                address = candidate.offset(store)
                unit = reduce(gcd, (factor for _, factor in address.terms), 0)
                owner = (address - address.constant) // unit % owners
                numbers = (code.index(each, I32) for each in (owner, warp // parts % owners))
                mine = code.both(candidate.mask, code.compare("eq", *numbers))
                assert mine is not None and mine.type == BOOL.type
                (votes,) = code.effect(simt.BallotOp, (mine,), (I32.type,))
                zero, one = code.constant(0, I32), code.constant(1, I32)
                with code.when(code.compare("ne", votes, zero)), code.loop(WARP, unroll=1) as bit:
                    shifted = code.op(arith.ShRUIOp, votes, code.index(bit.index, I32))
                    with code.when(code.compare("ne", code.op(arith.AndIOp, shifted, one), zero)):
                        worker.at(spread(ordered, loop.index + bit.index)).store([store])


@dataclass(frozen=True)
class SerialScatter(_Scatter):
    """A scatter in which each thread makes all the updates to one vector of the payload."""

    name = "serial"
    example = "f32[50, 4096].at[i32[20]].add(f32[20, 4096])"
    takes_varying_sizes = True

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For any other scatter whose updates may collide."""
        if not _is_scatter(nest, form):
            return None
        free, lanes = _free_axes_and_lanes(nest, form)
        return Choice([cls(len(form.row), lanes).apply(nest, [*free, *form.row])])

    def verify(self, nest: Nest, target: Target) -> None:
        require_ordered(nest, self.inner)
        require(not nest.foldings, "it cannot do a running reduction")
        free = extent_of(nest.axes[: -self.inner])
        require(free % self.lanes == 0, f"lanes must divide the {free} points of the other axes")

    def grid(self, nest: Nest) -> int:
        return ceil_div(extent_of(nest.axes[: -self.inner]) // self.lanes, BLOCK)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        (free, ordered), lanes = cut_axes(nest, self.inner), self.lanes
        vector = block * code.size + code.thread
        with code.when(code.below(vector, extent_of(free) // lanes)):
            point = start.at(spread(free, vector * lanes + code.lane(lanes)))
            point.hoist(nest.stores)
            with code.loop(extent_of(ordered)) as loop:
                point.at(spread(ordered, loop.index)).store(nest.stores)


def _is_scatter(nest: Nest, form: Form) -> bool:
    return form.kind == "ordered" and bool(form.row) and not nest.foldings


def _free_axes_and_lanes(nest: Nest, form: Form) -> tuple[list[Var], int]:
    """The axes that need not go in order, and the lanes along the last of them."""
    free = in_memory_order((axis for axis in nest.axes if axis not in form.row), nest)
    payload = _payload(nest.stores[0], free)
    return free, lanes_for(nest, payload[-1]) if payload and payload[-1] == free[-1] else 1


def _warps_per_owner(store: Store, free: Sequence[Var], lanes: int) -> int:
    payload = _payload(store, free)
    batch = (axis for axis in free if axis not in payload)
    return extent_of(batch) * ceil_div(extent_of(payload), WARP * lanes)


def _payload(store: Store, free: Sequence[Var]) -> list[Var]:
    """The free axes along which a scatter's updates move whole: its indices do not vary there."""
    indexed = {axis for symbol in store.symbols for axis in symbol.check.axes}
    return [a for a in free if a not in indexed and store.offset.stride(a) is not None]
