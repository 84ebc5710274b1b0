"""The code of one block of a matmul: find its tile, run the main loop along K, do the epilogue."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from .....dialects.index import Index
from ....lowering.points import Point
from ....nests import Load, ancestors, volume
from ....rounding import ceil_div
from ...matrices import Matrices
from ...ordering import spread
from .choice import Shape, epilogue_input
from .engines import Engine
from .pipeline import Matrix, TileLoader, pipeline

BAND = 8
"""Block swizzling: blocks go down this many tiles before across, to share lines of L2."""
IN_FLIGHT = 4
"""Vectors of an epilogue whose operands a thread loads before it uses any, to hide the latency."""
FEW_LOADS = 2
"""With more operands than this, half as many vectors are in flight, to save registers."""

Corner = tuple[Index, Index]
"""The first row and column of a block's tile."""


def tiles_of(matrices: Matrices, shape: Shape) -> tuple[int, int, int]:
    """The tiles down and across one product, and the height of a band.

    Where M varies, the last band may reach past it. The blocks down there have nothing to do.
    """
    real, band = matrices.real, math.gcd(ceil_div(matrices.height, shape[0]), BAND)
    down = ceil_div(real.height, shape[0] * band) * band
    return down, ceil_div(real.width, shape[1]), band


def locate(
    start: Point, matrices: Matrices, shape: Shape, block: Index
) -> tuple[Point, Corner, Index]:
    """A block's point of the batch, the corner of its tile, and its share of K."""
    down, across, band = tiles_of(matrices, shape)
    number, tile = block // (down * across), block % (down * across)
    corner = (
        (tile // (band * across) * band + tile % band) * shape[0],
        tile // band % across * shape[1],
    )
    share = number % matrices.shares
    start = start.at(spread(matrices.batch, number // matrices.shares))
    if axis := matrices.nest.share:
        start = start.at({axis: share})
    return start, corner, share


def main_loop(
    engine: Engine,
    start: Point,
    matrices: Matrices,
    corner: Corner,
    share: Index,
    depth: int,
    stages: int,
    lag: int | None,
) -> SSAValue:
    """Multiplies along one share of K, and gives each thread's sums.

    `lag` is how many steps of an asynchronous engine stay in flight, and None for other engines.
    """
    code = engine.code
    sums, steps = engine.zeros(), ceil_div(matrices.real.length, depth)
    with code.shared_scope():
        operands = (
            Matrix(matrices.left, matrices.rows, matrices.summed),
            Matrix(matrices.rights[0], matrices.columns, matrices.summed),
        )
        loaders = [
            TileLoader(start, matrix, engine.operand(side, depth, matrix.is_column_major, stages))
            for side, matrix in enumerate(operands)
        ]

        def multiply(_: Index, stage: Index) -> None:
            left, right = (loader.tile.in_stage(stage) for loader in loaders)
            engine.multiply(sums, left, right, min(depth, volume(matrices.summed)))

        sources = [
            (loader, lambda step, top=top: (top, (share * steps + step) * depth))
            for loader, top in zip(loaders, corner)
        ]
        if lag is not None:
            pipeline(code, steps, stages, sources, multiply, lambda *_: engine.wait(sums, lag), lag)
        else:
            pipeline(code, steps, stages, sources, multiply)
    engine.wait(sums)
    code.barrier()
    return sums


def epilogue(
    engine: Engine, start: Point, matrices: Matrices, corner: Corner, sums: SSAValue, lanes: int
) -> None:
    """The sums change threads through shared memory, to make whole, coalesced vectors."""
    code, nest, real = engine.code, matrices.nest, matrices.real
    result = epilogue_input(nest)
    tile = engine.result_tile(result.dtype)
    engine.spill(sums, tile)
    code.barrier()
    loads = [node for node in ancestors(nest.stores, {result}) if isinstance(node, Load)]
    loads = [load for load in loads if result not in ancestors([load])]
    in_flight = IN_FLIGHT if len(loads) <= FEW_LOADS else IN_FLIGHT // 2
    together = min(tile.steps(lanes), in_flight) if loads else 1
    with code.loop(tile.steps(lanes) // together, unroll=1 if loads else 2) as loop:
        cells = [tile.walk(lanes, loop.index * together + n) for n in range(together)]
        points: list[Point] = []
        for row, column, mask in cells:
            top, left = corner[0] + row, corner[1] + column
            inside = code.both(code.below(top, real.height), code.below(left, real.width))
            place = spread(matrices.rows, top) | spread(matrices.columns, left + code.lane(lanes))
            points.append(start.at(place, code.both(mask, inside)))
            points[-1].values(loads)
        for point, (row, column, mask) in zip(points, cells):
            point.known[result] = code.load(tile.memory, tile.at(row, column), lanes, mask)
            point.store(nest.stores)
