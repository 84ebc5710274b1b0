"""The rule for matmuls and convolutions on CUDA.

f16, bf16 and tf32 go to the tensor cores, with the block's warps `warps_across` wide; for the
other types that number is 0. On Hopper, large 16-bit products go to warpgroups instead.
`passes/lower_to_simt/product.py` says what the others mean.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ...dialects.target import Target
from ...dialects.types import DType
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
GROUP_TILES: list[Shape] = [(128, 256), (128, 128), (128, 64)]
GROUP_RESULTS = 64 * 128 * 64
"""Results from which the large tiles of warpgroups keep enough multiprocessors busy."""
GROUP_DEPTH = 64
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

    tensor = dtype.bytes == 2 or dot.tf32
    shares = _shares(count, height, width, length, tensor, target)
    sizes = _Sizes(count * shares, height, width, ceil_div(length, shares))
    finishing: list[Nest] = []
    if shares > 1:
        nest, finishing = split(nest, product.dots, shares)
    # Which instructions make the sums depends on the shape alone, as their order does.
    is_large = min(height, width, 2 * sizes.length) >= 128 and sizes.results >= GROUP_RESULTS
    if target.has_warpgroups and dtype.bytes == 2 and is_large:
        strategy, numbers = "group_product", _for_warpgroups(sizes, target)
    else:
        strategy, numbers = "product", _for_warps(sizes, dtype, tensor, shares > 1, target)
    most = VECTOR_BYTES // first_rounding(nest).dtype.bytes
    widest = max(store.dtype.bytes for store in nest.stores)
    numbers["lanes"] = min(most, math.gcd(inner.extent, VECTOR_BYTES // widest))
    numbers["blocks"] = sizes.blocks((numbers["rows"], numbers["columns"]))
    return nest.scheduled(nest.axes, strategy, swap=int(swap), **numbers), finishing


class _Sizes(NamedTuple):
    """Of the products that blocks compute, in which each share of K counts as one."""

    products: int
    height: int
    width: int
    length: int

    @property
    def results(self) -> int:
        return self.products * self.height * self.width

    def blocks(self, tile: Shape) -> int:
        return self.products * ceil_div(self.height, tile[0]) * ceil_div(self.width, tile[1])

    def best(self, tiles: Iterable[Shape], reading: int, target: Target) -> Shape:
        """By the multiplications in one step of K, and the reads that feed them."""
        rounds = lambda tile: ceil_div(self.blocks(tile), target.threads)
        return min(tiles, key=lambda tile: rounds(tile) * (math.prod(tile) + reading * sum(tile)))


def _for_warps(
    sizes: _Sizes, dtype: DType, tensor: bool, is_cut: bool, target: Target
) -> dict[str, int]:
    _, height, width, length = sizes
    tiles = [*TENSOR_TILES] if tensor else PLAIN_TILES
    if dtype.bytes == 8:
        tiles = [tile for tile in tiles if max(tile) <= 64]
    elif height * width >= LARGE and min(height, width) >= 128:
        tiles = tiles[:2]
    # A thread with one row or column reads more than it multiplies.
    tiles = [t for t in tiles if t[0] >= min(height, 32) and t[1] >= min(width, 32)] or tiles
    tile = sizes.best(tiles, 128 if tensor else 16, target)
    depth = TILE_ROW_BYTES // dtype.bytes
    if not is_cut:  # a small tile does little between barriers unless it is deep
        depth = max(depth, min(depth * 128 // max(*tile, 32), power_at_least(length // 4)))
    return {
        "rows": tile[0],
        "columns": tile[1],
        "depth": depth,
        "stages": min(4 if tensor else 3, power_at_least(ceil_div(length, depth))),
        "warps_across": TENSOR_TILES[tile] if tensor else 0,
    }


def _for_warpgroups(sizes: _Sizes, target: Target) -> dict[str, int]:
    """Two blocks on a multiprocessor fill each other's waits. One alone needs products to lag."""
    tile = sizes.best(GROUP_TILES, 128, target)
    is_alone = tile[1] > 128 or sizes.blocks(tile) <= target.threads
    room = target.shared_bytes // (1 if is_alone else 2)
    stages = min(room // (2 * GROUP_DEPTH * sum(tile)), 6)
    numbers = {"rows": tile[0], "columns": tile[1], "depth": GROUP_DEPTH}
    return numbers | {"stages": stages, "lag": int(stages > 3)}


def _shares(count: int, height: int, width: int, length: int, tensor: bool, target: Target) -> int:
    """K is cut where it is long beside a small result, as in the gradient of a weight.

    That depends on the shape alone, so that a recomputed product has the same bits.
    """
    tiles, least = count * ceil_div(height, 128) * ceil_div(width, 128), ceil_div(length, MAX_SHARE)
    if length <= 4 * max(height, width) or length < 4 * MIN_SHARE:
        return least

    def cost(shares: int) -> float:
        """In steps of K. The last round of blocks may be partly idle, and shares are stored."""
        rounds = ceil_div(tiles * shares, target.threads)
        stored = tiles * shares / target.threads * (800 if tensor else 80)
        return rounds * length / shares + stored * (shares > 1)

    most = min(length // MIN_SHARE, max(8, target.threads // tiles))
    return min(range(least, max(least, most) + 1), key=cost)


def first_rounding(nest: Nest) -> Node:
    """The cast of the nest's dot to a 16-bit float if nothing else uses it; or else the dot."""
    (dot,) = nest.of_type(Dot)
    user, *others = (node for node in nest.nodes if dot in node.args)
    is_cast = isinstance(user, Apply) and user.op.MNEMONIC == "cast"
    return user if is_cast and user.dtype.accumulator is dot.dtype and not others else dot
