"""Writes a memory plan as a `host.program`."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import IndexType, MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from ...dialects import host, kern, ten
from ...dialects.types import I64, buffer, layout_of, memref
from ..targets.registry import work_table
from .layout import Layout
from .places import (
    Alternate,
    Copy,
    Launch,
    Loop,
    Part,
    Place,
    Result,
    Same,
    Send,
    Step,
    Switch,
    Wait,
)


def emit(function: FuncOp, layout: Layout) -> host.ProgramOp:
    siblings = function.parent.ops if function.parent else ()
    emitter = _Emitter(
        layout, {op.sym_name.data: op for op in siblings if isinstance(op, kern.ForeachOp)}
    )
    for position, (place, value) in enumerate(zip(layout.arguments, function.args)):
        argument = host.ArgumentOp(position, _shaped(value.type))
        argument.buffer.name_hint = value.name_hint
        emitter.buffers[place] = emitter.add(argument, function, 0).results[0]
    for position, (place, type) in enumerate(zip(layout.results, function.function_type.outputs)):
        donated = None if isinstance(place.where, Result) else emitter.buffers[place]
        result = emitter.add(host.ResultOp(position, _shaped(type), donated), function, 0)
        emitter.buffers.setdefault(place, result.results[0])
    emitter.emit(layout.steps)
    program = host.ProgramOp(function.sym_name.data, layout.arena_bytes, emitter.blocks[0])
    program.location = function.location
    return program


def _shaped(type: Attribute) -> MemRefType:
    return memref(*layout_of(type))


class _Emitter:
    def __init__(self, layout: Layout, foreach: Mapping[str, kern.ForeachOp]) -> None:
        self.layout, self.foreach = layout, foreach
        self.blocks = [Block()]  # the program's, then each open body
        self.buffers: dict[Place, SSAValue] = {}

    def add(self, op: Operation, origin: Operation | None, depth: int = -1) -> Operation:
        if origin is not None:
            op.location = origin.location
        self.blocks[depth].add_op(op)
        return op

    def emit(self, steps: list[Step]) -> None:
        for step in steps:
            self.add(self._op_for(step), step.op)

    def _op_for(self, step: Step) -> Operation:
        at = self._buffer
        match step:
            case Launch(call, inputs, outputs) if call.kernel_name in self.foreach:
                table = host.TableOp([*map(at, inputs)], [*map(at, outputs)])
                words = work_table(self.foreach[call.kernel_name])
                work = host.ConstantOp(words.tobytes(), buffer(len(words), I64))
                tables = [self.add(each, call).results[0] for each in (table, work)]
                return host.LaunchOp(call.kernel_name, tables, [])
            case Launch(call, inputs, outputs):
                return host.LaunchOp(call.kernel_name, [*map(at, inputs)], [*map(at, outputs)])
            case Copy(_, source, destination):
                return host.CopyOp(at(source), at(destination))
            case Send(op, source, destination):
                details = op.ranks.data, op.scatter is not None, op.contents.data
                return host.SendOp(at(source), at(destination), *details)
            case Wait(_, _, destination):
                return host.WaitOp(at(destination))
            case Loop(_, limit, condition, body, after):
                tested = condition and at(condition)
                blocks = self._block(body, "i"), self._block(after, "n") if after else None
                if tested:
                    return host.WhileOp(tested, limit, *blocks)
                assert limit is not None
                return host.LoopOp(limit, *blocks)
            case Switch(_, selector, branches):
                return host.SwitchOp(at(selector), [self._block(each) for each in branches])

    def _block(self, steps: list[Step], index_name: str | None = None) -> Block:
        self.blocks.append(block := Block(arg_types=[IndexType()] if index_name else []))
        for index in block.args:
            index.name_hint = index_name
        self.emit(steps)
        return self.blocks.pop()

    def _buffer(self, place: Place) -> SSAValue:
        """Declares a place on its first use, in the block that owns it."""
        if (known := self.buffers.get(place)) is not None:
            return known
        type = buffer(place.count, place.dtype)
        index = next(iter(self.blocks[place.depth].args), None)
        match place.where:
            case Same(outer):
                return self._buffer(outer)
            case Part(whole, offset, step):
                op = host.SliceOp(self._buffer(whole), offset, type, step, index if step else None)
            case Alternate(even, odd) if index:
                op = host.AlternateOp(self._buffer(even), self._buffer(odd), index, type)
            case ten.ConstantOp() as constant:
                op = host.ConstantOp(constant.value.data, type)
            case _:
                op = host.TemporaryOp(self.layout.temporaries[place].offset, type)
        owner = place.value.owner
        self.add(op, owner if isinstance(owner, Operation) else None, place.depth)
        self.buffers[place] = op.results[0]
        return op.results[0]
