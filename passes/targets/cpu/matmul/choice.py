"""Picks a matmul's register tile, its cache blocks and its split of K, from rough cycle counts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .....dialects.sizes import dims_in, evaluated, varies
from .....dialects.target import Target
from ....costs.roofline import LAUNCH_CYCLES, flops_per_cycle, has_slow_l3
from ....nests import ancestors
from ....rounding import ceil_div, round_up
from ...matrices import Extents, Matrices
from ..sizing import widest_along
from .operands import has_panels, has_plain_rows, is_shallow, stride_of
from .tiling import Tiling

MAX_TILE_ROWS, MAX_TILE_VECTORS = 8, 6
"""The shapes that are tried. Each row of the left operand takes an address register."""
MIN_STEP_SLOTS = 12
"""A core starts two FMAs a cycle, and each takes four cycles. Eight sums would just keep it busy,
but then every late load would stall it. So a step of the microkernel costs at least this many.
"""
BROADCAST_SLOTS, LOAD_SLOTS = 0.2, 0.8
"""What a row's broadcast and a vector's load add to a step that is bound by its FMAs."""
LOAD_BOUND_SLOTS = 1.5
"""What each of them costs in a step that is bound by its loads."""

MAX_TERMS = 512
"""The longest K that is summed in registers alone. A longer sum would lose accuracy."""
MAX_DEPTH = 1280
"""The longest K that is taken in one step, which saves passing partial sums through L2."""
DEPTH_UNIT = 16
"""A step along K is whole vectors of any width, so that packing needs no masks."""
STRIP = 144
"""Rows that are packed at once. A transposed operand is read in runs of this length."""
SHORT_STRIP = 48
"""Rows that are prefetched at once, of a transposed operand that is read where it is."""
REREADS = 8
"""Tiles across a block, from which it pays to copy rows that take a cache line for each k."""
TILES_PER_THREAD = range(2, 9)
"""Rows of tiles for which a thread keeps its own rows: a batch as small as a recurrent layer's."""

# These were all tuned by timing matmuls.
TASK_WORK = 200_000
"""Multiplications that are worth a task."""
BLOCK_CYCLES = 60
"""The cost of starting a block."""
ROW_CYCLES = 20
"""The cost of starting a row of stores, which shows only where K is short."""
PACK_CYCLES = 12
"""The cost of packing one vector of an operand."""
READ_LEFT_CYCLES, READ_RIGHT_CYCLES = 3, 1
"""The cost of reading one where it is. The right operand is then in panels already."""
STRAGGLER = 0.05
"""The part of a block by which the last thread finishes late. It breaks ties for small blocks."""

MIN_SHARE = 512
"""The shortest share of K that pays for storing and adding its partial sums."""
RESULTS_PER_THREAD = 64 * 64
"""With fewer results than this for each thread, blocks alone cannot keep the threads busy."""

SIZES_PER_OCTAVE = 4
"""Block sizes that are tried. More would only take longer to compile."""

FRACTIONS = (1, 3, 8, 20)
"""A size that varies is tried at its bound over each of these, so that one block suits them all."""

TUNED_L2 = 1 << 20
"""The L2 with which the blocks were tuned."""
TILE_SLACK = 1.036
"""Partial sums may pass their part of L2 by this much, so that a block rounds up to whole tiles."""


class _CacheBudget(NamedTuple):
    depth: int
    """The length of a step along K."""
    panels: float
    """The part of L2 for the packed right operand."""
    sums: float
    """The part of L2 for a block's partial sums."""


BUDGET = _CacheBudget(256, 1 / 4, 1 / 2)
"""Tuned, as are the next two. The rest of L2 is for the left operand and the epilogue's tensors."""
SLOW_L3_BUDGET = _CacheBudget(128, 1 / 16, 1 / 4)
"""Where an L2 miss is costly, blocks are smaller, so that what they prefetch stays in L2 too."""
SLOW_L3_PACKING_BUDGET = _CacheBudget(128, 1 / 8, 1 / 2)
"""The same with a packed left operand, whose packing needs wider blocks to pay for it."""


def _budget(length: int, packs_left: bool, target: Target) -> _CacheBudget:
    if not has_slow_l3(target) or length <= MAX_TERMS:
        return BUDGET
    return SLOW_L3_PACKING_BUDGET if packs_left else SLOW_L3_BUDGET


def _blocking_bytes(target: Target) -> int:
    """The L2 that blocks are sized for. Larger blocks than the tuned ones have not been timed.

    A fast L3 catches what spills from a small L2, and smaller blocks would pack more often.
    """
    return min(target.l2_bytes, TUNED_L2) if has_slow_l3(target) else TUNED_L2


def choose_shares(results: int, length: int, target: Target) -> int:
    """Split-K, for a small result and a long K, as in the weight gradient of a small layer."""
    return min(target.threads * RESULTS_PER_THREAD // results, length // MIN_SHARE, target.threads)


def choose_tile(matrices: Matrices, target: Target) -> tuple[int, int, int, int]:
    """The lanes, and the rows, vectors and rounds of the tile that covers the result soonest."""
    axes = (*matrices.rows, *matrices.columns, *matrices.summed)
    operands = ancestors([matrices.left, *matrices.rights])
    lanes = target.vector_bytes // max(widest_along(operands, axis) for axis in axes)
    dots, height, width = len(matrices.rights), matrices.height, matrices.width

    def cost(tile: tuple[int, int, int]) -> float:
        rows, vectors, rounds = tile
        covered = ceil_div(height, rows) * ceil_div(width, vectors // dots * lanes) * rounds
        vectors = ceil_div(vectors, rounds)
        busy = rows * vectors + BROADCAST_SLOTS * rows + LOAD_SLOTS * vectors
        return covered * max(busy, LOAD_BOUND_SLOTS * (rows + vectors), MIN_STEP_SLOTS)

    tiles = [
        (rows, vectors, rounds)
        for vectors in range(dots, max(dots, MAX_TILE_VECTORS) + 1, dots)
        for rounds in range(1, dots + 1)
        for rows in range(1, min(height, MAX_TILE_ROWS) + 1)
        if (rows + 1) * ceil_div(vectors, rounds) + 1 <= target.registers
    ]
    return lanes, *min(tiles, key=cost)


def choose_tiling(matrices: Matrices, target: Target) -> tuple[Tiling, int]:
    """The tiling, and the number of tasks."""
    lanes, tile_rows, tile_vectors, rounds = choose_tile(matrices, target)
    panel = tile_vectors // len(matrices.rights) * lanes
    packs_left = not has_plain_rows(matrices)
    is_strided = not packs_left and stride_of(matrices, matrices.left, matrices.summed) != 1
    if is_strided and has_slow_l3(target) and matrices.width > panel:
        # Lines that are whole pages apart share a few sets of L2, and push each other out of it.
        packs_left, is_strided = True, False
    packs_right = not has_panels(matrices, panel)
    # The order of a sum depends on K alone, so that a recomputed product has the same bits.
    length = depth = terms = matrices.length
    budget = _budget(length, packs_left, target)
    if length > MAX_TERMS:
        depth = terms = round_up(ceil_div(length, ceil_div(length, budget.depth)), DEPTH_UNIT)
    if length <= MAX_DEPTH and packs_right and not (packs_left or is_strided):
        depth, budget = length, BUDGET
    each, cache = len(matrices.rights) * matrices.dtype.bytes, _blocking_bytes(target)
    most_sums = TILE_SLACK * budget.sums * cache
    candidates = [
        _Blocks(rows, columns, matrices)
        for columns in _sizes(matrices.width, panel)
        if columns == panel or columns * depth * each <= budget.panels * cache
        for rows in _sizes(matrices.height, tile_rows)
        if rows == tile_rows or depth == length or rows * columns * each <= most_sums
    ]

    def cost(blocks: _Blocks, sizes: Extents) -> float:
        return blocks.cycles(sizes, lanes, packs_left, packs_right, target) / math.prod(sizes)

    samples = _samples(matrices)
    best = min(candidates, key=lambda blocks: cost(blocks, samples[0]))
    if len(samples) > 1:
        # A block that is wider than the best one at the bound would need more scratch.
        narrow = [blocks for blocks in candidates if blocks.columns <= best.columns]
        best = min(narrow, key=lambda blocks: sum(cost(blocks, sizes) for sizes in samples))
    by_rows = ceil_div(matrices.height, best.rows) >= ceil_div(matrices.width, best.columns)
    if not packs_right and best.tasks > 1 and _splits_by_rows(matrices, tile_rows, target):
        best, by_rows = _Blocks(matrices.height // target.threads, panel, matrices), True
    is_transposed = is_strided and stride_of(matrices, matrices.left, matrices.rows) == 1
    strip = tile_rows
    if packs_left or is_strided:
        strip = round_up(STRIP if packs_left else SHORT_STRIP, math.lcm(tile_rows, lanes))
    tiling = Tiling(
        swap=matrices.swapped,
        lanes=lanes,
        tile_rows=tile_rows,
        tile_vectors=tile_vectors,
        rounds=rounds,
        rows=best.rows,
        columns=best.columns,
        strip=min(best.rows, strip),
        depth=depth,
        terms=terms,
        packs_left=packs_left,
        packs_right=packs_right,
        copies_left=is_transposed and best.columns >= REREADS * panel,
        by_rows=by_rows,
    )
    return tiling, best.tasks


def _samples(matrices: Matrices) -> list[Extents]:
    """The sizes at which blocks are compared: the one that there is, or a few up to the bound."""
    dims = dims_in(matrices.real)
    values = ({dim.name: max(dim.min, dim.max // n, 1) for dim in dims} for n in FRACTIONS)
    sizes = (Extents(*(max(evaluated(n, each), 1) for n in matrices.real)) for each in values)
    return list(dict.fromkeys(sizes))


def _splits_by_rows(matrices: Matrices, tile_rows: int, target: Target) -> bool:
    """Whether each thread can have whole rows, against packed weights that its own cache holds.

    In a recurrent layer a thread then reads only what it wrote itself in the step before.
    """
    tiles, rest = divmod(matrices.height, tile_rows * target.threads)
    weights = matrices.length * matrices.width * len(matrices.rights) * matrices.dtype.bytes
    is_fixed = matrices.count == 1 and not varies(matrices.real.height)
    is_small_batch = is_fixed and tiles in TILES_PER_THREAD and not rest
    return is_small_batch and weights <= _blocking_bytes(target)


@dataclass(frozen=True)
class _Blocks:
    """A candidate for the size of a block."""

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
        return max(1, self.count // max(1, TASK_WORK // work))

    def cycles(
        self, sizes: Extents, lanes: int, packs_left: bool, packs_right: bool, target: Target
    ) -> float:
        """A rough time for the whole launch, in a call with these sizes."""
        down, across = ceil_div(sizes.height, self.rows), ceil_div(sizes.width, self.columns)
        rows, columns = self.rows, self.columns
        if varies(self.matrices.real.height):
            rows = ceil_div(sizes.height, down)
        if varies(self.matrices.real.width):
            columns = min(columns, sizes.width)
        columns *= len(self.matrices.rights)
        moved = rows * (PACK_CYCLES if packs_left else READ_LEFT_CYCLES)
        moved += columns * (PACK_CYCLES if packs_right else READ_RIGHT_CYCLES)
        fmas = flops_per_cycle(target) / (2 * target.lanes)  # of whole vectors, in a cycle
        block = sizes.length * (rows * columns / fmas + moved) / lanes + BLOCK_CYCLES
        if is_shallow(self.matrices):
            block += ROW_CYCLES * rows
        count = sizes.count * down * across
        tasks = min(self.tasks, count)
        rounds = ceil_div(tasks, target.threads) * count / tasks
        handing_out = LAUNCH_CYCLES[target.kind] * (self.tasks > 1)
        return (rounds + STRAGGLER * (target.threads > 1)) * block + handing_out


def _sizes(extent: int, unit: int) -> Iterator[int]:
    """Multiples of `unit` that cut `extent` into nearly equal parts."""
    units, parts = ceil_div(extent, unit), 1
    while parts <= units:
        yield ceil_div(units, parts) * unit
        parts += max(1, (1 << parts.bit_length() - 1) // SIZES_PER_OCTAVE)
    yield unit
