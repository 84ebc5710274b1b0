"""The epilogue of a persistent matmul, which each warp does for its own sums and at its own pace.

The stages are busy with the next tile, so the sums change threads through a small piece of shared
memory at a time. The loop over them is not unrolled, and is software-pipelined: a round's operands
are loaded during the round before, and the first round's during the main loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from .....dialects import simt
from .....dialects.base import Int
from .....dialects.index import ZERO, Guard, Index
from .....dialects.simt import WARP
from .....dialects.types import F32
from ....lowering.points import Point
from ....nests import Apply, ancestors
from ...matrices import Matrices
from ..threads import Threads
from .choice import epilogue_input
from .engines import MmaEngine
from .lowering import IN_FLIGHT, Corner, epilogue_loads, point_in
from .roles import CONSUMER_WARPS

STRIP = 64
"""The rows of one `wgmma`, of which a warp has 16."""
PIECE = 16, 64
STAGING_BYTES = CONSUMER_WARPS * PIECE[0] * PIECE[1] * F32.bytes
HEAVY = 20
"""Instructions for an element. From here on, the work on one vector hides the next one's load, and
that on several would not fit the registers beside the sums.
"""


class WarpEpilogue:
    """For a tile's `strips`, one below the other, of which this warp's rows start at `corner`."""

    def __init__(
        self,
        code: Threads,
        start: Point,
        matrices: Matrices,
        corner: Corner,
        strips: int,
        columns: int,
        lanes: int,
    ) -> None:
        self.code, self.start, self.matrices, self.corner = code, start, matrices, corner
        self.lanes, self.across = lanes, columns // PIECE[1]
        self.pieces, self.lane = strips * self.across, code.thread % WARP
        nest, warp = matrices.nest, code.thread // WARP
        self.result = epilogue_input(nest)
        with code.as_block(self.lane, WARP):
            self.engine = MmaEngine(code, PIECE, matrices.left.dtype, warps_across=1)
            self.staging = self.engine.result_tile(self.result.dtype, CONSUMER_WARPS).in_stage(warp)
            vectors = self.staging.steps(lanes)

        # What is the same in every row or in every column is soon in L1.
        sides = matrices.rows, matrices.columns
        loads = [x for x in epilogue_loads(nest) if not any(map(x.axes.isdisjoint, sides))]
        work = (x for x in ancestors(nest.stores, {self.result}) if isinstance(x, Apply))
        # Two rounds' operands are in registers beside the sums, so all loads share `IN_FLIGHT`.
        is_heavy = sum(each.op.COST for each in work) >= HEAVY
        self.together = 1 if is_heavy else max(IN_FLIGHT // max(len(loads), 1), 1)
        self.rounds = vectors // self.together  # of one piece
        self.held = {x: code.local(self.together * lanes, x.dtype) for x in loads if not x.symbols}

    def _cells(self, round: Index) -> list[tuple[Point, Index]]:
        """Each vector of a round, with its place in the staging."""
        piece, cells = round // self.rounds, list[tuple[Point, Index]]()
        top = self.corner[0] + piece // self.across * STRIP
        left = self.corner[1] + piece % self.across * PIECE[1]
        with self.code.as_block(self.lane, WARP):
            for n in range(self.together):
                row, column, _ = self.staging.walk(
                    self.lanes, round % self.rounds * self.together + n
                )
                point = point_in(self.start, self.matrices, top + row, left + column, self.lanes)
                cells.append((point, self.staging.at(row, column)))
        return cells

    def prefetch(self, round: Index = ZERO) -> None:
        for n, (point, _) in enumerate(self._cells(round)):
            for load, held in self.held.items():
                self.code.store(
                    self.code.splat(point.value(load), self.lanes), held, n * self.lanes
                )

    def finish(self, strips: Sequence[SSAValue]) -> None:
        """Follows `prefetch`."""
        code, lanes, total = self.code, self.lanes, self.pieces * self.rounds
        with code.loop(total, unroll=1) as loop:
            with code.when(code.below(loop.index % self.rounds, 1)):
                self._stage(strips, loop.index // self.rounds)
            cells = self._cells(loop.index)
            for n, (point, at) in enumerate(cells):
                point.known |= {
                    x: code.load(held, n * lanes, lanes) for x, held in self.held.items()
                }
                point.known[self.result] = code.load(self.staging.memory, at, lanes)
            if self.held:
                with code.when(code.below(loop.index + 1, total)):
                    self.prefetch(code.within(loop.index + 1, total))
            for point, _ in cells:
                point.store(self.matrices.nest.stores)

    def _stage(self, strips: Sequence[SSAValue], piece: Index) -> None:
        """Registers cannot be indexed, so each piece has a branch."""
        code = self.code
        code.effect(simt.WarpBarrierOp)
        for n in range(self.pieces):
            with code.when(code.holds([Guard(n, piece, n + 1)])):
                sums, first = strips[n // self.across], n % self.across * self.engine.count
                # They are there already. This keeps their reads from leaving the loop, where ptxas
                # may take them for reads of sums in flight, and then wait after every `wgmma`.
                code.effect(simt.GroupWaitOp, (sums,), pending=Int(0))
                self.engine.spill(sums, self.staging, first)
        code.effect(simt.WarpBarrierOp)
