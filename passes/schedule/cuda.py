"""The rules for CUDA. Every strategy has blocks of `BLOCK` threads, so any nests can share a grid.

cells      A thread takes `unroll` vectors of `lanes` points.
transpose  A block takes a square of the last two axes, through shared memory.
rows       See `cuda_rows.py`.
product    See `cuda_product.py`.
attention  See `cuda_attention.py`.
cumulate   A `team` of threads goes along the last axis.
serial     A scatter: each thread goes through the last `inner` axes in order.
owners     A scatter whose destinations are dealt out among warps.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from ...dialects.index import Var
from ...dialects.simt import WARP
from ...dialects.target import Target
from ..nests import Addressed, Cumulate, Form, Nest, Store, contiguous_axis, volume
from ..rounding import ceil_div, power_at_least
from .cuda_attention import schedule_attention
from .cuda_product import schedule_product
from .cuda_rows import schedule_finish, schedule_rows
from .cuda_sizes import BLOCK, in_memory_order, lanes_for
from .splitting import Stages

AddressedT = TypeVar("AddressedT", bound=Addressed)

TRANSPOSE_TILE = 32
MAX_TRANSPOSED = 4
"""Loads, and as many stores, that go through shared memory."""
SMALL = 1024
"""Points so few that vectors would only make the code longer."""
IN_FLIGHT = 16
"""Bytes of each tensor that a thread should be loading at once."""
UPDATES_PER_OWNER = 16


def schedule(nest: Nest, form: Form, target: Target) -> Stages:
    if form.attention is not None:
        first, finishing = schedule_attention(nest, form.attention, target), []
    elif form.product is not None:
        first, finishing = schedule_product(nest, form.product, target)
    elif form.kind == "rows":
        first, finishing = schedule_rows(nest, form, target)
    elif nest.of_type(Cumulate):
        first, finishing = _cumulate(nest, form.row[0], target), []
    elif form.row:
        first, finishing = _scatter(nest, form.row, target), []
    else:
        first, finishing = _transpose(nest) or schedule_cells(nest), []
    last = [schedule_finish(each, target) for each in finishing]
    return [[first], last] if last else [[first]]


def schedule_cells(nest: Nest) -> Nest:
    axes, points = in_memory_order(nest.axes, nest), volume(nest.axes)
    lanes = unroll = 1
    if points >= SMALL:
        # What is left of a flat nest after its whole vectors is done point by point.
        lanes = lanes_for(nest, axes[-1], divides=len(axes) > 1)
        widest = max(node.dtype.bytes for node in (*nest.loads, *nest.stores))
        if points >= SMALL * BLOCK and len(nest.nodes) < 100:
            unroll = max(1, min(4, IN_FLIGHT // (lanes * widest)))
    blocks = ceil_div(points // lanes, BLOCK * unroll)
    return nest.scheduled(axes, "cells", lanes=lanes, unroll=unroll, blocks=blocks)


def crossing(accesses: Iterable[AddressedT], down: Var, across: Var) -> list[AddressedT]:
    """The accesses that are contiguous along `down`, and would not be along `across`."""
    return [
        each
        for each in accesses
        if not each.symbols
        and each.offset.stride(down) in (1, -1)
        and each.offset.stride(across) not in (0, 1, -1)
    ][:MAX_TRANSPOSED]


def _transpose(nest: Nest) -> Nest | None:
    if len(nest.axes) < 2 or volume(nest.axes) < SMALL:
        return None
    *outer, across = in_memory_order(nest.axes, nest)
    accesses = (*nest.loads, *nest.stores)
    down = max(outer, key=lambda axis: len(crossing(accesses, axis, across)))
    if not crossing(accesses, down, across) or min(down.extent, across.extent) < 8:
        return None
    outer.remove(down)
    tiles = ceil_div(down.extent, TRANSPOSE_TILE) * ceil_div(across.extent, TRANSPOSE_TILE)
    return nest.scheduled([*outer, down, across], "transpose", blocks=volume(outer) * tiles)


def _cumulate(nest: Nest, axis: Var, target: Target) -> Nest:
    free = in_memory_order((each for each in nest.axes if each != axis), nest)
    lines, along = volume(free), not free or contiguous_axis(nest) == axis
    # The order of the sums depends on the shape alone.
    is_long = axis.extent > 4 * BLOCK and lines < target.threads * WARP
    if along:
        team = BLOCK if is_long else min(WARP, power_at_least(axis.extent))
    else:
        team = BLOCK // min(WARP, power_at_least(lines)) if is_long else 1
    blocks = ceil_div(lines, BLOCK // team)
    numbers = {"inner": 1, "team": team, "along": int(along), "blocks": blocks}
    return nest.scheduled([*free, axis], "cumulate", **numbers)


def payload_of(store: Store, free: Sequence[Var]) -> list[Var]:
    """The free axes along which a scatter's updates move whole: its indices do not vary there."""
    indexed = {axis for symbol in store.symbols for axis in symbol.check.axes}
    return [a for a in free if a not in indexed and store.offset.stride(a) is not None]


def _scatter(nest: Nest, ordered: Sequence[Var], target: Target) -> Nest:
    free = in_memory_order((axis for axis in nest.axes if axis not in ordered), nest)
    axes, store = [*free, *ordered], nest.stores[0]
    payload = payload_of(store, free)
    lanes = lanes_for(nest, payload[-1]) if payload and payload[-1] == free[-1] else 1
    warps = volume(free) // volume(payload) * ceil_div(volume(payload), WARP * lanes)
    destinations = store.buffer.count // volume(free)
    room = target.threads * 2 * BLOCK // WARP * 2 // warps
    owners = min(volume(ordered) // UPDATES_PER_OWNER, destinations, room)
    if len(nest.stores) > 1 or not store.symbols or owners < 4:
        blocks = ceil_div(volume(free) // lanes, BLOCK)
        return nest.scheduled(axes, "serial", inner=len(ordered), lanes=lanes, blocks=blocks)
    owners -= 1 - owners % 2  # odd, so that indices with a stride of a power of two still spread
    blocks = ceil_div(warps * owners, BLOCK // WARP)
    numbers = {"inner": len(ordered), "lanes": lanes, "owners": owners, "blocks": blocks}
    return nest.scheduled(axes, "owners", **numbers)
