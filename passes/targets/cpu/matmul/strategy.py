"""The CPU's `product` strategy. Its fields are in `tiling.py`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .....dialects.base import require
from .....dialects.index import Index
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Nest, Store, volume
from ...matrices import Matrices, oriented
from ...splitting import split
from ...strategy import Choice, checked_form
from ..base import CACHE_LINE, CpuStrategy, require_scratch
from ..engines import can_pair, in_pairs, pairs_pay, with_views
from .choice import choose_shares, choose_tiling
from .lowering import lower_matmul
from .operands import has_panels
from .tiling import Tiling


@dataclass(frozen=True)
class Matmul(Tiling, CpuStrategy):
    """A GEMM by register tiles over packed panels, with the epilogue on each tile.

    A task computes blocks of the result, each in steps along K. A convolution is an implicit GEMM:
    packing reads its windows. Each thread has its panels and partial sums in the nest's scratch.
    """

    name = "product"
    example = "f32[512, 768] @ f32[768, 1024]"
    takes_varying_sizes = True

    pairs: bool = field(default=False, kw_only=True)
    """Whether bf16, or integers of up to 16 bits, are multiplied in pairs along K; 0 if left out.

    `depth` and `terms` then count pairs.
    """

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For every matmul and convolution. A long K beside a small result is split (split-K)."""
        if (product := form.product) is None:
            return None
        length, finishing = volume(product.dots[0].over), []
        shares = choose_shares(volume(nest.axes) // length, length, target)
        nest, swap = oriented(nest, product)
        if shares > 1:
            nest, finishing = split(nest, product.dots, shares)
        pairs = pairs_pay(nest, target)
        matrices = Matrices.of(in_pairs(nest) if pairs else nest, swap)
        tiling, tasks = choose_tiling(matrices, target)
        size = tiling.scratch_layout(matrices)[-1]
        scratch = Buffer(size * target.threads, matrices.dtype) if size else None
        strategy = cls(**vars(tiling), pairs=pairs, tasks=tasks)
        return Choice([strategy.apply(replace(nest, scratch=scratch))], finishing)

    def verify(self, nest: Nest, target: Target) -> None:
        require(checked_form(nest).product, "the nest is not a matmul")
        are_pairs = not self.pairs or (can_pair(nest) and self.lanes > 1)
        require(are_pairs, "pairs need vectors, a K over 2, and bf16 or integers of up to 16 bits")
        matrices = Matrices.of(in_pairs(nest) if self.pairs else nest, self.swap)
        require(matrices.rows and matrices.columns, "it needs two matrices; 'thin' takes a vector")
        dots, panel = len(matrices.dots), self.panel(matrices)
        require(
            self.tile_vectors % dots == 0, f"tile_vectors must be a multiple of the {dots} dots"
        )
        require(self.columns % panel == 0, f"columns must be a multiple of the tile's {panel}")
        are_whole_tiles = self.rows % self.tile_rows == 0 and self.strip % self.tile_rows == 0
        require(are_whole_tiles, "rows and strip must be multiples of tile_rows")
        require(
            self.terms == self.depth or self.terms < self.depth == matrices.length,
            "terms must equal depth, or be fewer where depth is all of K",
        )
        require(
            self.packs_right
            or matrices.real.width % self.lanes == 0
            or has_panels(matrices, panel),
            "a right operand whose rows are not whole vectors needs packs_right = 1",
        )
        require_scratch(nest, self.scratch_layout(matrices)[-1])

    def writes_whole_lines(self, nest: Nest, store: Store) -> bool:
        # A tile that ends within a line would send that line to memory twice.
        tile_bytes = self.tile_vectors * self.lanes * store.dtype.bytes
        return len(nest.foldings) == 1 and tile_bytes % CACHE_LINE == 0

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        nest = in_pairs(nest) if self.pairs else nest
        lower_matmul(self, with_views(start, nest), nest, task, self.tasks)
