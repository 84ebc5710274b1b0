"""The `product` strategy: a block computes `rows` x `columns` results of a matmul or convolution.

It goes along K in tiles of `depth`, which pass through `stages` buffers in shared memory. Then the
sums change threads through that same memory, so that the epilogue reads and writes whole vectors.

`group_product` is the same on Hopper's warpgroups, whose products may `lag` a step behind the loop.
"""

from __future__ import annotations

import math

from ...dialects.index import Index
from ..lowering.points import Point
from ..nests import Load, Nest, ancestors, volume
from ..nests.matrices import Matrices, spread
from ..rounding import ceil_div
from ..schedule.cuda_product import first_rounding
from .engines import Engine, Multipliers, TensorCores, Warpgroups
from .threads import Threads
from .tiles import Feed, Matrix, pipeline

BAND = 8
"""Blocks go down this many tiles before they go across, so that those running share L2's lines."""
IN_FLIGHT = 4
"""Vectors of an epilogue whose operands a thread loads before it uses any."""


def lower_product(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    schedule = nest.schedule
    assert schedule is not None
    matrices = Matrices.of(nest, bool(schedule["swap"]))
    shape, depth, stages = (
        (schedule["rows"], schedule["columns"]),
        schedule["depth"],
        schedule["stages"],
    )
    engine: Engine
    is_grouped = schedule.strategy == "group_product"
    if is_grouped:
        engine, code.resident = Warpgroups(code, shape, matrices.left.dtype), 2
    elif schedule["warps_across"]:
        engine = TensorCores(code, shape, matrices.left.dtype, schedule["warps_across"])
    else:
        engine = Multipliers(code, shape, matrices.left.dtype)

    down, across = ceil_div(matrices.height, shape[0]), ceil_div(matrices.width, shape[1])
    number, tile, band = block // (down * across), block % (down * across), math.gcd(down, BAND)
    corner = (
        (tile // (band * across) * band + tile % band) * shape[0],
        tile // band % across * shape[1],
    )
    share = number % matrices.shares
    start = start.at(spread(matrices.batch, number // matrices.shares))
    if nest.share:
        start = start.at({nest.share: share})

    sums, steps = engine.zeros(), ceil_div(matrices.length, depth)
    with code.shared_scope():
        operands = (
            Matrix(matrices.left, matrices.rows, matrices.summed),
            Matrix(matrices.rights[0], matrices.columns, matrices.summed),
        )
        feeds = [
            Feed(start, matrix, engine.operand(side, depth, matrix.is_column_major, stages))
            for side, matrix in enumerate(operands)
        ]

        def multiply(_: Index, stage: Index) -> None:
            left, right = (feed.tile.in_stage(stage) for feed in feeds)
            engine.multiply(sums, left, right, min(depth, volume(matrices.summed)))

        sources = [
            (feed, lambda step, top=top: (top, (share * steps + step) * depth))
            for feed, top in zip(feeds, corner)
        ]
        if is_grouped:
            lag = schedule["lag"]
            pipeline(code, steps, stages, sources, multiply, lambda *_: engine.wait(sums, lag), lag)
        else:
            pipeline(code, steps, stages, sources, multiply)
    engine.wait(sums)
    code.barrier()

    result = first_rounding(nest)
    tile = engine.result_tile(result.dtype)
    engine.spill(sums, tile)
    code.barrier()
    lanes = schedule["lanes"]
    loads = [node for node in ancestors(nest.stores, {result}) if isinstance(node, Load)]
    loads = [load for load in loads if result not in ancestors([load])]
    together = min(tile.steps(lanes), IN_FLIGHT if len(loads) <= 2 else 2) if loads else 1
    with code.loop(tile.steps(lanes) // together, unroll=1 if loads else 2) as loop:
        cells = [tile.walk(lanes, loop.index * together + n) for n in range(together)]
        points: list[Point] = []
        for row, column, mask in cells:
            top, left = corner[0] + row, corner[1] + column
            inside = code.both(code.below(top, matrices.height), code.below(left, matrices.width))
            place = spread(matrices.rows, top) | spread(matrices.columns, left + code.lane(lanes))
            points.append(start.at(place, code.both(mask, inside)))
            points[-1].values(loads)
        for point, (row, column, mask) in zip(points, cells):
            point.known[result] = code.load(tile.memory, tile.at(row, column), lanes, mask)
            point.store(nest.stores)
