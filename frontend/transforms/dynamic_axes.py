"""`jit`'s `dynamic_axes`: which axes of which arguments vary between calls."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import optree

from ...dialects.sizes import Size, varies
from ...runtime.operands import spell_path
from ...runtime.sizes import SizeError
from .signature import Parameters

Axes = Mapping[Any, Any]
"""The size of each axis that varies, or such a dict for each child of a tree."""
Kinds = tuple[Any, ...]
"""For each leaf, an array's shape and element type, or a number's Python type."""

_MOST_KEPT = 256
_EXAMPLE = "as in dynamic_axes={1: {0: bl.Dim('b', max=64)}}"


def by_argument(parameters: Parameters, dynamic_axes: Any) -> dict[int | str, Axes]:
    """The checked option, under both the position and the name of each argument."""
    if not isinstance(dynamic_axes, Mapping):
        raise TypeError(f"dynamic_axes is a dict of arguments, {_EXAMPLE}, not {dynamic_axes!r}")
    found: dict[int | str, Axes] = {}
    for argument, axes in dynamic_axes.items():
        select = parameters.select_names if isinstance(argument, str) else parameters.select
        for at in select([argument], "dynamic_axes"):
            if at in found:
                raise ValueError(f"dynamic_axes names argument {parameters.name(at)} twice")
            if at in parameters.static:
                raise ValueError(f"argument {parameters.name(at)} is static, and has no axes")
            found[at] = _checked(axes, parameters.name(at))
    return found


def _checked(axes: Any, name: str) -> Axes:
    if isinstance(axes, Mapping):
        if all(type(axis) is int and isinstance(size, Size) for axis, size in axes.items()):
            return dict(axes)
        if all(isinstance(each, Mapping) for each in axes.values()):
            return {key: _checked(each, name + spell_path([key])) for key, each in axes.items()}
    raise TypeError(f"dynamic_axes needs a Dim for each axis of {name}, {_EXAMPLE}, not {axes!r}")


def _is_tree(axes: Axes) -> bool:
    return any(isinstance(each, Mapping) for each in axes.values())


class DynamicAxes:
    """Puts the declared sizes in place of a call's real ones, so that all calls have one key."""

    def __init__(self, parameters: Parameters, arguments: Mapping[int | str, Axes]) -> None:
        self._parameters, self.arguments = parameters, arguments
        self._leaves = lru_cache(_MOST_KEPT)(self._find_leaves)

    def declared(self, structure: optree.PyTreeSpec, kinds: Kinds) -> Kinds:
        """A leaf that lacks an axis, such as a scalar, is not affected by it."""
        result = list(kinds)
        for position, _, axes in self._leaves(structure):
            if not isinstance(kind := kinds[position], type):
                shape = list(kind[0])
                for axis, size in axes.items():
                    if -len(shape) <= axis < len(shape) and size.low < size.high:
                        shape[axis] = size
                result[position] = tuple(shape), kind[1]
        return tuple(result)

    def check(self, structure: optree.PyTreeSpec, kinds: Kinds) -> None:
        """Refuses declarations that do not fit these `declared` kinds."""
        ranks: dict[str, tuple[Axes, int]] = {}
        for position, owner, axes in self._leaves(structure):
            shape = () if isinstance(kind := kinds[position], type) else kind[0]
            ranks[owner] = axes, max(len(shape), ranks.get(owner, (axes, 0))[1])
            for axis, size in axes.items():
                if not -len(shape) <= axis < len(shape) or shape[axis] == size + 0:
                    continue
                where = f"axis {axis} of argument {self._parameters.leaf_name(structure, position)}"
                if varies(shape[axis]):
                    problem = f"dynamic_axes makes {where} both {size} and {shape[axis]}"
                    raise SizeError(f"{problem}; give that leaf a dict of axes of its own")
                raise SizeError(f"{where} has the size {shape[axis]}, but {size} is {size.high}")
        for owner, (axes, rank) in ranks.items():
            if missing := [axis for axis in axes if not -rank <= axis < rank]:
                problem = f"dynamic_axes names axis {missing[0]} of argument {owner}"
                raise SizeError(f"{problem}, but no array there has more than {rank} axes")

    def _find_leaves(self, structure: optree.PyTreeSpec) -> list[tuple[int, str, Axes]]:
        """Each leaf that has declared axes: its position, what declares them, and those axes."""
        found: list[tuple[int, str, Axes]] = []

        def visit(node: optree.PyTreeSpec, start: int, name: str, axes: Axes) -> None:
            if not _is_tree(axes):
                found.extend((at, name, axes) for at in range(start, start + node.num_leaves))
                return
            if node.num_leaves and (unknown := [key for key in axes if key not in node.entries()]):
                problem = f"dynamic_axes names {name}{spell_path(unknown[:1])}"
                raise SizeError(f"{problem}, but the argument has no such part")
            for key, child in zip(node.entries(), node.children()):
                visit(child, start, name + spell_path([key]), axes.get(key, {}))
                start += child.num_leaves

        start = 0
        for collection in structure.children():
            for at, argument in zip(collection.entries(), collection.children()):
                if at in self.arguments:
                    visit(argument, start, self._parameters.name(at), self.arguments[at])
                start += argument.num_leaves
        return [each for each in found if each[2]]
