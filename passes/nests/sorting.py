"""The node of `kern.argsort`, and the view of its nest that strategies lower."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import kern
from ...dialects.index import Index, Var
from ...dialects.index_syntax import Axes
from ...dialects.types import I64
from .nest import Nest
from .nodes import Composite, Node, Result, ancestors


class Argsort(Composite):
    """Its argument is the key, and its roles are the axes j and perhaps r."""

    title = "argsort"

    def __init__(self, key: Node, roles: Sequence[Var]) -> None:
        self.args, self.roles, self.over, self.dtype = (key,), (*roles,), (roles[0],), I64
        self.find_axes()

    @property
    def fields(self) -> tuple[Hashable, ...]:
        return (self.roles,)

    def axes_of(self, result: int) -> frozenset[Var]:
        return self.axes.union(self.roles[1:])

    def fault_in(self, nest: Nest) -> str | None:
        if nest.foldings != [self] or nest.is_ordered:
            return "a sort takes only elementwise work"
        if not set(self.roles) <= set(nest.axes) or not self.axes.isdisjoint(self.roles):
            return "a sort needs axes longer than 1, and a key that does not vary with the rank"
        kept = set(nest.axes).difference(self.over)
        after = ancestors(nest.stores, nest.of_type(Result))
        if any(not x.axes <= kept for x in after) or any(x.axes != kept for x in nest.stores):
            return "the work after a sort must have the shape of its result"
        return None

    def write(self, operands: Sequence[SSAValue]) -> Operation:
        properties = {"axes": Axes(self.roles)}
        return kern.ArgsortOp.create(
            operands=operands, result_types=[I64.type], properties=properties
        )


Composite.READERS[kern.ArgsortOp] = lambda op, args: Argsort(args[0], op.axes.data)


class Sort(NamedTuple):
    """For each point of `batch`, the first `ranks` positions of `length` keys, in their order."""

    nest: Nest
    batch: tuple[Var, ...]
    j: Var
    r: Var | None
    key: Node

    @staticmethod
    def of(nest: Nest) -> Sort:
        """Raises `VerifyException` for a nest that is no sort."""
        if not isinstance(op := nest.composite, Argsort):
            raise VerifyException("the nest is not a sort")
        if fault := op.fault_in(nest):
            raise VerifyException(fault)
        batch = tuple(axis for axis in nest.axes if axis not in op.roles)
        return Sort(nest, batch, op.roles[0], op.roles[1] if op.roles[1:] else None, op.args[0])

    @property
    def length(self) -> int:
        return self.j.extent

    @property
    def ranks(self) -> int:
        return self.r.extent if self.r else 1

    def found(
        self, rank: Index, position: SSAValue
    ) -> tuple[dict[Var, Index], dict[Node, SSAValue]]:
        """What a point needs for the nest's stores at one rank: its axes, and known values."""
        return {self.r: rank} if self.r else {}, dict.fromkeys(self.nest.of_type(Result), position)
