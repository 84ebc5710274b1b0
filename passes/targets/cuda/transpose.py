"""The `transpose` strategy: a coalesced transpose through padded shared memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from xdsl.ir import SSAValue

from ....dialects.base import require
from ....dialects.index import Index, Var
from ....dialects.target import Target
from ....dialects.types import DType
from ...lowering.points import Point
from ...nests import Addressed, Form, Nest, extent_of, volume
from ...rounding import ceil_div
from ..ordering import spread
from ..strategy import Choice
from .base import CudaStrategy, require_elementwise
from .sizing import in_memory_order
from .threads import Threads, at_position

SIDE = 32
"""Of a square: one warp covers a row of it."""
MAX_TRANSPOSED = 4
"""Loads, and as many stores, that go through shared memory. Each needs a square of its own."""
MIN_POINTS = 1024
"""A smaller nest does not fill one square, and is not worth the barriers."""
MIN_EXTENT = 8
"""Along a shorter axis, most of a square's threads would be idle."""

AddressedT = TypeVar("AddressedT", bound=Addressed)


@dataclass(frozen=True)
class Transpose(CudaStrategy):
    """A block takes a square of 32 x 32 of the last two axes, with its threads along the last one.

    The accesses that are contiguous along the other go through shared memory, where the threads
    can change sides. So every access to global memory is coalesced.
    """

    name = "transpose"
    example = "f32[512, 256].T + f32[256, 512]"
    takes_varying_sizes = True

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For elementwise work whose accesses are contiguous along two different axes."""
        if nest.foldings or form.row:
            return None
        if len(nest.axes) < 2 or volume(nest.axes) < MIN_POINTS:
            return None
        *outer, across = in_memory_order(nest.axes, nest)
        accesses = (*nest.loads, *nest.stores)
        down = max(outer, key=lambda axis: len(_crossing(accesses, axis, across)))
        shorter = min(volume([down]), volume([across]))
        if not _crossing(accesses, down, across) or shorter < MIN_EXTENT:
            return None
        outer.remove(down)
        return Choice([cls().apply(nest, [*outer, down, across])])

    def verify(self, nest: Nest, target: Target) -> None:
        require_elementwise(nest)
        require(len(nest.axes) >= 2, "it needs two axes")

    def grid(self, nest: Nest) -> int:
        *outer, down, across = nest.axes
        return extent_of(outer) * ceil_div(down.extent, SIDE) * ceil_div(across.extent, SIDE)

    def lower(self, code: Threads, start: Point, nest: Nest, block: Index) -> None:
        *outer, down, across = nest.axes
        side, lines = SIDE, code.size // SIDE
        rows, columns = (ceil_div(axis.extent, side) for axis in (down, across))
        corner = block // columns % rows * side, block % columns * side
        start = start.at(spread(outer, block // (rows * columns)))
        loads = _crossing(nest.loads, down, across)
        stores = _crossing(nest.stores, down, across)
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
            point.known |= {
                node: code.load(tiles[node], place(node.dtype, *cell)) for node in loads
            }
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


def _crossing(accesses: Iterable[AddressedT], down: Var, across: Var) -> list[AddressedT]:
    """The accesses that are contiguous along `down`, and would not be along `across`."""
    return [
        each
        for each in accesses
        if not each.symbols
        and each.offset.stride(down) in (1, -1)
        and each.offset.stride(across) not in (0, 1, -1)
    ][:MAX_TRANSPOSED]
