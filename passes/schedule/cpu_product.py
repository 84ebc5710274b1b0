"""The CPU's rule for matmuls and convolutions.

The result is seen as `batch` matrices of M x N, where N holds the result's contiguous axis (with
`swap`, that is the left operand's side). A task computes a block of `rows` x `columns`, in steps
of `depth` along K, by register tiles of `tile_rows` x `tile_vectors`. A tile of several dots may
take several `rounds` of the registers, which sum `terms` products before those are added to the
earlier ones. For each step, the task packs the right operand into panels as wide as a tile, unless
that is so already. It packs the left operand a `strip` at a time, unless its rows can be read where
they are. With `copies_left` the first tile of each row of tiles reads them there, and leaves a
compact copy for the others. Blocks next to each other in a thread share their rows with `by_rows`,
and otherwise their panels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...dialects.target import Target
from ..nests import Buffer, Nest, Product, volume
from ..nests.matrices import Matrices
from ..nests.product_blocks import Tiling
from ..rounding import ceil_div, round_up
from .cpu_sizes import lanes_for
from .ordering import oriented
from .splitting import split

MAX_TERMS = 512
"""The longest K that is summed in registers alone."""
MAX_DEPTH = 1280
"""The longest K that is taken in one step, if the left operand's rows run along it."""
OWN_CACHE = 1 << 20
STRIP = 144
"""Rows that are packed at once. A transposed operand is read in runs of this length."""
SHORT_STRIP = 48
"""Rows that are prefetched at once, of a transposed operand that is read where it is."""
REREADS = 8
"""Tiles across a block, from which it pays to copy rows that take a cache line for each k."""
TASK_CYCLES = 1500
"""The cost of handing out a task."""
MIN_SHARE = 512


class _Room(NamedTuple):
    """The length of a step, and the bytes of L2 for the packed right operand and the sums."""

    depth: int
    panels: int
    sums: int


_ROOM = _Room(256, 256 << 10, 530 << 10)


def _room(length: int, packs_left: bool, target: Target) -> _Room:
    """Before a slow L3, blocks are smaller, so that what they prefetch stays in L2 as well."""
    if not target.slow_l3 or length <= MAX_TERMS:
        return _ROOM
    return _Room(128, 128 << 10, 530 << 10) if packs_left else _Room(128, 64 << 10, 265 << 10)


def schedule_product(nest: Nest, product: Product, target: Target) -> tuple[Nest, list[Nest]]:
    """The scheduled nest, and those that finish it if K is cut into shares."""
    finishing: list[Nest] = []
    dot = product.dots[0]
    results = volume(nest.axes) // volume(dot.over)
    # Too few tiles for the threads, but a long K: as in the weight gradient of a small layer.
    shares = min(target.threads * 64 * 64 // results, volume(dot.over) // MIN_SHARE, target.threads)
    nest, swap = oriented(nest, product)
    if shares > 1:
        nest, finishing = split(nest, product.dots, shares)
    matrices = Matrices.of(nest, swap)
    tiling = choose_tiling(matrices, target)
    size = tiling.scratch_layout(matrices)[-1]
    scratch = Buffer(size * target.threads, dot.dtype) if size else None
    return replace(nest, scratch=scratch).scheduled(nest.axes, "product", **vars(tiling)), finishing


def choose_tile(matrices: Matrices, target: Target) -> tuple[int, int, int, int]:
    """Lanes; and the rows, vectors and rounds of the tile that wastes the least."""
    axes = (*matrices.rows, *matrices.columns, *matrices.summed)
    lanes = min(lanes_for(matrices.nest, axis, target) for axis in axes)
    dots, height, width = len(matrices.rights), matrices.height, matrices.width

    def cost(tile: tuple[int, int, int]) -> float:
        rows, vectors, rounds = tile
        covered = ceil_div(height, rows) * ceil_div(width, vectors // dots * lanes) * rounds
        vectors = ceil_div(vectors, rounds)
        # Each cycle takes two FMAs and two loads, and an FMA's result is ready after four.
        # So eight sums would just do, but then every late load holds them all up.
        busy = rows * vectors + 0.2 * rows + 0.8 * vectors
        return covered * max(busy, 1.5 * (rows + vectors), 12)

    tiles = [
        (rows, vectors, rounds)
        for vectors in range(dots, max(dots, 6) + 1, dots)
        for rounds in range(1, dots + 1)
        for rows in range(1, min(height, 8) + 1)
        if (rows + 1) * ceil_div(vectors, rounds) + 1 <= target.registers
    ]
    return lanes, *min(tiles, key=cost)


def choose_tiling(matrices: Matrices, target: Target) -> Tiling:
    lanes, tile_rows, tile_vectors, rounds = choose_tile(matrices, target)
    panel = tile_vectors // len(matrices.rights) * lanes
    packs_left = not matrices.has_plain_rows
    is_strided = not packs_left and matrices.stride(matrices.left, matrices.summed) != 1
    if is_strided and target.slow_l3 and matrices.width > panel:
        # Lines that are whole pages apart share a few sets of L2, and push each other out of it.
        packs_left, is_strided = True, False
    packs_right = not matrices.has_panels(panel)
    # The order of a sum depends on K alone, so that a recomputed product has the same bits.
    length = depth = terms = matrices.length
    room = _room(length, packs_left, target)
    if length > MAX_TERMS:
        depth = terms = round_up(ceil_div(length, ceil_div(length, room.depth)), 16)
    if length <= MAX_DEPTH and packs_right and not (packs_left or is_strided):
        depth, room = length, _ROOM
    each = len(matrices.rights) * matrices.dtype.bytes
    best = min(
        (
            _Blocks(rows, columns, matrices)
            for columns in _sizes(matrices.width, panel)
            if columns == panel or columns * depth * each <= room.panels
            for rows in _sizes(matrices.height, tile_rows)
            if rows == tile_rows or depth == length or rows * columns * each <= room.sums
        ),
        key=lambda blocks: blocks.cycles(lanes, packs_left, packs_right, target.threads),
    )
    by_rows = ceil_div(matrices.height, best.rows) >= ceil_div(matrices.width, best.columns)
    if not packs_right and best.tasks > 1 and _splits_by_rows(matrices, tile_rows, target.threads):
        best, by_rows = _Blocks(matrices.height // target.threads, panel, matrices), True
    strip = tile_rows
    if packs_left or is_strided:
        strip = round_up(STRIP if packs_left else SHORT_STRIP, math.lcm(tile_rows, lanes))
    return Tiling(
        int(matrices.swapped),
        lanes,
        tile_rows,
        tile_vectors,
        rounds,
        best.rows,
        best.columns,
        min(best.rows, strip),
        depth,
        terms,
        int(packs_left),
        int(packs_right),
        int(is_strided and best.columns >= REREADS * panel),
        int(by_rows),
        best.tasks,
    )


def _splits_by_rows(matrices: Matrices, tile_rows: int, threads: int) -> bool:
    """Whether each thread can have whole rows, against packed weights that its own cache holds.

    In a recurrent layer a thread then reads only what it wrote itself in the step before.
    """
    tiles, rest = divmod(matrices.height, tile_rows * threads)
    weights = matrices.length * matrices.width * len(matrices.rights) * matrices.dtype.bytes
    return matrices.count == 1 and 2 <= tiles <= 8 and not rest and weights <= OWN_CACHE


@dataclass(frozen=True)
class _Blocks:
    rows: int
    columns: int
    matrices: Matrices

    @property
    def count(self) -> int:
        each = ceil_div(self.matrices.height, self.rows) * ceil_div(
            self.matrices.width, self.columns
        )
        return self.matrices.count * each

    @property
    def tasks(self) -> int:
        """Small blocks go several to a task."""
        work = self.rows * self.columns * self.matrices.length * len(self.matrices.rights)
        return max(1, self.count // max(1, 200_000 // work))

    def cycles(self, lanes: int, packs_left: bool, packs_right: bool, threads: int) -> float:
        """A rough time for the whole launch."""
        columns = self.columns * len(self.matrices.rights)
        moved = self.rows * (12 if packs_left else 3) + columns * (12 if packs_right else 1)
        block = self.matrices.length * (self.rows * columns / 2 + moved) / lanes + 60
        if self.matrices.is_shallow:  # each row starts a new run of stores
            block += 20 * self.rows
        rounds = ceil_div(self.tasks, threads) * self.count / self.tasks
        # The last thread to finish is late by some part of a block.
        return (rounds + 0.05 * (threads > 1)) * block + TASK_CYCLES * (self.tasks > 1)


def _sizes(extent: int, unit: int) -> Iterator[int]:
    """Multiples of `unit` that cut `extent` into nearly equal parts."""
    units, parts = ceil_div(extent, unit), 1
    while parts <= units:
        yield ceil_div(units, parts) * unit
        parts += 1 if parts < 8 else 1 << parts.bit_length() - 3
    yield unit
