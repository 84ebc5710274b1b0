"""The `squares` strategy: elementwise work with some loads that run along the other axis.

Those are read a square at a time and transposed in registers. All else goes row by row.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from ...dialects.index import Guard, Index
from ..lowering.points import Point
from ..nests import Nest, Node, crossing_loads, volume
from ..nests.matrices import spread
from ..rounding import ceil_div
from .loops import dealt
from .tiles import Packer, Span


def lower_squares(start: Point, nest: Nest, task: Index) -> None:
    assert nest.schedule is not None
    code, lanes, side = start.code, nest.schedule["lanes"], nest.schedule["side"]
    *outer, down, along = nest.axes
    blocks = ceil_div(down.extent, side), ceil_div(along.extent, side)
    held = {load: code.local(side * side, load.dtype) for load in crossing_loads(nest, down, along)}
    start.hoist(nest.stores)
    with dealt(code, volume(outer) * blocks[0] * blocks[1], task, nest.schedule["tasks"]) as unit:
        point = start.at(spread(outer, unit // (blocks[0] * blocks[1])))
        top, left = unit // blocks[1] % blocks[0] * side, unit % blocks[1] * side
        rows = Span([down], top, code.minimum(side, down.extent - top))
        columns = Span([along], left, code.minimum(side, along.extent - left))
        for load, memory in held.items():

            def put(row: Index, column: Index, vector: SSAValue, memory: SSAValue = memory) -> None:
                code.store(vector, memory, row * side + column)

            Packer(point, load, lanes).copy(rows, columns, put)
        with code.loop(rows.count) as row:
            point = point.at({down: top + row.index})
            point.hoist(nest.stores)
            with code.loop(columns.count, step=lanes) as column:
                position = left + column.index + code.lane(lanes)
                mask = code.holds(
                    [Guard(0, position, along.extent)] if along.extent % lanes else []
                )
                at = row.index * side + column.index
                known: dict[Node, SSAValue] = {x: code.load(held[x], at, lanes) for x in held}
                point.at({along: position}, mask, known).store(nest.stores)
