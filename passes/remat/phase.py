"""Writes each phase of a chunking: a loop over chunks, and beside it a last, shorter chunk."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Attribute, Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.base import block_of
from ...dialects.interfaces import (
    HasAxisMaps,
    bodies_of,
)
from ...dialects.types import I64, dtype_of, layout_of, shape_of, tensor
from ..attention.decomposition import decompose_attention
from ..costs import is_view
from ..editing import ancestors, body_ops, copy, erase, mark_recomputed, rewire, splat_of, users
from .axes import chunk_shape
from .chunking import Chunking

State = dict[SSAValue, SSAValue]
"""For each result that is built up from chunk to chunk, its value so far."""


def write_phases(chunking: Chunking) -> None:
    """Replaces the ops that are cut by one loop for each phase."""
    block = chunking.block
    untouched = [op for op in block.ops if op not in chunking.cuts]
    sums = {} if chunking.has_loops else _running_sums(chunking)
    starts = {y: next(x for x in op.operands if x is not y) for y, op in sums.items()}
    wholes: State = {}
    for number, wanted in chunking.wanted.items():
        wholes |= _Phase(chunking, number, wanted, starts).build(ten.Builder(untouched[-1]))
    wholes |= {op.results[0]: wholes[y] for y, op in sums.items()}
    for op in block.ops:
        rewire(op, wholes)
    # The new ops stand last: move each to before its first user.
    kept = (wholes.get(y, y) for op in untouched for y in op.results)
    order = ancestors([*kept, *untouched[-1].operands], lambda x: x.owner is block)
    for op in {*body_ops(block)} - {*order}:
        erase(op)
    for op in order:
        block.insert_op_before(block.detach_op(op), untouched[-1])
    decompose_attention(block)  # a chunk may have a single query


def _running_sums(chunking: Chunking) -> dict[SSAValue, Operation]:
    """Each sum over the chunks that is only added to an earlier value, and that addition.

    The sum can start from that value. So a loop inside a loop needs no total of its own.
    """
    ops = body_ops(chunking.block)
    earlier = {chunking.block, *ops[: ops.index(next(iter(chunking.phases)))]}
    sums: dict[SSAValue, Operation] = {}
    for op, cut in chunking.cuts.items():
        y, dtype = op.results[0], dtype_of(op.results[0])
        assert isinstance(op, HasAxisMaps)
        is_sum = cut.results == (None,) and cut.combiner == "add" and op.updated_operand is None
        if is_sum and dtype.accumulator is dtype and y.has_one_use():
            (user,) = users(y)
            is_plain = isinstance(user, ten.AddOp) and user not in chunking.cuts
            if is_plain and any(x.owner in earlier for x in user.operands):
                sums[y] = user
    return sums


class _Phase:
    def __init__(
        self, chunking: Chunking, number: int, wanted: Sequence[SSAValue], starts: State
    ) -> None:
        self.starts = starts
        self.chunking, self.is_reversed, self.wanted = chunking, number % 2 == 1, wanted
        self.ops = chunking.ops_for(wanted)
        self.stacked = [y for y in wanted if chunking.axes.get(y) == 0 and not chunking.rest]
        self.carries = [
            y for y in wanted if y not in chunking.axes and isinstance(y.owner, ten.ScanOp)
        ]

    def build(self, b: ten.Builder) -> dict[SSAValue, SSAValue]:
        """Returns the new value of each wanted result."""
        chunking = self.chunking
        b.location = next(filter(bodies_of, self.ops), self.ops[0]).location
        state = {y: self._start(b, y) for y in self.wanted if y not in self.stacked}
        if self.is_reversed:
            state = self._last_chunk(b, state)
        state, stacks = self._loop(b, state)
        if not self.is_reversed:
            state = self._last_chunk(b, state)
        chunking.done.update(self.ops)
        return stacks | {y: b.cast(value, dtype_of(y)) for y, value in state.items()}

    def _start(self, b: ten.Builder, y: SSAValue) -> SSAValue:
        op, (shape, dtype) = y.owner, layout_of(y)
        if y in self.starts:
            return self.starts[y]
        if y in self.chunking.axes:
            return b.full(shape, 0, dtype)
        if isinstance(op, ten.ScanOp):
            return op.inputs[op.results.index(y)]  # pyright: ignore[reportArgumentType]
        assert isinstance(op, HasAxisMaps)
        if op.updated_operand is not None:
            return b.cast(op.operands[op.updated_operand], dtype.accumulator)
        return b.full(shape, ten.identity(self.combiner(op), dtype), dtype.accumulator)

    def combiner(self, op: Operation) -> str:
        combiner = self.chunking.cuts[op].combiner
        assert combiner is not None, f"an axis map of '{op.name}' lacks its combiner"
        return combiner

    def _last_chunk(self, b: ten.Builder, state: State) -> State:
        chunking = self.chunking
        if not chunking.rest:
            return state
        chunking.last_checkpoints |= {y: state[y] for y in self.carries}
        start = b.full((), chunking.count * chunking.steps, I64)
        chunk = _Chunk(self, b, chunking.rest, start, state, chunking.last_checkpoints.__getitem__)
        return chunk.run()

    def _loop(self, b: ten.Builder, state: State) -> tuple[State, dict[SSAValue, SSAValue]]:
        chunking, body = self.chunking, Block(arg_types=[value.type for value in state.values()])
        inner, sequences = ten.Builder(body, b.location), list[SSAValue]()

        def slice_of(sequence: SSAValue) -> SSAValue:
            sequences.append(sequence)
            return body.insert_arg(ten.ScanOp.slice_type(sequence), len(body.args))

        def rows_of(x: SSAValue) -> SSAValue:
            first, *rest = shape_of(x)
            return slice_of(b.reshape(x, [chunking.count, first // chunking.count, *rest]))

        before: State = dict(zip(state, body.args))
        start = slice_of(b.mul(b.iota([chunking.count], 0, I64), chunking.steps))
        chunk = _Chunk(
            self, inner, chunking.steps, start, before, lambda y: slice_of(chunking.checkpoints[y])
        )
        chunk.rows_of = None if chunking.rest else rows_of
        after = chunk.run()
        outputs = [*(before[y] for y in self.carries), *(chunk.values[y] for y in self.stacked)]
        inner.insert(ten.YieldOp(*after.values(), *outputs))

        read = dict.fromkeys(x for op in body.ops for x in op.operands)
        outer = [x for x in read if block_of(x) is not body]
        arguments: State = {x: body.insert_arg(x.type, len(body.args)) for x in outer}
        for op in body.ops:
            rewire(op, arguments)
        loop = ten.ScanOp(
            chunking.count, [*state.values()], sequences, outer, body, self.is_reversed
        )
        if not chunking.has_loops:
            loop.attributes[ten.CHUNKS] = UnitAttr()
        results = iter(b.insert(loop).results)
        state = {y: next(results) for y in state}
        chunking.checkpoints |= {y: next(results) for y in self.carries}
        return state, {y: b.reshape(next(results), shape_of(y)) for y in self.stacked}


class _Chunk:
    """The ops of a phase, on `steps` steps from the position `start`."""

    def __init__(
        self,
        phase: _Phase,
        b: ten.Builder,
        steps: int,
        start: SSAValue,
        state: State,
        checkpoint: Callable[[SSAValue], SSAValue],
    ) -> None:
        self.phase, self.chunking, self.b = phase, phase.chunking, b
        self.steps, self.start, self.state, self.checkpoint = steps, start, dict(state), checkpoint
        self.rows_of: Callable[[SSAValue], SSAValue] | None = None
        """Gives the chunk of a tensor whose first axis is time, without a copy."""
        self.values: dict[SSAValue, SSAValue] = {}
        self.parts: dict[tuple[SSAValue, int], SSAValue] = {}
        """The chunks of whole tensors, along an axis."""

    def run(self) -> State:
        b, chunking = self.b, self.chunking
        for op in self.phase.ops:
            b.location = op.location
            operands = [self._operand(op, at) for at in range(len(op.operands))]
            if isinstance(op, ten.ScanOp):
                new = self._scan(op, operands)
            elif op.results[0] in chunking.axes:
                new = self._map(op, operands)
            else:
                new = self._fold(op, operands)
            if op in chunking.done:
                mark_recomputed([new])
        for y, whole in self.state.items():
            if (axis := chunking.axes.get(y)) is not None:
                part = b.permute(self.values[y], _to_front(y, axis))
                where = [self._positions(y, axis)], [axis], (), "clamp"
                self.state[y] = b.value(ten.ScatterOp("set", whole, part, *where))
        return self.state

    def _shape(self, value: SSAValue, axis: int) -> list[int]:
        return chunk_shape(value, axis, self.steps, self.chunking.length)

    def _positions(self, value: SSAValue, axis: int) -> SSAValue:
        b, extent = self.b, self._shape(value, axis)[axis]
        per_step = shape_of(value)[axis] // self.chunking.length
        first = b.broadcast(b.mul(self.start, per_step), [extent])
        return b.add(b.iota([extent], 0, I64), first)

    def _operand(self, op: Operation, position: int) -> SSAValue:
        x, axis = op.operands[position], self.chunking.cuts[op].operands[position]
        if axis is None:
            return x if self.chunking.has_loops else self._whole(x)
        if self.chunking.is_streamed(op, position):
            return self.values[x]
        if (x, axis) not in self.parts:
            self.parts[x, axis] = self._part(x, axis)
        return self.parts[x, axis]

    def _part(self, x: SSAValue, axis: int) -> SSAValue:
        b = self.b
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

    def _whole(self, x: SSAValue) -> SSAValue:
        """A view is taken inside the loop, since an operand of the loop would be a copy."""
        if not is_view(op := x.owner) or op in self.chunking.cuts:
            return x
        return copy(self.b, op, {op.input: self._whole(op.input)}).results[0]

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
        b, axes = self.b, self.chunking.axes
        types = [tensor(self._shape(y, axes[y]), dtype_of(y)) for y in op.results]
        new = self._resized(op, operands, types)
        self.values |= zip(op.results, new.results, strict=True)
        if isinstance(op, ten.IotaOp) and (axis := op.axis.data) == axes[y := op.result]:
            positions = b.cast(self._positions(y, axis), dtype_of(y))
            self.values[y] = b.broadcast(positions, shape_of(types[0]), [axis])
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
        new = self._resized(op, operands, [tensor(shape_of(y), dtype.accumulator)])
        (part,) = new.results
        self.state[y] = (
            b.apply(self.phase.combiner(op), self.state[y], part) if total is None else part
        )
        return new

    def _resized(
        self, op: Operation, operands: Sequence[SSAValue], types: Sequence[Attribute]
    ) -> Operation:
        assert isinstance(op, HasAxisMaps)
        new = self.b.insert(op.resized(operands, types))
        new.attributes |= op.attributes
        return new


def _to_front(value: SSAValue, axis: int) -> list[int]:
    return [axis, *(each for each in range(len(shape_of(value))) if each != axis)]


def _pads_only(op: ten.PadOp, axis: int) -> bool:
    shapes = zip(shape_of(op.input), shape_of(op.result), strict=True)
    others_stay = all(old == new for at, (old, new) in enumerate(shapes) if at != axis)
    is_plain = splat_of(op.value) == 0 and not any(op.interior.data)
    return is_plain and others_stay and 0 not in shape_of(op.input)
