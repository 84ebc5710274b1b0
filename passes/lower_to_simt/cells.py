"""The strategies for nests whose points are independent."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...dialects.index import Index, Var
from ...dialects.types import DType
from ..lowering.points import Point
from ..nests import Nest, volume
from ..nests.matrices import spread
from ..rounding import ceil_div
from ..schedule.cuda import TRANSPOSE_TILE, crossing
from .threads import Threads


def at_position(point: Point, axes: Sequence[Var], position: Index) -> Point:
    """The point at a row-major position along `axes`, masked off if that is past their end."""
    return point.at(spread(axes, position), point.code.below(position, volume(axes)))


def lower_cells(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    """A thread takes `unroll` vectors, a block's width apart, and loads all before it stores."""
    assert nest.schedule is not None
    lanes, unroll = nest.schedule["lanes"], nest.schedule["unroll"]
    vectors, rest = divmod(volume(nest.axes), lanes)
    numbers = [(block * unroll + n) * code.size + code.thread for n in range(unroll)]
    with code.when(code.below(numbers[0], vectors)):
        start = start.at({})
        start.hoist(nest.stores)
        points = [
            start.at(
                spread(nest.axes, number * lanes + code.lane(lanes)),
                code.below(number, vectors) if n else None,
            )
            for n, number in enumerate(numbers)
        ]
        for point in points if unroll > 1 else ():
            point.values(nest.loads)
        for point in points:
            point.store(nest.stores)
    if rest:
        with code.when(code.below(block * code.size + code.thread, rest)):
            last = vectors * lanes + code.within(code.thread, rest)
            Point(code, start.memory).at(spread(nest.axes, last)).store(nest.stores)


def lower_transpose(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    """A block takes a square of the last two axes, with its threads along the last one.

    The accesses that are contiguous along the other go through shared memory, where the threads
    can change sides. So every access to global memory is coalesced.
    """
    *outer, down, across = nest.axes
    side, lines = TRANSPOSE_TILE, code.size // TRANSPOSE_TILE
    rows, columns = (ceil_div(axis.extent, side) for axis in (down, across))
    corner = block // columns % rows * side, block % columns * side
    start = start.at(spread(outer, block // (rows * columns)))
    loads = crossing(nest.loads, down, across)
    stores = crossing(nest.stores, down, across)
    direct = [store for store in nest.stores if store not in stores]

    def pitch(dtype: DType) -> int:
        """One bank more than a row, so that a column lies in different banks."""
        return side + max(1, 4 // dtype.bytes)

    def at(row: Index, column: Index) -> Point:
        first = at_position(start, [down], corner[0] + row)
        return at_position(first, [across], corner[1] + column)

    def place(dtype: DType, row: Index, column: Index) -> Index:
        return row * pitch(dtype) + column

    tiles: dict[object, SSAValue] = {
        node: code.shared(side * pitch(node.dtype), node.dtype) for node in (*loads, *stores)
    }
    fast, slow = code.thread % side, code.thread // side
    if loads:
        with code.unrolled(side // lines) as step:
            cell = fast, step * lines + slow
            for node, value in zip(loads, at(*cell).values(loads), strict=True):
                code.store(value, tiles[node], place(node.dtype, *cell))
        code.barrier()
    with code.loop(side // lines) as loop:
        point = at(*(cell := (loop.index * lines + slow, fast)))
        point.known |= {node: code.load(tiles[node], place(node.dtype, *cell)) for node in loads}
        for store in stores:
            code.store(point.value(store.value), tiles[store], place(store.dtype, *cell))
        point.store(direct)
    if stores:
        code.barrier()
        with code.unrolled(side // lines) as step:
            point = at(*(cell := (fast, step * lines + slow)))
            for store in stores:
                point.known[store.value] = code.load(tiles[store], place(store.dtype, *cell))
            point.store(stores)
