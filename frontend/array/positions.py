"""The symbolic indices of tensor expressions, and the trace that records what is done with them.

The body of `compute` is traced on scalars, by the ordinary array functions. What those cannot
express (a read at a symbolic index, an index as a number, a sum over a symbolic axis) stands in
that trace as a block argument, with a note of what it means. `compute.py` reads the notes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import SSAValue

from ...dialects.index import Index, Var
from ...dialects.sizes import Size, surely
from ...dialects.types import I64, DType
from ..locations import error, index_error, location
from ..tensor import Tensor
from ..tracing import Symbolic, Trace, Tracer, current_trace, value_of
from .sizes import extent, sizes


@dataclass(frozen=True)
class Read:
    source: SSAValue
    indices: tuple[Index, ...]
    location: FileLineColLoc


@dataclass(frozen=True)
class Reduction:
    kind: str
    of: SSAValue
    over: tuple[Var, ...]
    location: FileLineColLoc


class ExpressionTrace(Trace):
    """The trace of the body of `compute`."""

    def __init__(self) -> None:
        super().__init__(isolated=False)
        self.notes: dict[SSAValue, Read | Reduction | Index] = {}
        self._values: dict[Read | Reduction | Index, Tracer] = {}

    def note(self, meaning: Read | Reduction | Index, dtype: DType) -> Tracer:
        if meaning not in self._values:
            self._values[meaning] = self.argument((), dtype, weak=isinstance(meaning, Index))
            self.notes[self._values[meaning].value] = meaning
        return self._values[meaning]


def _expression_trace() -> ExpressionTrace:
    if not isinstance(trace := current_trace(), ExpressionTrace):
        raise error(
            "a symbolic index is used outside the function given to bl.compute",
            hint="use it only there, and not within a loop, checkpoint or custom rule inside it",
        )
    return trace


def _affine(name: str, rule: Callable[[Index, Any], Index | None]) -> Any:
    """An operator that gives a `Position` where `rule` can, and an ordinary scalar elsewhere."""

    def method(self: Position, other: Any) -> Tensor:
        if isinstance(other, Position):
            known = other.index if other.index.terms else other.index.constant
        else:
            known = extent(name, other) if isinstance(other, int | Size | np.integer) else None
        result = None if known is None else rule(self.index, known)
        return getattr(Tensor, name)(self, other) if result is None else Position(result)

    return method


def _times(a: Index, b: Index | int) -> Index | None:
    return a * b if not isinstance(b, Index) else None if a.terms else b * a.constant


def _is_divisor(b: Index | int) -> bool:
    return not isinstance(b, Index) and surely(b > 0)


class Position(Symbolic):
    """An index of a tensor expression: a sum of multiples of axes, with // and % by a constant."""

    __slots__ = ("axis", "index")
    shape, dtype = (), np.dtype(np.int64)  # pyright: ignore

    def __init__(self, index: Index, axis: Var | None = None) -> None:
        self.index, self.axis = index, axis

    def traced(self) -> Tracer:
        return _expression_trace().note(self.index, I64)

    def __repr__(self) -> str:
        return f"<index {self.index}>"

    def __index__(self, *args: Any, **options: Any) -> NoReturn:
        raise error(
            f"the symbolic index {self.index} stands for all of its values, and has no single one",
            hint="to index a NumPy array with it, bl.asarray that first; to branch, use bl.where",
        )

    __bool__ = __int__ = __float__ = __array__ = __index__

    def __neg__(self) -> Tensor:  # pyright: ignore[reportIncompatibleVariableOverride]
        return Position(-self.index)

    __add__ = _affine("__add__", lambda a, b: a + b)
    __radd__ = _affine("__radd__", lambda a, b: a + b)
    __sub__ = _affine("__sub__", lambda a, b: a - b)
    __rsub__ = _affine("__rsub__", lambda a, b: b - a)
    __mul__ = _affine("__mul__", _times)
    __rmul__ = _affine("__rmul__", _times)
    __floordiv__ = _affine("__floordiv__", lambda a, b: a // b if _is_divisor(b) else None)
    __mod__ = _affine("__mod__", lambda a, b: a % b if _is_divisor(b) else None)


_serial = itertools.count()


def new_axis(extent: int) -> Var:
    """A variable like no other. Their names sort by age, and none reaches the IR."""
    return Var(f"axis{next(_serial):012}", extent)


def reduce_axis(n: int) -> Any:
    """An index from 0 to below `n`, to pass as the `axis` of a reduction inside `compute`."""
    axis = new_axis(*sizes("reduce_axis", [n]))
    return Position(axis.index, axis)


def reduced_axes(axis: Any) -> tuple[Var, ...] | None:
    """The symbolic axes that a reduction was given; None if it was given ordinary ones."""
    entries = axis if isinstance(axis, tuple | list) else (axis,)
    if not any(isinstance(entry, Position) for entry in entries):
        return None
    axes = [entry.axis for entry in entries if isinstance(entry, Position) and entry.axis]
    if len(set(axes)) != len(entries):
        raise error("a reduction's symbolic axes must be distinct results of bl.reduce_axis")
    return tuple(axes)


def reduce_over(name: str, kind: str, x: Tracer, axes: Sequence[Var]) -> Tracer:
    if x.shape:
        raise error(f"{name} over a symbolic axis needs a scalar, but got {x.type}")
    return _expression_trace().note(Reduction(kind, x.value, tuple(axes), location()), x.element)


def read(x: Tracer, key: Sequence[Any]) -> Tracer:
    """`x[key]`, where the key has a symbolic index."""
    if len(key) != x.ndim:
        raise index_error(
            f"{x.type} needs {x.ndim} indices in a tensor expression, but got {len(key)}"
        )
    indices = []
    for entry, size in zip(key, x.shape):
        if isinstance(entry, int | Size | np.integer):
            at = extent("an index", entry)
            indices.append(Index.of(at + size * (surely(at >= -size) and surely(at < 0))))
        elif isinstance(entry, Position):
            indices.append(entry.index)
        else:
            raise error(
                f"{entry!r} is no affine index of {x.type}",
                hint="add indices, and multiply, // or % them by integers; for indices that are "
                "data, gather with bl.take before bl.compute",
            )
    return _expression_trace().note(Read(value_of(x), tuple(indices), location()), x.settled)
