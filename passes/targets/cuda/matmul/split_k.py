"""Split-K: where a result has too few tiles to fill the GPU, blocks divide K among themselves.

Each stores its partial sums, and a second launch adds them in order and does the epilogue. The
rewrite itself is `targets/splitting.py`.
"""

from __future__ import annotations

from .....dialects.target import Target
from ....rounding import ceil_div

MIN_SHARE = 512
"""The shortest share that pays for filling the pipeline and storing a tile."""
MAX_SHARE = 1 << 16
"""A longer sum in one register would lose accuracy."""
LONG = 4
"""For speed, K is split only if it is this many times M, N and `MIN_SHARE`."""
TILE_SIDE = 128
"""The tile that the estimate assumes, since the real one is picked afterwards."""
STORE_STEPS, TENSOR_STORE_STEPS = 80, 800
"""What storing and adding a tile of partial sums costs, in steps of one along K: an estimate.
Tensor cores take ten times as many steps in that time.
"""
SHARES_TRIED = 8
"""Even where the tiles fill the GPU, a few shares may fill its last wave better."""


def choose_shares(
    count: int, height: int, width: int, length: int, tensor: bool, target: Target
) -> int:
    """The shares of K for `count` products, on the `tensor` cores or not. 1 means no split.

    On one target it depends on the shape alone, so that a recomputed product has the same bits.
    """
    tiles = count * ceil_div(height, TILE_SIDE) * ceil_div(width, TILE_SIDE)
    least = ceil_div(length, MAX_SHARE)
    if length <= LONG * max(height, width) or length < LONG * MIN_SHARE:
        return least

    def cost(shares: int) -> float:
        """In steps along K. The last wave of blocks takes its full time, even if partly idle."""
        waves = ceil_div(tiles * shares, target.multiprocessors)
        stored = (
            tiles
            * shares
            / target.multiprocessors
            * (TENSOR_STORE_STEPS if tensor else STORE_STEPS)
        )
        return waves * length / shares + stored * (shares > 1)

    most = min(length // MIN_SHARE, max(SHARES_TRIED, target.multiprocessors // tiles))
    return min(range(least, max(least, most) + 1), key=cost)
