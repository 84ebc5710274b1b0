"""The CPU's `thin` strategy. Its fields are in `blocking.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .....dialects.base import require
from .....dialects.index import Index, Var
from .....dialects.sizes import lowest
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Load, Nest, Product, ancestors, extent_of, volume
from ....rounding import ceil_div, round_up
from ...matrices import Matrices, oriented
from ...ordering import spread
from ...splitting import split
from ...strategy import Choice, checked_form
from ..base import CpuStrategy, require_scratch
from ..matmul.choice import choose_tile
from ..matmul.operands import has_panels
from ..sizing import most_tasks, widest_along
from .blocking import Blocking
from .lowering import lower_thin

MOST_ROWS = 8
"""With more, each element of the matrix is used often enough to pay for packing it."""
SHORTEST_SIDE = 32
"""Of the matrix. With a shorter one, the ends of the loops outweigh their middles."""
STREAMS = 8
"""Columns that one row is multiplied by at once. A Xeon reads eight streams faster than four."""
TILE_COLUMNS = 4
"""With vectors along K. So many streams keep the memory busy, and their sums fill a vector."""
SUMS_BYTES = 128 << 10
"""Of a block's sums, which stay in L2."""
SHORTEST_SHARE = 64
"""Of K, to pay for storing and adding its partial sums."""
TASK_ELEMENTS = 1 << 15
"""Elements of the matrix that are worth a task."""


@dataclass(frozen=True)
class Thin(Blocking, CpuStrategy):
    """A few rows times a large matrix, which is read once, where it is and in the order it has.

    The rows are packed. A task computes the sums of a block of columns, and then applies the
    epilogue to them. Work on the matrix, such as widening it or scaling its integers, is done in
    registers.
    """

    name = "thin"
    example = "f32[1, 768] @ f32[768, 1024]"
    takes_varying_sizes = True

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a vector times a matrix, and for up to eight rows times a contiguous matrix.

        If vectors run along the columns, threads split K (split-K), so that each reads whole rows.
        """
        if form.product is None or not _suits(matrices := _matrices(nest, form.product), target):
            return None
        finishing: list[Nest] = []
        shares = min(target.threads, _worthwhile_tasks(matrices)) // matrices.count
        shares = min(shares, lowest(matrices.real.length) // SHORTEST_SHARE)
        if shares > 1 and not _runs_along_k(matrices):
            nest, finishing = split(matrices.nest, matrices.dots, shares)
            matrices = Matrices.of(nest, matrices.swapped)
        strategy = cls.of(matrices, matrices.height, target)
        scratch = Buffer(strategy.scratch_size(matrices) * target.threads, matrices.dtype)
        return Choice([strategy.apply(replace(matrices.nest, scratch=scratch))], finishing)

    @classmethod
    def of(cls, matrices: Matrices, rows: int, target: Target) -> Thin:
        """The schedule for up to `rows` rows."""
        along_k = _runs_along_k(matrices)
        operands = ancestors(arg for dot in matrices.dots for arg in dot.args)
        widest = max(widest_along(operands, axis) for axis in (*matrices.summed, *matrices.columns))
        lanes = target.vector_bytes // widest
        vectors = (
            min(TILE_COLUMNS, lanes) if along_k or rows <= 2 else 3 if rows <= 4 or rows > 6 else 2
        )
        if along_k and rows == 1:
            vectors = min(STREAMS, lanes)
        free = target.registers - 1  # beside the sums, a step holds all vectors of one operand
        most_rows = free // (vectors + 1) if along_k else free // vectors - 1
        tile_rows = ceil_div(rows, ceil_div(rows, most_rows))

        count, width = matrices.count, matrices.width
        tasks = min(most_tasks(target), _worthwhile_tasks(matrices))
        blocks = ceil_div(tasks if along_k else min(tasks, target.threads), count)
        blocks = max(blocks, ceil_div(width * rows * matrices.dtype.bytes, SUMS_BYTES))
        blocks = round_up(blocks, target.threads) if blocks > 1 and count == 1 else blocks
        columns = round_up(ceil_div(width, blocks), lanes * (1 if along_k else vectors))
        tasks = min(tasks, count * ceil_div(width, columns))
        tasks -= tasks % target.threads if tasks > target.threads else 0
        return cls(matrices.swapped, along_k, lanes, rows, tile_rows, vectors, columns, tasks=tasks)

    def verify(self, nest: Nest, target: Target) -> None:
        self.verify_blocks(nest)
        height = Matrices.of(nest, self.swap).height
        require(height <= self.rows, f"rows must be {height} or more")

    def verify_blocks(self, nest: Nest) -> None:
        """All but whether the rows are few."""
        require(checked_form(nest).product, "the nest is not a matmul")
        require(not (self.along_k and nest.share), "K cannot be split if vectors run along it")
        matrices = Matrices.of(nest, self.swap)
        require(matrices.columns, "the matrix must have columns; change swap")
        require(_shares_rows(matrices), "the dots must share their few rows")
        is_whole = self.columns % self.panel == 0 and self.columns % self.lanes == 0
        require(is_whole, "columns must be a multiple of the tile's, and of the lanes")
        fills_vector = self.lanes % self.tile_vectors == 0 or not self.along_k
        require(fills_vector, "with along_k, tile_vectors must divide lanes")
        require_scratch(nest, self.scratch_size(matrices))

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        lower_thin(self, start, Matrices.of(nest, self.swap), task, self.tasks)


def _suits(matrices: Matrices, target: Target) -> bool:
    """It follows from the shape and the layout alone, so that a sum has one order."""
    if not matrices.rows:
        return True
    if matrices.height > MOST_ROWS or not can_stream(matrices):
        return False
    lanes, _, vectors, _ = choose_tile(matrices, target)
    return not has_panels(matrices, vectors // len(matrices.dots) * lanes)  # as a loop's weights do


def can_stream(matrices: Matrices) -> bool:
    """Whether the right operand is a matrix in memory, unlike the windows of a convolution."""
    if min(matrices.width, matrices.length) < SHORTEST_SIDE or not _shares_rows(matrices):
        return False
    loads = _matrix_loads(matrices)
    if any(load.access.guards or volume(load.axes) > load.buffer.count for load in loads):
        return False
    sides = matrices.summed, matrices.columns
    return max(_contiguous(matrices, axes) for axes in sides) == len(loads) > 0


def _matrices(nest: Nest, product: Product) -> Matrices:
    """With the shorter side as the rows."""
    return Matrices.of(oriented(nest, product)[0], volume(product.right) < volume(product.left))


def _worthwhile_tasks(matrices: Matrices) -> int:
    elements = matrices.count * matrices.width * matrices.length * len(matrices.dots)
    return max(1, elements // TASK_ELEMENTS)


def _runs_along_k(matrices: Matrices) -> bool:
    return _contiguous(matrices, matrices.summed) > _contiguous(matrices, matrices.columns)


def _shares_rows(matrices: Matrices) -> bool:
    return all(dot.args[matrices.swapped] is matrices.left for dot in matrices.dots)


def _matrix_loads(matrices: Matrices) -> list[Load]:
    """Those of the right operands that vary along all of K and the columns. A scale does not."""
    axes = {*matrices.summed, *matrices.columns}
    return [x for x in ancestors(matrices.rights) if isinstance(x, Load) and axes <= x.axes]


def _contiguous(matrices: Matrices, axes: Sequence[Var]) -> int:
    """How many of those loads are contiguous all through `axes`."""
    position = Var("position", extent_of(axes))
    point, loads = spread(axes, position.index), _matrix_loads(matrices)
    return sum(load.offset.substitute(point).stride(position) == 1 for load in loads)
