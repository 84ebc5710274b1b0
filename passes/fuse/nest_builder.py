"""What a nest rule writes its nests with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.index import Var, flatten
from ...dialects.target import Target
from ...dialects.types import I32, dtype_of, shape_of
from ..nests import Buffer, Dot, Nest, Node, Reduce, Store, long_axes, volume
from .elements import Elements, Indices
from .stored import Expression

SHORTEST_SIDE = 32
"""Of a matrix whose product with a vector is worth a kernel of its own."""


def indices_of(axes: Iterable[Var]) -> Indices:
    return tuple(axis.index for axis in axes)


class NestBuilder(Elements):
    """Builds the nests of one op. Its methods take axes of any extent, 0 and 1 included."""

    def __init__(
        self,
        chosen: Mapping[SSAValue, Expression | None],
        buffer_of: Callable[[SSAValue], Buffer],
        new_axis: Callable[[int], Var],
        starts: dict[Buffer, Buffer],
        target: Target,
    ) -> None:
        super().__init__(chosen, buffer_of)
        self.new_axis, self.target = new_axis, target
        self.starts = starts
        """For a buffer that a nest updates in place, the one that it starts from."""

    def axes(self, extents: Iterable[int]) -> tuple[Var, ...]:
        return tuple(map(self.new_axis, extents))

    def fold(self, kind: str, node: Node, over: Sequence[Var], flops: int = 0) -> Node:
        """`node` combined along `over` by add, mul, max or min, in f32 or wider."""
        node = self.cast(node, node.dtype.accumulator)
        if volume(over) <= 1:
            return node if volume(over) else self.const(ten.identity(kind, node.dtype), node.dtype)
        return self.add(Reduce(kind, node, long_axes(over), flops))

    def sum_of_products(
        self,
        lhs: Node,
        rhs: Node,
        over: Sequence[Var],
        flops: int,
        tf32: bool = False,
        streams: bool = False,
    ) -> Node:
        """A dot if both operands are used many times over; else a reduction, which fuses better.

        A CPU also has dots of integers, and of a vector with a matrix that it `streams`.
        """
        dtype = lhs.dtype
        left, right = (volume(x.axes.difference(y.axes, over)) for x, y in ((lhs, rhs), (rhs, lhs)))
        is_dot = min(left, right, volume(over)) > 1
        if streams and not self.target.is_cuda:
            is_dot |= min(max(left, right), volume(over)) >= SHORTEST_SIDE
        if is_dot and lhs.dtype.is_float:
            return self.add(Dot(lhs, rhs, long_axes(over), flops, tf32))
        if is_dot and lhs.dtype.is_integer and lhs.dtype.bytes <= 4 and not self.target.is_cuda:
            lhs, rhs = self.cast(lhs, I32), self.cast(rhs, I32)  # they wrap alike in any width
            return self.cast(self.add(Dot(lhs, rhs, long_axes(over), flops)), dtype)
        wide = lhs.dtype.accumulator
        product = self.apply("mul", self.cast(lhs, wide), self.cast(rhs, wide))
        return self.fold("add", product, over, flops)

    def nest(
        self, result: SSAValue, axes: Sequence[Var], node: Node, over: Sequence[Var] = ()
    ) -> Nest:
        """Rounds `node` and stores it as `result[axes]`. `over` are the axes that it folds."""
        offset = flatten(indices_of(axes), shape_of(result))
        store = self.store(self.buffer_of(result), offset, self.cast(node, dtype_of(result)))
        return self.nest_around(store, (*axes, *(over if volume(over) else ())))

    def nest_around(self, store: Store, axes: Sequence[Var]) -> Nest:
        return Nest(long_axes(axes), (store,)).normalized()

    def nest_of_elements(self, result: SSAValue) -> Nest:
        """Stores a result of an op that has an element rule."""
        axes = self.axes(shape_of(result))
        return self.nest(result, axes, self.computed(result, indices_of(axes)))
