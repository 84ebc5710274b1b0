"""Writes one phase of a tiling: a loop over chunks, and beside it a last, shorter chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.base import block_of
from ...dialects.interfaces import (
    HasAxisMaps,
    bodies_of,
)
from ...dialects.types import I64, DType, dtype_of, layout_of, shape_of, tensor
from ..editing import mark_recomputed, rewire, splat_of
from .time_axes import chunk_shape

if TYPE_CHECKING:
    from .tiling import Tiling

State = dict[SSAValue, SSAValue]
"""For each result that is built up from chunk to chunk, its value so far."""


class Phase:
    def __init__(self, tiling: Tiling, number: int, wanted: Sequence[SSAValue]) -> None:
        self.tiling, self.is_reversed, self.wanted = tiling, number % 2 == 1, wanted
        needed = {y.owner for y in wanted}
        for op in reversed(tiling.phases):
            if op in needed:
                needed.update(
                    x.owner for at, x in enumerate(op.operands) if tiling.is_streamed(op, at)
                )
        self.ops = [op for op in tiling.phases if op in needed]
        self.stacked = [y for y in wanted if tiling.axes.get(y) == 0 and not tiling.rest]
        self.carries = [
            y for y in wanted if y not in tiling.axes and isinstance(y.owner, ten.ScanOp)
        ]

    def build(self, b: ten.Builder) -> dict[SSAValue, SSAValue]:
        """Returns the new value of each wanted result."""
        tiling = self.tiling
        b.location = next(filter(bodies_of, self.ops), self.ops[0]).location
        state = {y: self._start(b, y) for y in self.wanted if y not in self.stacked}
        if self.is_reversed:
            state = self._last_chunk(b, state)
        state, stacks = self._loop(b, state)
        if not self.is_reversed:
            state = self._last_chunk(b, state)
        tiling.done.update(self.ops)
        return stacks | {y: b.cast(value, dtype_of(y)) for y, value in state.items()}

    def _start(self, b: ten.Builder, y: SSAValue) -> SSAValue:
        op, (shape, dtype) = y.owner, layout_of(y)
        if y in self.tiling.axes:
            return b.full(shape, 0, dtype)
        if isinstance(op, ten.ScanOp):
            return op.inputs[op.results.index(y)]  # pyright: ignore[reportArgumentType]
        assert isinstance(op, HasAxisMaps)
        if op.updated_operand is not None:
            return b.cast(op.operands[op.updated_operand], dtype.accumulator)
        return b.full(shape, ten.identity(self.combiner(op), dtype), dtype.accumulator)

    def combiner(self, op: Operation) -> str:
        combiner = self.tiling.cuts[op].combiner
        assert combiner is not None, f"an axis map of '{op.name}' lacks its combiner"
        return combiner

    def _last_chunk(self, b: ten.Builder, state: State) -> State:
        tiling = self.tiling
        if not tiling.rest:
            return state
        tiling.last_checkpoints |= {y: state[y] for y in self.carries}
        start = b.full((), tiling.count * tiling.steps, I64)
        chunk = _Chunk(self, b, tiling.rest, start, state, tiling.last_checkpoints.__getitem__)
        return chunk.run()

    def _loop(self, b: ten.Builder, state: State) -> tuple[State, dict[SSAValue, SSAValue]]:
        tiling, body = self.tiling, Block(arg_types=[value.type for value in state.values()])
        inner, sequences = ten.Builder(body, b.location), list[SSAValue]()

        def slice_of(sequence: SSAValue) -> SSAValue:
            sequences.append(sequence)
            return body.insert_arg(ten.ScanOp.slice_type(sequence), len(body.args))

        def rows_of(x: SSAValue) -> SSAValue:
            first, *rest = shape_of(x)
            return slice_of(b.reshape(x, [tiling.count, first // tiling.count, *rest]))

        before: State = dict(zip(state, body.args))
        start = slice_of(b.mul(b.iota([tiling.count], 0, I64), tiling.steps))
        chunk = _Chunk(
            self, inner, tiling.steps, start, before, lambda y: slice_of(tiling.checkpoints[y])
        )
        chunk.rows_of = None if tiling.rest else rows_of
        after = chunk.run()
        outputs = [*(before[y] for y in self.carries), *(chunk.values[y] for y in self.stacked)]
        inner.insert(ten.YieldOp(*after.values(), *outputs))

        read = dict.fromkeys(x for op in body.ops for x in op.operands)
        outer = [x for x in read if block_of(x) is not body]
        arguments: State = {x: body.insert_arg(x.type, len(body.args)) for x in outer}
        for op in body.ops:
            rewire(op, arguments)
        loop = ten.ScanOp(tiling.count, [*state.values()], sequences, outer, body, self.is_reversed)
        results = iter(b.insert(loop).results)
        state = {y: next(results) for y in state}
        tiling.checkpoints |= {y: next(results) for y in self.carries}
        return state, {y: b.reshape(next(results), shape_of(y)) for y in self.stacked}


class _Chunk:
    """The ops of a phase, on `steps` steps from the position `start`."""

    def __init__(
        self,
        phase: Phase,
        b: ten.Builder,
        steps: int,
        start: SSAValue,
        state: State,
        checkpoint: Callable[[SSAValue], SSAValue],
    ) -> None:
        self.phase, self.tiling, self.b = phase, phase.tiling, b
        self.steps, self.start, self.state, self.checkpoint = steps, start, dict(state), checkpoint
        self.rows_of: Callable[[SSAValue], SSAValue] | None = None
        """Gives the chunk of a tensor whose first axis is time, without a copy."""
        self.values: dict[SSAValue, SSAValue] = {}

    def run(self) -> State:
        b, tiling = self.b, self.tiling
        for op in self.phase.ops:
            b.location = op.location
            operands = [self._operand(op, at) for at in range(len(op.operands))]
            if isinstance(op, ten.ScanOp):
                new = self._scan(op, operands)
            elif op.results[0] in tiling.axes:
                new = self._map(op, operands)
            else:
                new = self._fold(op, operands)
            if op in tiling.done:
                mark_recomputed([new])
        for y, whole in self.state.items():
            if (axis := tiling.axes.get(y)) is not None:
                part = b.permute(self.values[y], _to_front(y, axis))
                where = [self._positions(y, axis)], [axis], (), "clamp"
                self.state[y] = b.value(ten.ScatterOp("set", whole, part, *where))
        return self.state

    def _shape(self, value: SSAValue, axis: int) -> list[int]:
        return chunk_shape(value, axis, self.steps, self.tiling.length)

    def _positions(self, value: SSAValue, axis: int) -> SSAValue:
        b, extent = self.b, self._shape(value, axis)[axis]
        first = b.broadcast(b.mul(self.start, extent // self.steps), [extent])
        return b.add(b.iota([extent], 0, I64), first)

    def _operand(self, op: Operation, position: int) -> SSAValue:
        b, x, axis = self.b, op.operands[position], self.tiling.cuts[op].operands[position]
        if axis is None:
            return x
        if self.tiling.is_streamed(op, position):
            return self.values[x]
        if (number := splat_of(x)) is not None:
            return b.full(self._shape(x, axis), number, dtype_of(x))
        positions, mode, source = self._positions(x, axis), "clamp", x.owner
        if isinstance(source, ten.PadOp) and _pads_only(source, axis):  # the gradient of y[-1]
            x, positions, mode = source.input, b.sub(positions, source.low.data[axis]), "drop"
        elif axis == 0 and self.rows_of is not None:
            return self.rows_of(x)
        order = _to_front(x, axis)
        rows = b.value(ten.GatherOp(x, [positions], [axis], (), mode))
        return b.permute(rows, ten.inverse_order(order))

    def _scan(self, op: ten.ScanOp, operands: Sequence[SSAValue]) -> Operation:
        count, (_, sequences, invariants) = op.carry_count.data, op.split(operands)
        starts = [self.state.get(y) or self.checkpoint(y) for y in op.results[:count]]
        body, is_reversed = op.body.clone().detach_block(0), op.reverse is not None
        new = self.b.insert(
            ten.ScanOp(self.steps, starts, sequences, invariants, body, is_reversed)
        )
        new.attributes |= op.attributes
        self.values |= zip(op.results, new.results, strict=True)
        self.state |= {y: self.values[y] for y in op.results[:count] if y in self.state}
        return new

    def _map(self, op: Operation, operands: Sequence[SSAValue]) -> Operation:
        b, (y,) = self.b, op.results
        shape, axis = self._shape(y, self.tiling.axes[y]), self.tiling.axes[y]
        new = self._resized(op, operands, shape, dtype_of(y))
        self.values[y] = new.results[0]
        if isinstance(op, ten.IotaOp) and op.axis.data == axis:
            self.values[y] = b.broadcast(
                b.cast(self._positions(y, axis), dtype_of(y)), shape, [axis]
            )
        return new

    def _fold(self, op: Operation, operands: list[SSAValue]) -> Operation:
        """16-bit floats are combined in f32, and rounded once at the end."""
        b, (y,) = self.b, op.results
        assert isinstance(op, HasAxisMaps)
        dtype, total = dtype_of(y), op.updated_operand
        if total is not None:
            operands[total] = self.state[y]
        if not op.widens:
            operands = [
                b.cast(x, dtype.accumulator) if dtype_of(x) is dtype else x for x in operands
            ]
        new = self._resized(op, operands, shape_of(y), dtype.accumulator)
        (part,) = new.results
        self.state[y] = (
            b.apply(self.phase.combiner(op), self.state[y], part) if total is None else part
        )
        return new

    def _resized(
        self, op: Operation, operands: Sequence[SSAValue], shape: Sequence[int], dtype: DType
    ) -> Operation:
        assert isinstance(op, HasAxisMaps)
        new = self.b.insert(op.resized(operands, [tensor(shape, dtype)]))
        new.attributes |= op.attributes
        return new


def _to_front(value: SSAValue, axis: int) -> list[int]:
    return [axis, *(each for each in range(len(shape_of(value))) if each != axis)]


def _pads_only(op: ten.PadOp, axis: int) -> bool:
    shapes = zip(shape_of(op.input), shape_of(op.result), strict=True)
    others_stay = all(old == new for at, (old, new) in enumerate(shapes) if at != axis)
    is_plain = splat_of(op.value) == 0 and not any(op.interior.data)
    return is_plain and others_stay and 0 not in shape_of(op.input)
