"""The `product` strategy: a block computes `rows` x `columns` results of a matmul or convolution.

It goes along K in tiles of `depth`, which pass through `stages` buffers in shared memory. Then the
sums change threads through that same memory, so that the epilogue reads and writes whole vectors.
"""

from __future__ import annotations

import math

from ...dialects.index import Index
from ..lowering.points import Point
from ..nests import Nest, form_of, volume
from ..nests.matrices import Matrices, spread
from ..rounding import ceil_div
from ..schedule.cuda_product import first_rounding
from .engines import Engine, Multipliers, TensorCores
from .threads import Threads
from .tiles import Feed, Matrix, pipeline

BAND = 8
"""Blocks go down this many tiles before they go across, so that those running share L2's lines."""


def lower_product(code: Threads, start: Point, nest: Nest, block: Index) -> None:
    form, schedule = form_of(nest), nest.schedule
    assert schedule is not None and not isinstance(form, str) and form.product is not None
    matrices = Matrices.of(nest, form.product, bool(schedule["swap"]))
    shape, depth, stages = (
        (schedule["rows"], schedule["columns"]),
        schedule["depth"],
        schedule["stages"],
    )
    engine: Engine
    if schedule["warps_across"]:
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
        pipeline(code, steps, stages, sources, multiply)
    code.barrier()

    result = first_rounding(nest)
    tile = engine.result_tile(result.dtype)
    engine.spill(sums, tile)
    code.barrier()
    lanes = schedule["lanes"]
    with code.loop(tile.steps(lanes), unroll=1) as loop:
        row, column, mask = tile.walk(lanes, loop.index)
        top, left = corner[0] + row, corner[1] + column
        inside = code.both(code.below(top, matrices.height), code.below(left, matrices.width))
        with code.when(code.both(mask, inside)):
            place = spread(matrices.rows, top) | spread(matrices.columns, left + code.lane(lanes))
            known = {result: code.load(tile.memory, tile.at(row, column), lanes)}
            start.at(place, known=known).store(nest.stores)
