"""Tells apart values that compare equal but trace differently: 1, 1.0 and True, or 0.0 and -0.0.

A cache of traces is keyed by a value together with its kind.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Set
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
import optree

_PLAIN = {bool, int, str, bytes, type(None)}


def kind_of(value: Any, outer: tuple[int, ...] = ()) -> Hashable:
    """The types of `value` and of all its parts, and the signs of their zeros.

    `outer` has the ids of the objects that it is a part of, so that a cycle ends.
    """
    kind: Any = type(value)
    if kind in _PLAIN or kind.__eq__ is object.__eq__ or id(value) in outer:
        return kind
    if isinstance(value, float | Number | np.generic):
        return kind, value == 0 and repr(value)
    outer += (id(value),)
    if isinstance(value, tuple | list):
        return kind, *[kind_of(part, outer) for part in value]
    if isinstance(value, Set):
        return kind, frozenset((part, kind_of(part, outer)) for part in value)
    if isinstance(value, Mapping):
        return kind, frozenset((item[0], kind_of(item, outer)) for item in value.items())
    return kind, *[kind_of(part, outer) for part in _attributes(value)]


def _attributes(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    with suppress(TypeError):  # of a class written in C, whose state is hidden
        return [object.__getstate__(value)]  # its `__dict__` and its slots
    return []


def kind_of_keys(structure: optree.PyTreeSpec) -> Hashable:
    """The kind of a tree's dict keys and other metadata. It is empty if they are all strings."""
    found: list[Hashable] = []

    def visit(node_type: type, metadata: Any, children: Any) -> None:
        if issubclass(node_type, tuple) or metadata is None:
            return
        if type(metadata) is not list or not all(type(key) is str for key in metadata):
            found.append(kind_of(metadata))

    structure.walk([None] * structure.num_leaves, visit)
    return tuple(found)
