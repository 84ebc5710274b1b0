"""The `thin_or_product` strategy, for one program that reads a prompt and then decodes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .....dialects.index import Index
from .....dialects.sizes import dims_in, lowest
from .....dialects.target import Target
from ....lowering import Code
from ....lowering.points import Point
from ....nests import Buffer, Form, Nest
from ...matrices import Matrices
from ...strategy import Choice
from ..base import Lanes
from ..matmul import Matmul
from .strategy import MOST_ROWS, Thin, can_stream

LARGE = 1 << 17
"""Elements of a matrix whose packing would cost more than a second kernel's code."""
FEWEST_ROWS = 4
"""Rows that can never be fewer than this are a batch in training rather than in decoding."""


@dataclass(frozen=True)
class ThinOrMatmul(Matmul):
    """Runs as `thin` in a call with up to eight rows, and else as `product`."""

    name = "thin_or_product"
    example = "f32[<=512, 768] @ f32[768, 1024]"

    along_k: bool
    """As in `thin`."""
    thin_lanes: Lanes
    """`thin`'s `lanes`."""
    thin_rows: int
    """`thin`'s `tile_rows`."""
    thin_vectors: int
    """`thin`'s `tile_vectors`."""
    thin_columns: int
    """`thin`'s `columns`."""

    @classmethod
    def choose(cls, nest: Nest, form: Form, target: Target) -> Choice | None:
        """For a large matrix times rows that vary with one size, and may be few."""
        if not nest.varies or (choice := Matmul.choose(nest, form, target)) is None:
            return None
        (nest,) = choice.nests
        assert nest.schedule is not None
        wide = Matmul.read(nest.schedule)
        matrices = Matrices.of(nest, wide.swap)
        height = matrices.real.height
        may_be_few = len(dims_in([height])) == 1 and lowest(height) <= FEWEST_ROWS
        is_large = matrices.width * matrices.length >= LARGE
        if nest.share or not (may_be_few and is_large and can_stream(matrices)):
            return choice  # as `product` would choose next
        thin = Thin.of(matrices, MOST_ROWS, target)
        fields = thin.along_k, thin.lanes, thin.tile_rows, thin.tile_vectors, thin.columns
        names = "along_k", "thin_lanes", "thin_rows", "thin_vectors", "thin_columns"
        strategy = cls(**vars(wide), **dict(zip(names, fields, strict=True)))  # pyright: ignore[reportArgumentType]
        room = nest.scratch.count if nest.scratch else 0
        scratch = Buffer(max(room, thin.scratch_size(matrices) * target.threads), matrices.dtype)
        return Choice([strategy.apply(replace(nest, scratch=scratch))])

    @property
    def thin(self) -> Thin:
        tile = self.thin_rows, self.thin_vectors, self.thin_columns
        return Thin(self.swap, self.along_k, self.thin_lanes, MOST_ROWS, *tile, tasks=self.tasks)

    def verify(self, nest: Nest, target: Target) -> None:
        super().verify(nest, target)
        self.thin.verify_blocks(nest)

    def lower(self, code: Code, start: Point, nest: Nest, task: Index) -> None:
        code.choose(
            code.below(Matrices.of(nest, self.swap).real.height, MOST_ROWS + 1),
            lambda: self.thin.lower(code, start.at({}), nest, task),
            lambda: Matmul.lower(self, code, start.at({}), nest, task),
        )
