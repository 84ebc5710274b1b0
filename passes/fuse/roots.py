"""The nests that compute one stored tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from ...dialects import ten
from ...dialects.index import Index, Var, flatten
from ...dialects.index_syntax import Access
from ...dialects.types import DType, count_of, dtype_of, shape_of
from ..nests import Apply, Buffer, Cumulate, Dot, Nest, Node, Reduce, Store, Symbol, volume
from .elements import Elements, Indices, narrowest
from .stored import is_one_hot


@dataclass
class Roots:
    """Builds nests. `starts` gives, for a buffer that a scatter updates, the one it starts from."""

    numbers: Iterator[int] = field(default_factory=itertools.count)
    starts: dict[Buffer, Buffer] = field(default_factory=dict[Buffer, Buffer])

    def axes(self, shape: Iterable[int]) -> tuple[Var, ...]:
        return tuple(Var(f"a{next(self.numbers)}", extent) for extent in shape)

    def nests(self, flow: Elements, value: SSAValue) -> list[Nest]:
        op = value.owner
        assert isinstance(op, Operation)
        flow.location = op.location
        if isinstance(op, ten.ConcatOp):
            return list(self._concat(flow, op))
        if isinstance(op, ten.ScatterOp) and not is_one_hot(op):
            return self._scatter(flow, op)
        axes = self.axes(shape_of(value))
        at, over = _indices(axes), ()
        match op:
            case ten.ReduceOp():
                over = self.axes(shape_of(op.input)[axis] for axis in op.axes.data)
                node = _reduce(flow, op, at, over)
            case ten.ContractOp():
                named = dict(zip(op.terms[2], axes, strict=True))
                summed = [letter for letter in op.extents if letter not in named]
                over = self.axes(op.extents[letter] for letter in summed)
                named |= zip(summed, over, strict=True)
                lhs, rhs = (
                    flow.element(operand, _indices([named[letter] for letter in term]))
                    for operand, term in zip(op.operands, op.terms, strict=False)
                )
                node = _sum_of_products(flow, lhs, rhs, over, op.flops, op.tf32 is not None)
            case ten.ComputeOp() if op.kind and op.over.data:
                over = self.axes(axis.extent for axis in op.over.data)
                point = dict(zip(op.axes.data + op.over.data, at + _indices(over), strict=True))
                node = _compute(flow, op, op.kind.data, flow.body(op, point), over)
            case ten.CumulateOp():
                node, axis = flow.element(op.input, at), axes[op.axis.data]
                if axis.extent > 1:
                    wide = flow.cast(node, node.dtype.accumulator)
                    node = flow.add(Cumulate(op.kind.data, wide, axis, op.reverse is not None))
            case _:
                node = flow.computed(value, at)
        node = flow.cast(node, dtype_of(value))
        store = flow.store(flow.buffer_of(value), flatten(at, shape_of(value)), node)
        return [_nest(axes + (over if volume(over) else ()), store)]

    def _concat(self, flow: Elements, op: ten.ConcatOp) -> Iterator[Nest]:
        start, axis = 0, op.axis.data
        for input in filter(count_of, op.inputs):
            axes = self.axes(shape_of(input))
            at = _indices(axes)
            offset = flatten((*at[:axis], at[axis] + start, *at[axis + 1 :]), shape_of(op.result))
            yield _nest(
                axes, flow.store(flow.buffer_of(op.result), offset, flow.element(input, at))
            )
            start += axes[axis].extent

    def _scatter(self, flow: Elements, op: ten.ScatterOp) -> list[Nest]:
        start, result = flow.buffer_of(op.input), flow.buffer_of(op.result)
        if not count_of(op.updates):
            return [self._converted(flow, start, result)]
        axes = self.axes(shape_of(op.updates))
        address, valid = flow.address(op, op.indices, _indices(axes), ())
        listed = axes[len(op.batch_axes) : len(shape_of(op.indices[0]))]
        over = tuple(a for a in listed if a.extent > 1 and not any(_tells(i, a) for i in address))
        kind = None if op.kind.data == "set" else op.kind.data
        target, before, after = result, [], []
        if over and kind in ("add", "mul") and result.dtype.accumulator is not result.dtype:
            wide, target = (Buffer(result.count, result.dtype.accumulator) for _ in range(2))
            before, after = (
                [self._converted(flow, start, wide)],
                [self._converted(flow, target, result)],
            )
            start = wide
        self.starts[target] = start
        update = flow.cast(flow.element(op.updates, _indices(axes)), target.dtype)
        access = Access((flatten(address, shape_of(op.result)),), valid)
        symbols = (each.check for each in access.variables if isinstance(each, Symbol))
        update = flow.with_checks(update, symbols)
        return [*before, _nest(axes, flow.add(Store(target, access, update, kind, over))), *after]

    def _converted(self, flow: Elements, source: Buffer, target: Buffer) -> Nest:
        (axis,) = self.axes([source.count])
        value = flow.cast(flow.load(source, axis.index), target.dtype)
        return _nest([axis], flow.store(target, axis.index, value))


def _indices(axes: Sequence[Var]) -> Indices:
    return tuple(axis.index for axis in axes)


def _nest(axes: Sequence[Var], store: Store) -> Nest:
    return Nest(tuple(axis for axis in axes if axis.extent > 1), (store,)).normalized()


def _tells(index: Index, axis: Var) -> bool:
    """Whether `index` differs for each point of `axis`, whatever the other axes are."""
    others = index.variables - {axis}
    fixed = all(isinstance(other, Symbol) and not other.check.axes for other in others)
    return fixed and bool(index.stride(axis))


def _fold(flow: Elements, kind: str, node: Node, over: Sequence[Var], flops: int = 0) -> Node:
    node = flow.cast(node, node.dtype.accumulator)
    if volume(over) <= 1:
        return node if volume(over) else flow.const(ten.identity(kind, node.dtype), node.dtype)
    return flow.add(Reduce(kind, node, tuple(axis for axis in over if axis.extent > 1), flops))


def _reduce(flow: Elements, op: ten.ReduceOp, at: Indices, over: Sequence[Var]) -> Node:
    kept, reduced = iter(at), dict(zip(op.axes.data, _indices(over), strict=True))
    source = (reduced.get(axis) or next(kept) for axis in range(len(shape_of(op.input))))
    kind, node = op.kind.data, flow.element(op.input, tuple(source))
    if not kind.startswith("arg"):
        return _fold(flow, kind, node, over)
    # argmax(x) = min(i where x[i] is max(x) or a NaN)
    node, index = flow.cast(node, node.dtype.accumulator), over[0].index
    wins = flow.apply("eq", node, _fold(flow, kind.removeprefix("arg"), node, over))
    if node.dtype.is_float:
        wins = flow.apply("or", wins, flow.apply("ne", node, node))
    position = flow.position(index, narrowest(index))
    last = flow.const(index.high, position.dtype)
    return _fold(flow, "min", flow.apply("select", wins, position, last), over)


def _compute(flow: Elements, op: ten.ComputeOp, kind: str, node: Node, over: Sequence[Var]) -> Node:
    # A product of 16-bit floats rounds before it is added, and that of a dot does not.
    exact = node.dtype.accumulator is node.dtype
    if op.flops and exact and isinstance(node, Apply) and node.op is ten.MulOp:
        lhs, rhs = node.args
        if op.multiplies_reads and (narrow := dtype_of(op.inputs[0])) is not node.dtype:
            # A dot widens its operands itself, and tensor cores need them in 16 bits.
            lhs, rhs = (_before_widening(flow, factor, narrow) for factor in node.args)
        return _sum_of_products(flow, lhs, rhs, over, op.flops)
    return _fold(flow, kind, node, over, op.flops)


def _before_widening(flow: Elements, node: Node, dtype: DType) -> Node:
    is_cast = isinstance(node, Apply) and node.op is ten.CastOp
    return flow.cast(node.args[0] if is_cast else node, dtype)


def _sum_of_products(
    flow: Elements, lhs: Node, rhs: Node, over: Sequence[Var], flops: int, tf32: bool = False
) -> Node:
    """A dot if both operands are used many times over; else a reduction, which fuses better."""
    left, right = (volume(x.axes.difference(y.axes, over)) for x, y in ((lhs, rhs), (rhs, lhs)))
    if lhs.dtype.is_float and min(left, right, volume(over)) > 1:
        return flow.add(Dot(lhs, rhs, tuple(axis for axis in over if axis.extent > 1), flops, tf32))
    wide = lhs.dtype.accumulator
    return _fold(
        flow, "add", flow.apply("mul", flow.cast(lhs, wide), flow.cast(rhs, wide)), over, flops
    )
