"""Finds the sizes that vary in a piece of IR, and replaces them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects.builtin import ArrayAttr, FunctionType, IntAttr, MemRefType, TensorType
from xdsl.ir import Operation, SSAValue

from .base import Plain
from .index import Guard, Index, Var
from .index_syntax import Access
from .sizes import Dim, Size, Values, dims_in, evaluated

OpT = TypeVar("OpT", bound=Operation)
Change = Callable[[Size], int]


def specialize(op: OpT, values: Values) -> OpT:
    """A copy of `op` in which each dim has its value, which may be another size."""
    copy, mapper = op.clone(), _Mapper(lambda size: evaluated(size, values))
    for each in copy.walk():
        each.properties = {name: mapper.map(x) for name, x in each.properties.items()}
        for value in _values_of(each):
            value._type = mapper.map(value.type)  # no other op sees the copy's values yet
    return copy


def dims_of(op: Operation) -> list[Dim]:
    """Those that `op`, and the ops inside it, vary with."""
    found: list[Size] = []
    mapper = _Mapper(lambda size: found.append(size) or size)
    for each in op.walk():
        for attribute in (*each.properties.values(), *(x.type for x in _values_of(each))):
            mapper.map(attribute)
    return dims_in(found)


def _values_of(op: Operation) -> list[SSAValue]:
    blocks = (block for region in op.regions for block in region.blocks)
    return [*op.results, *(argument for block in blocks for argument in block.args)]


class _Mapper:
    def __init__(self, change: Change) -> None:
        self.change = change
        self._known: dict[int, tuple[Any, Any]] = {}  # by id; the entry keeps the object alive

    def map(self, item: Any) -> Any:
        if id(item) not in self._known:
            self._known[id(item)] = item, self._mapped(item)
        return self._known[id(item)][1]

    def _mapped(self, item: Any) -> Any:
        match item:
            case Size():
                return self.change(item)
            case Var():
                return Var(item.name, self.map(item.extent))
            case Index():
                return item.with_sizes(self.map)
            case Guard():
                return Guard(*map(self.map, (item.low, item.index, item.high)))
            case Access():
                return Access(self.map(item.indices), self.map(item.guards))
            case tuple() if type(item) is tuple:
                return self._each(item)
            case Plain() | ArrayAttr() | IntAttr():
                data = self.map(item.data)
                return item if data is item.data else item.new(data)
            case TensorType() | MemRefType() | FunctionType():
                parameters = self._each(old := tuple(item.parameters))
                return item if parameters is old else item.new(parameters)
            case _:
                return item

    def _each(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        mapped = tuple(map(self.map, items))
        return items if all(new is old for new, old in zip(mapped, items)) else mapped
