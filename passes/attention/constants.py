"""What is known of a scale, a fill or a mask before the program runs.

A mask is studied by its diagonals, so that the work is linear in the length.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from xdsl.ir import BlockArgument, SSAValue

from ...dialects import grad, ten
from ...dialects.index import ZERO, Guard, Index, Var, flatten
from ...dialects.ten.movement import Movement
from ...dialects.types import BOOL, I64, count_of, dtype_of, shape_of
from ..fuse.elements import Elements, Guards, Indices
from ..fuse.stored import MAX_DEPTH, Expression
from ..nests import Apply, Buffer, Const, Load, Node, Position, ancestors

Array = NDArray[Any]
Known = Array | Index | None
"""One element for all or for each diagonal; an integer that follows from the position; nothing."""

_SEEN_THROUGH = (ten.Elementwise, Movement, ten.PadOp, ten.IotaOp)
_MOST_DIAGONALS = 1 << 23  # of a longer mask nothing is known, and it is applied as it is


def number_of(value: SSAValue) -> float | None:
    """The number that fills `value`, if that is known."""
    point = [Var(f"a{axis}", extent).index for axis, extent in enumerate(shape_of(value))]
    found = Diagonals(value, point, Var("i", 1), Var("j", 1)).values
    return float(found.item()) if found is not None else None


class Diagonals:
    """A tensor's element at `point`, as a function of i - j, from the top right to bottom left."""

    def __init__(self, value: SSAValue, point: Sequence[Index], i: Var, j: Var) -> None:
        self.i, self.j, self.flow = i, j, _Unstored()
        is_studied = i.extent + j.extent <= _MOST_DIAGONALS
        self.differences = np.arange(1 - j.extent, i.extent) if is_studied else np.arange(0)
        self.root = self.flow.element(value, tuple(point))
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
        if index != (self.i.index - self.j.index) * step + index.constant:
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
            case Load() if not node.access.guards and node.buffer in self.flow.arrays:
                return self._read(self.flow.arrays[node.buffer], node.offset)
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
            if (values := self._along(guard.index)) is None:
                return None
            holds = holds & (guard.low <= values) & (values < guard.high)
        return holds

    def _read(self, flat: Array, offset: Index) -> Known:
        i, j = self.i, self.j
        if not offset.is_linear or not offset.variables <= {i, j}:
            return None
        steps = [offset.stride(axis) or 0 for axis in (i, j)]
        extents = [axis.extent if step else 1 for axis, step in zip((i, j), steps, strict=True)]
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
        """Sums and comparisons of positions, where their type holds them exactly."""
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
        else:
            return None
        return result if result.terms and _is_exact(result, node) else None


def _is_exact(index: Index, node: Node) -> bool:
    dtype = node.dtype
    limit = (1 << 24 if dtype.bytes > 2 else 256) if dtype.is_float else 1 << 48
    return max(dtype.lowest, -limit) <= index.low and index.high <= min(dtype.highest, limit)


class _Unstored(Elements):
    """Computes each element as far as it can, also from outside the body that it is used in."""

    def __init__(self) -> None:
        super().__init__(defaultdict(Expression), lambda x: Buffer(count_of(x), dtype_of(x)))
        self.arrays: dict[Buffer, Array] = {}
        self.depth = 0

    def element(self, value: SSAValue, at: Indices, guards: Guards = ()) -> Node:
        value, is_fixed = _origin(value)
        op = value.owner
        is_splat = isinstance(op, ten.ConstantOp) and op.is_splat
        if is_fixed and (is_splat or isinstance(op, _SEEN_THROUGH)) and self.depth < MAX_DEPTH:
            self.depth += 1
            node = super().element(value, at, guards)
            self.depth -= 1
            return node
        buffer = self.buffer_of(value)
        if is_fixed and isinstance(op, ten.ConstantOp):
            self.arrays[buffer] = op.array().reshape(-1)
            return self.load(buffer, flatten(at, shape_of(value)), guards)
        return self.load(buffer, ZERO)


def _origin(value: SSAValue) -> tuple[SSAValue, bool]:
    """What a body's argument always is, and whether no gradient is asked of it on the way."""
    while not is_variable(value):
        owner = value.owner.parent_op() if isinstance(value, BlockArgument) else None
        if isinstance(owner, ten.ScanOp) and value in owner.split(owner.body.block.args)[2]:
            value = owner.operands[owner.body.block.args.index(value)]  # pyright: ignore[reportArgumentType]
        elif isinstance(owner, grad.CheckpointOp) and isinstance(value, BlockArgument):
            value = owner.operands[value.index]
        else:
            return value, True
    return value, False


def is_variable(value: SSAValue) -> bool:
    """Whether a request for a gradient names `value`, so that no rewrite may go around it."""
    return any(isinstance(use.operation, grad.OfOp) for use in value.uses)
