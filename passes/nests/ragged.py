"""The node of `kern.ragged_dot`, and the view of its nest that strategies lower."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import kern
from ...dialects.base import Int, flag
from ...dialects.index import Index, Var
from ...dialects.index_syntax import Axes
from ...dialects.sizes import Dim
from .nest import Dataflow, Nest
from .nodes import Composite, Dot, Load, Node, Result, Store, ancestors, volume


class RaggedDot(Composite):
    """Its arguments are the op's operands, and its roles the axes g, m, k and n."""

    def __init__(
        self, args: Sequence[Node], roles: Sequence[Var], outer: bool, tf32: bool, flops: int
    ) -> None:
        self.args, self.roles, self.outer, self.tf32 = (*args,), (*roles,), outer, tf32
        self.title, self.flops = "ragged_outer" if outer else "ragged_dot", flops
        g, m, k, _ = roles
        self.dtype, self.over = args[0].dtype.accumulator, (m,) if outer else (g, k)
        self.find_axes()

    @property
    def fields(self) -> tuple[Hashable, ...]:
        return self.roles, self.outer, self.tf32, self.flops

    def axes_of(self, result: int) -> frozenset[Var]:
        return self.axes

    def fault_in(self, nest: Nest) -> str | None:
        (g, m, k, n), (lhs, rhs, end) = self.roles, self.args
        if nest.foldings != [self] or nest.is_ordered:
            return "a grouped matmul takes only elementwise work"
        wanted = [{m, k}, {m, n} if self.outer else {g, k, n}, {g}]
        if [x.axes.intersection(self.roles) for x in (lhs, rhs, end)] != wanted:
            return "the operands of a grouped matmul do not vary along their axes"
        for matrix, axis in [(lhs, k), (rhs, n)] if self.outer else [(lhs, k)]:
            # A group may start at any row, so no vector may run along the rows.
            if not isinstance(matrix, Load) or matrix.offset.stride(axis) != 1:
                return "the rows of a grouped matmul must be contiguous in memory"
        kept = set(nest.axes).difference(self.over)
        after = ancestors(nest.stores, nest.of_type(Result))
        if any(not x.axes <= kept for x in after) or any(x.axes != kept for x in nest.stores):
            return "the work after a grouped matmul must have the shape of its result"
        columns = (n, k) if self.outer else (n,)
        if not any(all(x.offset.stride(axis) == 1 for x in nest.stores) for axis in columns):
            return "it would scatter the result"
        return None

    def write(self, operands: Sequence[SSAValue]) -> Operation:
        properties: dict[str, Attribute | None] = {
            "axes": Axes(self.roles),
            "outer": flag(self.outer),
            "tf32": flag(self.tf32),
            "flops": Int(self.flops) if self.flops else None,
        }
        return kern.RaggedDotOp.create(
            operands=operands,
            result_types=[self.dtype.type],
            properties={name: each for name, each in properties.items() if each is not None},
        )

    @staticmethod
    def read(op: kern.RaggedDotOp, args: Sequence[Node]) -> RaggedDot:
        outer, tf32 = "outer" in op.properties, "tf32" in op.properties
        return RaggedDot(args, op.axes.data, outer, tf32, op.flops.data if op.flops else 0)


Composite.READERS[kern.RaggedDotOp] = RaggedDot.read


class Grouped(NamedTuple):
    """A grouped matmul as a plain product for each group, whose rows are a size that varies.

    form      rows   columns   summed
    plain     m      n         k
    outer     k      n         m          or with rows and columns swapped, if the stores are
    """

    nest: Nest
    """The nest with `dot` in place of the op. It ends in the rows, the columns and the summed."""
    dot: Dot
    end: Node
    batch: tuple[Var, ...]
    g: Var
    m: Var

    @staticmethod
    def of(nest: Nest) -> Grouped:
        """Raises `VerifyException` for a nest that is no grouped matmul."""
        if not isinstance(op := nest.composite, RaggedDot):
            raise VerifyException("the nest is not a grouped matmul")
        if fault := op.fault_in(nest):
            raise VerifyException(fault)
        (g, m, k, n), (left, right, end) = op.roles, op.args
        rows, columns, summed = (k, n, m) if op.outer else (m, n, k)
        if nest.stores[0].offset.stride(columns) != 1:
            rows, columns, left, right = columns, rows, right, left
        flow = Dataflow()
        flow.location = op.location
        dot = flow.add(Dot(left, right, (summed,), op.flops, op.tf32))
        results: dict[Node, Node] = dict.fromkeys(nest.of_type(Result), dot)
        copies = flow.copy(ancestors(nest.stores, results), {}, given=results)
        stores = tuple(cast(Store, copies[store]) for store in nest.stores)
        batch = tuple(axis for axis in nest.axes if axis not in op.roles)
        plain = Nest((*batch, g, rows, columns, summed), stores, scratch=nest.scratch)
        return Grouped(plain, dot, end, batch, g, m)

    @property
    def is_outer(self) -> bool:
        return self.dot.over == (self.m,)

    @property
    def dims(self) -> list[Dim]:
        """Those of `one_group`: its point of the batch, its number, its first row and its rows."""
        most = [*(axis.high for axis in (*self.batch, self.g)), *[volume([self.m])] * 2]
        return [Dim(f"__group{at}", min=0, max=n) for at, n in enumerate(most)]

    def one_group(self) -> Nest:
        """The product of the group that `dims` describe."""
        *place, first, count = self.dims
        m = Var(self.m.name, count)
        values = {axis: Index.of(dim) for axis, dim in zip((*self.batch, self.g), place)}
        axes = [m if axis == self.m else axis for axis in self.nest.axes[-3:]]
        return self.nest.substituted(values | {self.m: m.index + first}, axes)

    def with_equal_groups(self, rows: int) -> Nest:
        """A batched product, for choosing a schedule. Its groups may pass the operands' ends."""
        m = Var(self.m.name, rows)
        axes = [m if axis == self.m else axis for axis in self.nest.axes]
        row = m.index if self.is_outer else self.g.index * rows + m.index
        return self.nest.substituted({self.m: row}, axes)
