"""Evaluates `ten.compute` in NumPy without holding its whole iteration space.

Each value of the body spans only the axes that it depends on. A product that is summed becomes
a contraction of its factors, so a convolution costs its windows and one matmul. Where a value is
still large, the space is halved until it is not.
"""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.index import FloorDiv, Index, Mod, Var
from ...dialects.index_syntax import Access
from ...dialects.types import dtype_of, layout_of
from .numerics import Array, combined, contract, reduce, rounded

MOST_ELEMENTS = 1 << 23
Box = dict[Var, range]  # a part of the iteration space


def evaluate_compute(op: ten.ComputeOp, *inputs: Array) -> Array:
    shape, dtype = layout_of(op.result)
    box = {axis: range(axis.extent) for axis in op.axes.data + op.over.data}
    if not all(box.values()):
        return np.full(shape, ten.identity(op.kind.data, dtype) if op.kind else 0, dtype.numpy)
    return rounded(_Expression(op, inputs).over(box), dtype)


class _Expression:
    def __init__(self, op: ten.ComputeOp, inputs: tuple[Array, ...]) -> None:
        self.op, self.inputs = op, inputs
        self.kind = op.kind.data if op.kind else None
        *self.ops, terminator = op.body.block.ops
        self.result = terminator.operands[0]
        self.factors = self._summed_factors()
        self.spans: dict[SSAValue, frozenset[Var]] = {
            argument: access.variables
            for argument, access in zip(op.body.block.args, op.accesses, strict=True)
        }
        if self.factors:
            self.ops.pop()
        for each in self.ops:
            self.spans[each.results[0]] = frozenset().union(*(self.spans[x] for x in each.operands))

    def _summed_factors(self) -> tuple[SSAValue, ...]:
        """The factors, if the body ends in a product that is summed and rounds no coarser."""
        dtype = dtype_of(self.result)
        is_product = bool(self.ops) and isinstance(self.ops[-1], ten.MulOp)
        if self.kind != "add" or not is_product or dtype.accumulator is not dtype:
            return ()
        return tuple(self.ops[-1].operands) if self.ops[-1].results[0] is self.result else ()

    def over(self, box: Box) -> Array:
        """The result on the box's kept axes, combined over its others."""
        size = lambda span: prod(len(box[axis]) for axis in span)
        largest = max(self.spans.values(), key=size)
        if size(largest) <= MOST_ELEMENTS:
            return self._at_once(box)
        axis = max((each for each in box if each in largest), key=lambda each: len(box[each]))
        middle = len(box[axis]) // 2
        halves = [
            self.over(box | {axis: part}) for part in (box[axis][:middle], box[axis][middle:])
        ]
        if axis in self.op.axes.data:
            return np.concatenate(halves, self.op.axes.data.index(axis))
        assert self.kind is not None
        return combined(self.kind, np.ufunc.__call__, *halves)

    def _at_once(self, box: Box) -> Array:
        steps = (np.arange(part.start, part.stop) for part in box.values())
        grid = dict(zip(box, np.ix_(*steps), strict=True))
        reads = zip(self.op.body.block.args, self.inputs, self.op.accesses, strict=True)
        values: dict[SSAValue, Array] = {arg: _read(x, access, grid) for arg, x, access in reads}
        for op in self.ops:
            if isinstance(op, ten.ConstantOp):
                values[op.result] = op.array()
                continue
            if isinstance(op, ten.SizeOp):
                values[op.result] = np.array(op.value.data, np.int64)
                continue
            assert isinstance(op, ten.Elementwise)
            operands = [values[each] for each in op.inputs]
            values[op.result] = op.evaluate(operands, dtype_of(op.inputs[-1]), dtype_of(op.result))
        shape, kept = tuple(map(len, box.values())), len(self.op.axes.data)
        if self.factors:
            return _sum_of_products(values[self.factors[0]], values[self.factors[1]], shape, kept)
        whole = np.broadcast_to(values[self.result], shape)
        return reduce(self.kind, whole, range(kept, len(shape))) if self.kind else whole


def _sum_of_products(lhs: Array, rhs: Array, shape: tuple[int, ...], kept: int) -> Array:
    """(lhs * rhs).sum(axes from `kept` on), where both broadcast to `shape`."""
    rank = len(shape)
    own = [(1,) * (rank - x.ndim) + x.shape for x in (lhs, rhs)]
    factors: list[Array] = []
    terms: list[list[int]] = []
    for x, sizes in zip((lhs, rhs), own, strict=True):
        full = sizes[:kept] + shape[kept:]
        terms.append([axis for axis in range(rank) if full[axis] != 1])
        factors.append(np.broadcast_to(x, full).squeeze())
    spanned = [axis for axis in range(kept) if axis in terms[0] + terms[1]]
    total = contract(factors[0], factors[1], terms[0], terms[1], spanned)
    missing = [axis for axis in range(kept) if axis not in spanned]
    return np.broadcast_to(np.expand_dims(total, missing), shape[:kept])


def _read(x: Array, access: Access, grid: dict[Var, Array]) -> Array:
    zero = np.zeros((), x.dtype)
    if x.size == 0:
        return zero
    indices = [_index(index, grid) for index in access.indices]
    if not access.guards:
        return np.asarray(x[tuple(indices)])
    holds = np.True_
    for guard in access.guards:
        index = _index(guard.index, grid)
        holds = holds & (guard.low <= index) & (index < guard.high)
    safe = (np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=True))
    return np.where(holds, x[tuple(safe)], zero)


def _index(index: Index, grid: dict[Var, Array]) -> Array:
    total = np.asarray(index.constant)
    for atom, factor in index.terms:
        if isinstance(atom, FloorDiv):
            total = total + factor * (_index(atom.of, grid) // atom.divisor)
        elif isinstance(atom, Mod):
            total = total + factor * (_index(atom.of, grid) % atom.divisor)
        else:
            assert isinstance(atom, Var)
            total = total + factor * grid[atom]
    return total
