"""The rule for matmuls and convolutions on CUDA.

f16, bf16 and tf32 go to the tensor cores, with the block's warps `warps_across` wide; for the
other types that number is 0. `passes/lower_to_simt/product.py` says what the others mean.
"""

from __future__ import annotations

import math

from ...dialects.target import Target
from ..nests import Apply, Dot, Nest, Node, Product, volume
from ..rounding import ceil_div, power_at_least
from .cuda_sizes import VECTOR_BYTES
from .ordering import oriented
from .splitting import split

Shape = tuple[int, int]

TENSOR_TILES: dict[Shape, int] = {
    (128, 128): 4,
    (128, 64): 2,
    (64, 128): 4,
    (64, 64): 4,
    (64, 32): 2,
    (32, 64): 4,
    (16, 128): 8,
}
"""With the width of the grid of warps."""
PLAIN_TILES: list[Shape] = [
    *((128, 128), (128, 64), (64, 128), (64, 64)),
    *((64, 32), (32, 64), (32, 32), (64, 16), (16, 64), (16, 16)),
]
TILE_ROW_BYTES = 64
MIN_SHARE = 512
MAX_SHARE = 1 << 16
"""A longer sum in one register would lose accuracy."""
LARGE = 768 * 768
"""Results from which a tile of 128 x 64 is worth some idle multiprocessors."""


def schedule_product(nest: Nest, product: Product, target: Target) -> tuple[Nest, list[Nest]]:
    """The scheduled nest, and those that finish it if K is cut into shares."""
    (dot,) = product.dots
    dtype = dot.args[0].dtype
    nest, swap = oriented(nest, product)
    inner = [axis for axis in nest.axes if axis in (*product.left, *product.right)][-1]
    height, width = map(volume, (product.left, product.right)[:: -1 if swap else 1])
    count, length = volume(product.batch), volume(dot.over)

    shares = _shares(count, height, width, length, target)
    tensor = dtype.bytes == 2 or dot.tf32
    tiles = [*TENSOR_TILES] if tensor else PLAIN_TILES
    if dtype.bytes == 8:
        tiles = [tile for tile in tiles if max(tile) <= 64]
    elif height * width >= LARGE and min(height, width) >= 128:
        tiles = tiles[:2]

    # A thread with one row or column reads more than it multiplies.
    tiles = [t for t in tiles if t[0] >= min(height, 32) and t[1] >= min(width, 32)] or tiles

    def blocks(tile: Shape) -> int:
        return count * shares * ceil_div(height, tile[0]) * ceil_div(width, tile[1])

    def cycles(tile: Shape) -> int:
        """For one step of K: the multiplications, and the reads that feed them."""
        each = tile[0] * tile[1] + (128 if tensor else 16) * sum(tile)
        return ceil_div(blocks(tile), target.threads) * each

    tile = min(tiles, key=cycles)
    depth = TILE_ROW_BYTES // dtype.bytes
    if shares == 1:  # a small tile does little between barriers unless it is deep
        depth = max(depth, min(depth * 128 // max(*tile, 32), power_at_least(length // 4)))
    steps = ceil_div(ceil_div(length, shares), depth)
    finishing: list[Nest] = []
    if shares > 1:
        nest, finishing = split(nest, product.dots, shares)
    most = VECTOR_BYTES // first_rounding(nest).dtype.bytes
    widest = max(store.dtype.bytes for store in nest.stores)
    numbers = {
        "swap": int(swap),
        "rows": tile[0],
        "columns": tile[1],
        "depth": depth,
        "stages": min(4 if tensor else 3, power_at_least(steps)),
        "warps_across": TENSOR_TILES[tile] if tensor else 0,
        "lanes": min(most, math.gcd(inner.extent, VECTOR_BYTES // widest)),
        "blocks": blocks(tile),
    }
    return nest.scheduled(nest.axes, "product", **numbers), finishing


def _shares(count: int, height: int, width: int, length: int, target: Target) -> int:
    """K is cut where it is long beside a small result, as in the gradient of a weight.

    That depends on the shape alone, so that a recomputed product has the same bits.
    """
    tiles = count * ceil_div(height, 128) * ceil_div(width, 128)
    is_long = length > 4 * max(height, width) and length >= 4 * MIN_SHARE
    wanted = min(target.threads // tiles, length // MIN_SHARE) if is_long else 1
    return max(wanted, ceil_div(length, MAX_SHARE))


def first_rounding(nest: Nest) -> Node:
    """The cast of the nest's dot to a 16-bit float if nothing else uses it; or else the dot."""
    (dot,) = nest.of_type(Dot)
    user, *others = (node for node in nest.nodes if dot in node.args)
    is_cast = isinstance(user, Apply) and user.op.MNEMONIC == "cast"
    return user if is_cast and user.dtype.accumulator is dot.dtype and not others else dot
