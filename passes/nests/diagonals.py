"""Evaluates a node of two axes at compile time, if it is the same along each diagonal (Toeplitz).

So the work on a causal or sliding-window mask is linear in the length.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ...dialects import ten
from ...dialects.index import Guard, Index, Var
from ...dialects.sizes import bound, varies
from ...dialects.types import BOOL, I64
from .nodes import Apply, Buffer, Const, Load, Node, Position, ancestors

Array = NDArray[Any]
Known = Array | Index | None
"""One element for all or for each diagonal; an integer that follows from the position; nothing."""

_MOST_DIAGONALS = 1 << 23  # of a longer mask nothing is known, and it is applied as it is


class Diagonals:
    """A node as a function of i - j, from the top right to the bottom left.

    `arrays` holds the elements of the buffers that are constant.
    """

    def __init__(
        self, root: Node, i: Var, j: Var, arrays: Mapping[Buffer, Array] | None = None
    ) -> None:
        self.root, self.i, self.j, self.arrays = root, i, j, arrays or {}
        is_studied = i.high + j.high < _MOST_DIAGONALS
        self.differences = np.arange(-j.high, i.high + 1) if is_studied else np.arange(0)
        self.known: dict[Node, Known] = {}
        for node in ancestors([self.root]):
            self.known[node] = self._evaluate(node) if is_studied else None

    @property
    def values(self) -> Array | None:
        return self._spread(self.root)

    def is_causal(self, seen: bool) -> bool:
        """Whether a mask can have the value `seen` only where j <= i, whatever else it needs."""
        pending, visited = [(self.root, seen)], set[tuple[Node, bool]]()
        while pending:
            visited.add(pending[-1])
            node, truth = pending.pop()
            if (values := self._spread(node)) is not None:
                if not (values[self.differences < 0] == truth).any():
                    return True
            elif isinstance(node, Apply) and node.dtype is BOOL:
                if node.op is ten.NotOp:
                    pending.append((node.args[0], not truth))
                elif node.op is (ten.AndOp if truth else ten.OrOp):
                    pending += ((x, truth) for x in node.args if (x, truth) not in visited)
        return False

    def _spread(self, node: Node) -> Array | None:
        found = self.known[node]
        if isinstance(found, Index):
            found = self._along(found)
            return found if found is None else ten.CastOp.evaluate([found], I64, node.dtype)
        return found if found is None else np.broadcast_to(found, self.differences.shape)

    def _along(self, index: Index) -> Array | None:
        step = index.stride(self.i) or 0
        if index.has_sizes or index != (self.i.index - self.j.index) * step + index.constant:
            return None
        return self.differences * step + index.constant

    def _evaluate(self, node: Node) -> Known:
        match node:
            case Const():
                return np.frombuffer(node.data, node.dtype.numpy)
            case Position() if node.access.indices:
                return node.offset
            case Position():
                return self._holds(node.access.guards)
            case Load() if not node.access.guards and node.buffer in self.arrays:
                return self._read(self.arrays[node.buffer], node.offset)
            case Apply():
                if (found := self._on_indices(node)) is not None:
                    return found
                inputs = [x for arg in node.args if (x := self._spread(arg)) is not None]
                if len(inputs) == len(node.args):
                    return node.op.evaluate(inputs, node.args[-1].dtype, node.dtype)
        return None

    def _holds(self, guards: Sequence[Guard]) -> Array | None:
        holds = np.ones(1, bool)
        for guard in guards:
            values = self._along(guard.index)
            if values is None or varies(guard.low) or varies(guard.high):
                return None
            holds = holds & (guard.low <= values) & (values < guard.high)
        return holds

    def _read(self, flat: Array, offset: Index) -> Known:
        i, j = self.i, self.j
        if offset.has_sizes or not offset.is_linear or not offset.variables <= {i, j}:
            return None
        if any(axis.high >= bound(axis.extent) for axis in offset.variables):
            return None
        steps = [offset.stride(axis) or 0 for axis in (i, j)]
        extents = [axis.high + 1 if step else 1 for axis, step in zip((i, j), steps, strict=True)]
        matrix = as_strided(flat[offset.constant :], extents, [n * flat.itemsize for n in steps])
        if matrix.size == 1:
            return matrix.reshape(1)
        if 1 in extents:
            line, axis = matrix.reshape(-1), i if steps[0] else j
            counts = line.dtype.kind in "iu" and (np.diff(line.astype(np.int64)) == 1).all()
            return axis.index + int(line[0]) if counts else None
        if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
            return None
        return np.concatenate([matrix[0, :0:-1], matrix[:, 0]])

    def _on_indices(self, node: Apply) -> Known:
        """Sums, comparisons and idle clamps of positions, where their type holds them exactly."""
        indices: list[Index] = []
        for arg in node.args:
            found = self.known[arg]
            if isinstance(arg, Const) and float(arg.value).is_integer():
                found = Index.of(int(arg.value))
            if not isinstance(found, Index) or not _is_exact(found, arg):
                return None
            indices.append(found)
        if node.op.SIGNATURE == "compare":
            gap = self._along(indices[0] - indices[1])
            return gap if gap is None else node.op.evaluate([gap, gap * 0], I64, BOOL)
        if node.op in (ten.AddOp, ten.SubOp):
            result = indices[0] + indices[1] * (1 if node.op is ten.AddOp else -1)
        elif node.op is ten.CastOp:
            result = indices[0]
        elif node.op in (ten.MinOp, ten.MaxOp):
            least, most = sorted(indices, key=lambda index: index.high)
            if least.high > most.low:
                return None
            result = least if node.op is ten.MinOp else most
        else:
            return None
        return result if result.terms and _is_exact(result, node) else None


def _is_exact(index: Index, node: Node) -> bool:
    dtype = node.dtype
    limit = (1 << 24 if dtype.bytes > 2 else 256) if dtype.is_float else 1 << 48
    return max(dtype.lowest, -limit) <= index.low and index.high <= min(dtype.highest, limit)
