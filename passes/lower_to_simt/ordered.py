"""The strategies for nests whose last `inner` axes must go in order."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects import arith

from ...dialects import simt
from ...dialects.index import ZERO, Index, Var
from ...dialects.simt import WARP
from ...dialects.types import BOOL, I32
from ..lowering.points import Point
from ..nests import Cumulate, Nest, volume
from ..nests.matrices import spread
from ..rounding import ceil_div
from ..schedule.cuda import payload_of
from .cells import at_position
from .teams import Team, Term
from .threads import Threads


def _parts(nest: Nest) -> tuple[Sequence[Var], Sequence[Var]]:
    """The free axes, and the ordered ones."""
    assert nest.schedule is not None
    cut = len(nest.axes) - nest.schedule["inner"]
    return nest.axes[:cut], nest.axes[cut:]


def lower_cumulate(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    """A team goes along a line, one element to a thread at a time, and carries the total on."""
    assert nest.schedule is not None
    (free, (axis,)), (node,) = _parts(nest), nest.of_type(Cumulate)
    size, along = nest.schedule["team"], nest.schedule["along"]
    team = Team(code, size, 1 if along else code.size // size)
    peers = Team(code, code.size // size, size if along else 1)
    line = at_position(start, free, block * peers.size + peers.rank)
    line.hoist(nest.stores)
    nothing = code.identity(node.kind, node.dtype)
    with code.loop(axis.extent, [nothing], step=size) as loop:
        step = loop.index + team.rank
        place = axis.extent - 1 - step if node.reverse else step
        point = line.at({axis: place}, code.below(step, axis.extent))
        value = code.select(point.mask, point.value(node.args[0]), nothing)
        point.known[node], carry = team.cumulate(Term(node.kind, node.dtype, value), *loop.values)
        point.store(nest.stores)
        loop.values = [carry]


def lower_serial(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    """A scatter in which each thread makes all the updates to a vector of its own."""
    assert nest.schedule is not None
    (free, ordered), lanes = _parts(nest), nest.schedule["lanes"]
    vector = block * code.size + code.thread
    with code.when(code.below(vector, volume(free) // lanes)):
        point = start.at(spread(free, vector * lanes + code.lane(lanes)))
        point.hoist(nest.stores)
        with code.loop(volume(ordered)) as loop:
            point.at(spread(ordered, loop.index)).store(nest.stores)


def lower_owners(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    """A scatter in which each destination belongs to one of `owners` warps.

    An update moves a payload: the axes along which its indices stay the same. Every warp reads all
    the indices, 32 at a time, and votes on which are its own. It then makes those updates in order,
    with its lanes along a slab of the payload. So there are no atomics, and no sorting.
    """
    assert nest.schedule is not None
    (free, ordered), (store,) = _parts(nest), nest.stores
    lanes, owners = nest.schedule["lanes"], nest.schedule["owners"]
    payload = payload_of(store, free)
    batch = [axis for axis in free if axis not in payload]
    slabs = ceil_div(volume(payload), WARP * lanes)
    warp, lane = block * (code.size // WARP) + code.thread // WARP, code.thread % WARP
    with code.when(code.below(warp, volume(batch) * owners * slabs)):
        start = start.at(spread(batch, warp // (owners * slabs)))
        position = (warp % slabs * WARP + lane) * lanes + code.lane(lanes)
        worker = at_position(start, payload, position)
        with code.loop(volume(ordered), step=WARP) as loop:
            scout = at_position(start.at(dict.fromkeys(payload, ZERO)), ordered, loop.index + lane)
            address = scout.offset(store)
            unit = math.gcd(*(factor for _, factor in address.terms))
            owner = (address - address.constant) // unit % owners
            numbers = (code.index(each, I32) for each in (owner, warp // slabs % owners))
            mine = code.both(scout.mask, code.compare("eq", *numbers))
            assert mine is not None and mine.type == BOOL.type
            (votes,) = code.effect(simt.BallotOp, (mine,), (I32.type,))
            zero, one = code.constant(0, I32), code.constant(1, I32)
            with code.when(code.compare("ne", votes, zero)), code.loop(WARP, unroll=1) as bit:
                shifted = code.op(arith.ShRUIOp, votes, code.index(bit.index, I32))
                with code.when(code.compare("ne", code.op(arith.AndIOp, shifted, one), zero)):
                    worker.at(spread(ordered, loop.index + bit.index)).store([store])
