"""A matmul or a convolution seen as a batch of M x K by K x N products (implicit GEMM)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...dialects.index import Var
from ...dialects.types import DType
from ..nests import Dot, Nest, Node, Product, extent_of, form_of, volume
from ..rounding import ceil_div
from .ordering import by_stride


class Extents(NamedTuple):
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    height: int
    width: int
    length: int


@dataclass(frozen=True)
class Matrices:
    """`count` products of `height` x `length` by `length` x `width`, for each of `rights`.

    M, N and K are each a row-major position along some of the nest's axes, so a convolution's
    windows are never copied into a matrix. With split-K, each share of K counts as a product.
    """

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

    @cached_property
    def rights(self) -> list[Node]:
        return [dot.args[not self.swapped] for dot in self.dots]

    @property
    def dtype(self) -> DType:
        return self.dots[0].dtype

    @property
    def shares(self) -> int:
        return self.nest.share.extent if self.nest.share else 1

    @cached_property
    def real(self) -> Extents:
        """The sizes in one call, at which loops end. The four below are their bounds."""
        count, length = extent_of(self.batch) * self.shares, extent_of(self.summed)
        sides = extent_of(self.rows), extent_of(self.columns)
        return Extents(count, *sides, ceil_div(length, self.shares))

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


def oriented(nest: Nest, product: Product) -> tuple[Nest, bool]:
    """A product with its axes in the order of memory, and whether to swap its operands.

    The right operand gives the columns. These must hold the result's contiguous axis, or with
    several dots, be the side on which the dots differ.
    """
    summed = product.dots[0].over
    kept = by_stride((axis for axis in nest.axes if axis not in summed), nest.stores)
    swap = [axis for axis in kept if axis not in product.batch][-1] in product.left
    if len(product.dots) > 1:
        swap = len({dot.args[0] for dot in product.dots}) > 1
    return replace(nest, axes=(*kept, *by_stride(summed, nest.loads))), swap
