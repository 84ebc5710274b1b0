"""A product nest seen as matrices, by the schedules and the lowerings of every target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...dialects.index import Index, Var, unflatten
from ...dialects.types import DType
from ..rounding import ceil_div
from .form import form_of
from .nest import Nest
from .nodes import Dot, Load, Node, volume


def spread(axes: Sequence[Var], position: Index) -> dict[Var, Index]:
    """The point of `axes` that has a row-major `position`."""
    return dict(zip(axes, unflatten(position, tuple(axis.extent for axis in axes)), strict=True))


@dataclass(frozen=True)
class Matrices:
    """`count` products of `height` x `length` by `length` x `width`, for each of `rights`."""

    nest: Nest
    dots: tuple[Dot, ...]
    swapped: bool
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    summed: tuple[Var, ...]

    @staticmethod
    def of(nest: Nest, swap: bool) -> Matrices:
        form = form_of(nest)
        assert not isinstance(form, str) and form.product is not None
        product = form.product
        rows, columns = (product.right, product.left) if swap else (product.left, product.right)
        summed = tuple(axis for axis in nest.axes if axis in product.dots[0].over)
        return Matrices(nest, product.dots, swap, product.batch, rows, columns, summed)

    @property
    def left(self) -> Node:
        return self.dots[0].args[self.swapped]

    @property
    def rights(self) -> list[Node]:
        return [dot.args[not self.swapped] for dot in self.dots]

    @property
    def dtype(self) -> DType:
        return self.dots[0].dtype

    @property
    def shares(self) -> int:
        return self.nest.share.extent if self.nest.share else 1

    @cached_property
    def count(self) -> int:
        return volume(self.batch) * self.shares

    @cached_property
    def height(self) -> int:
        return volume(self.rows)

    @cached_property
    def width(self) -> int:
        return volume(self.columns)

    @cached_property
    def length(self) -> int:
        """Of one share of K."""
        return ceil_div(volume(self.summed), self.shares)

    def stride(self, node: Node, axes: Sequence[Var]) -> int | None:
        """How far a plain load moves for each step through `axes`, if that is constant."""
        if not isinstance(node, Load) or node.access.guards or node.dtype is not self.dtype:
            return None
        position = Var("position", volume(axes))
        if any(symbol.check.axes.intersection(axes) for symbol in node.symbols):
            return None
        return node.offset.substitute(spread(axes, position.index)).stride(position)

    @property
    def is_shallow(self) -> bool:
        """Whether K is so short that writing the result takes longer than multiplying."""
        return self.length < 32

    @property
    def has_plain_rows(self) -> bool:
        """Whether the left operand is regular in memory, and contiguous either way or small."""
        if (stride := self.stride(self.left, self.summed)) is None:
            return False
        is_contiguous = stride == 1 or self.stride(self.left, self.rows) == 1
        return is_contiguous or 0 < stride * self.length <= 4096

    def has_panels(self, panel: int) -> bool:
        """Whether the right operands are in memory as whole panels with their rows together."""
        lane, number = Var("lane", panel), Var("number", ceil_div(self.width, panel))
        point = spread(self.columns, number.index * panel + lane.index)
        for right in self.rights:
            stride = self.stride(right, self.summed)
            if not isinstance(right, Load) or right.symbols or stride != panel * len(self.rights):
                return False
            offset = right.offset.substitute(point)
            if offset.stride(lane) != 1 or offset.high >= right.buffer.count or offset.low < 0:
                return False
        return True
