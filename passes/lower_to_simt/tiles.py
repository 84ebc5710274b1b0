"""Matrices in shared memory, and how they get there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from ...dialects import simt
from ...dialects.base import Int
from ...dialects.index import ZERO, Index, Var
from ...dialects.types import DType, dtype_of
from ..lowering.points import Point
from ..nests import Load, Node, ancestors, volume
from ..nests.matrices import spread
from ..rounding import ceil_div
from ..schedule.cuda_sizes import VECTOR_BYTES
from .cells import at_position
from .threads import Threads

CHUNKS = 8
"""Shared memory's 32 banks, in chunks of 16 bytes."""


@dataclass(frozen=True)
class Tile:
    """Row-major matrices with sides that are powers of two, swizzled against bank conflicts.

    Each 128 bytes are eight chunks, whose order is scrambled by an xor. Its value goes up by
    `step` every `period` rows, so that a chunk from each of several rows is in different banks:

        row 0   0 1 2 3 4 5 6 7
        row 1   1 0 3 2 5 4 7 6
        row 2   2 3 0 1 6 7 4 5

    With `transposed`, a matrix is kept column by column, and all of this holds of its columns.
    """

    code: Threads
    memory: SSAValue
    shape: tuple[int, int]
    transposed: bool = False
    period: int = 1
    step: int = 1
    stage: Index = ZERO

    @staticmethod
    def new(
        code: Threads, shape: tuple[int, int], dtype: DType, stages: int = 1, **layout: int
    ) -> Tile:
        return Tile(code, code.shared(stages * shape[0] * shape[1], dtype), shape, **layout)  # pyright: ignore[reportArgumentType]

    @property
    def dtype(self) -> DType:
        return dtype_of(self.memory)

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def line(self) -> int:
        """Elements along the contiguous side."""
        return self.shape[not self.transposed]

    @property
    def T(self) -> Tile:
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def in_stage(self, stage: Index) -> Tile:
        return replace(self, stage=stage)

    def at(self, row: Index, column: Index) -> Index:
        """The address of an element. Those after it follow, to the end of its chunk."""
        if self.transposed:
            row, column = column, row
        plain, span = row * self.line + column, CHUNKS * self.chunk
        scramble = plain // max(span, self.period * self.line) * self.step % CHUNKS
        chunk = self.code.xor(plain // self.chunk % CHUNKS, scramble)
        start = self.stage * (self.shape[0] * self.shape[1]) + plain // span * span
        return start + chunk * self.chunk + plain % self.chunk

    def walk(self, lanes: int, step: Index) -> tuple[Index, Index, SSAValue | None]:
        """The row and column of this thread's vector when the block covers the tile in steps."""
        first = (step * self.code.size + self.code.thread) * lanes
        mask = self.code.below(first, self.shape[0] * self.shape[1])
        slow, fast = first // self.line, first % self.line
        return (fast, slow, mask) if self.transposed else (slow, fast, mask)

    def steps(self, lanes: int) -> int:
        return ceil_div(self.shape[0] * self.shape[1], self.code.size * lanes)


@dataclass(frozen=True)
class Matrix:
    """A node as a matrix, whose rows and columns are row-major positions along some axes."""

    node: Node
    rows: Sequence[Var]
    columns: Sequence[Var]

    def at(self, point: Point, row: Index, column: Index) -> Point:
        return at_position(at_position(point, self.rows, row), self.columns, column)

    def _run(self, axes: Sequence[Var]) -> int:
        """How many consecutive elements, in all, its loads find along the last of `axes`."""
        loads = (node for node in ancestors([self.node]) if isinstance(node, Load))
        hits = (load for load in loads if axes and load.offset.stride(axes[-1]) in (1, 2))
        return sum(volume(load.axes) * axes[-1].extent for load in hits)

    @property
    def is_column_major(self) -> bool:
        return self._run(self.rows) > self._run(self.columns)


class Feed:
    """Fills tiles from a matrix, with zeros past its edges.

    A plain load is copied asynchronously, in the widest pieces that its alignment allows. Anything
    else is computed into registers by `begin`, and stored by `end`, so that other work can go
    between the two while the loads are in flight.
    """

    def __init__(self, point: Point, matrix: Matrix, tile: Tile) -> None:
        self.point, self.matrix, self.tile, self.code = point, matrix, tile, tile.code
        self.fast = matrix.rows if tile.transposed else matrix.columns
        widths = [tile.chunk >> n for n in range(tile.chunk.bit_length())]
        self.lanes = next((lanes for lanes in widths if self._is_whole(lanes)), 1)
        is_plain = isinstance(matrix.node, Load) and matrix.node.dtype is tile.dtype
        self.is_async = is_plain and self.lanes * tile.dtype.bytes >= 4
        self.held = None
        if not self.is_async:
            self.held = self.code.local(tile.steps(self.lanes) * self.lanes, tile.dtype)

    def _is_whole(self, lanes: int) -> bool:
        """Whether every load is one aligned access, under one mask, for vectors of this length."""
        code = self.code
        if volume(self.fast) % lanes:
            return False
        vector = Var("vector", volume(self.fast) // lanes)
        place = spread(self.fast, vector.index * lanes + code.lane(lanes))
        for load in ancestors([self.matrix.node]):
            if not isinstance(load, Load) or (
                load is not self.matrix.node and load.axes.isdisjoint(place)
            ):
                continue
            if any(not symbol.check.axes.isdisjoint(place) for symbol in load.symbols):
                return False
            offset = load.offset.substitute(place)
            if (
                code.lanes_in(offset) < lanes
                or code.whole(self.point.memory[load.buffer], offset) is None
            ):
                return False
            if any(code.tells_lanes_apart(guard.substitute(place)) for guard in load.access.guards):
                return False
        return True

    def _each(self, visit: Callable[[Index, Index, Index], None]) -> None:
        with self.code.unrolled(self.tile.steps(self.lanes)) as step:
            row, column, mask = self.tile.walk(self.lanes, step)
            with self.code.when(mask):
                visit(step * self.lanes, row, column)

    def begin(self, top: Index, left: Index, stage: Index = ZERO) -> None:
        """Starts on the tile whose corner is at this row and column of the matrix."""
        code, node, tile = self.code, self.matrix.node, self.tile.in_stage(stage)

        def copy(_: Index, row: Index, column: Index) -> None:
            assert isinstance(node, Load)
            point = self.matrix.at(self.point, top + row, left + column)
            source = point.memory[node.buffer], code.index(point.offset(node))
            masks = [mask] if (mask := point.guard(node)) else []
            operands = (*source, tile.memory, code.index(tile.at(row, column)), *masks)
            code.effect(simt.AsyncCopyOp, operands, count=Int(self.lanes))

        def compute(slot: Index, row: Index, column: Index) -> None:
            assert self.held is not None
            lane = code.lane(self.lanes)
            down, across = (lane, ZERO) if tile.transposed else (ZERO, lane)
            point = self.matrix.at(self.point, top + row + down, left + column + across)
            value = point.value(node)
            if not isinstance(node, Load):
                value = code.select(point.mask, value, code.constant(0, node.dtype))
            code.store(code.splat(value, self.lanes), self.held, slot)

        self._each(copy if self.is_async else compute)

    def end(self, stage: Index = ZERO) -> None:
        code, held, tile = self.code, self.held, self.tile.in_stage(stage)

        def store(slot: Index, row: Index, column: Index) -> None:
            assert held is not None
            value = code.load_stored(held, slot, self.lanes)
            code.store_stored(value, tile.memory, tile.at(row, column))

        if held is not None:
            self._each(store)


def pipeline(
    code: Threads,
    count: Index | int,
    stages: int,
    feeds: Sequence[tuple[Feed, Callable[[Index], tuple[Index, Index]]]],
    work: Callable[[Index, Index], None],
) -> None:
    """Calls `work(step, stage)` for each of `count` steps, with its tiles ready in that stage.

    Each feed comes with the corner of its tile at a step. While one stage is worked on, the others
    are being filled. A barrier must come before the tiles' memory is used again.
    """
    is_async = any(feed.is_async for feed, _ in feeds)

    def begin(step: Index) -> None:
        with code.when(code.below(step, count)):
            for feed, corner in feeds:
                feed.begin(*corner(step), step % stages)
        if is_async:
            code.effect(simt.AsyncCommitOp)

    def end(step: Index) -> None:
        if not all(feed.is_async for feed, _ in feeds):
            with code.when(code.below(step, count)):
                for feed, _ in feeds:
                    feed.end(step % stages)

    ahead = stages - 1
    if ahead:
        with code.loop(ahead, unroll=1) as loop:
            begin(loop.index)
            end(loop.index)
    with code.loop(count, unroll=1) as loop:
        step = loop.index
        if not ahead:
            if Index.of(count).high > 1:
                code.barrier()
            begin(step)
            end(step)
        if is_async:
            code.effect(simt.AsyncWaitOp, pending=Int(max(ahead - 1, 0)))
        code.barrier()  # this stage is full, and nobody still reads the one before it
        if ahead:
            begin(step + ahead)
        work(step, step % stages)
        if ahead:
            end(step + ahead)
