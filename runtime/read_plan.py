"""Reads a lowered module's `host.program` and launch geometry into a `Plan`."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..dialects import host, kern, shared
from ..dialects.base import Int
from ..dialects.diagnostics import CompileError, describe, failure_at, position_of, too_many_steps
from ..dialects.types import bytes_of, count_of, real_bytes_of
from .plan import (
    ARENA_SLOT,
    CONSTANT_ALIGNMENT,
    CONSTANTS_SLOT,
    FIRST_ARGUMENT_SLOT,
    FIRST_LOOP_FAILURE,
    Copy,
    Kernel,
    Launch,
    Loop,
    Plan,
    Ref,
    Send,
    Step,
    Switch,
    Wait,
    While,
    spec_of,
)


def read_plan(
    module: ModuleOp, work: Mapping[str, Kernel], placed: Mapping[bytes, int] | None = None
) -> Plan:
    """`work` holds what is known of each kernel from before it was lowered.

    The constants in `placed` have those offsets. The plan then holds only what comes after them.
    """
    program = next((op for op in module.ops if isinstance(op, host.ProgramOp)), None)
    if program is None:
        raise CompileError(module, "the kernels are lowered, but there is no 'host.program'")
    reader = _Reader(len(program.arguments), placed or {})
    steps = reader.read(program.body.block, 0)
    kernels: dict[str, Kernel] = {}
    failures = reader.failures
    for op in module.ops:
        if not isinstance(op, shared.KernelOp):
            continue
        name = op.sym_name.data
        kernels[name] = work.get(name, Kernel(0))._replace(
            tasks=_number(op, "tasks" if "tasks" in op.properties else "grid"),
            block=_number(op, "block", 1),
            shared_bytes=_number(op, "shared_bytes"),
            is_cooperative="cooperative" in op.properties,
        )
        for failure in shared.failures_in(op):
            failures[failure.code.data] = failure_at(failure, failure.message.data)
    return Plan(
        arguments=tuple(spec_of(op.buffer.type) for op in program.arguments),
        results=tuple(spec_of(op.buffer.type) for op in program.outputs),
        aliases=reader.aliases,
        arena_bytes=program.arena.data,
        constants=b"".join(reader.constants),
        kernels=kernels,
        steps=steps,
        failures=failures,
        ranks=reader.ranks,
    )


def kernel_work(module: ModuleOp) -> dict[str, Kernel]:
    """The flops, bytes and source lines of each `kern.kernel`."""
    work: dict[str, Kernel] = {}
    for op in module.ops:
        if isinstance(op, kern.KernelOp):
            scratch = {nest.scratch for nest in op.body.ops if isinstance(nest, kern.NestOp)}
            nbytes = sum(bytes_of(each) for each in op.body.block.args if each not in scratch)
            flops = op.flops
        elif isinstance(op, kern.ForeachOp):
            flops, nbytes = 0, sum(n * dtype.bytes for side in op.signature for n, dtype in side)
        else:
            continue
        places = dict.fromkeys(describe(each) for each in op.walk() if position_of(each))
        work[op.sym_name.data] = Kernel(0, flops=flops, nbytes=nbytes, locations=(*places,))
    return work


def _number(op: Operation, name: str, default: int = 0) -> int:
    value = op.properties.get(name)
    return value.data if isinstance(value, Int) else default


class _Reader:
    def __init__(self, argument_count: int, placed: Mapping[bytes, int]) -> None:
        self.first_result_slot = FIRST_ARGUMENT_SLOT + argument_count
        self.refs: dict[SSAValue, Ref] = {}
        self.depths: dict[SSAValue, int] = {}  # of each loop's index
        self.aliases: dict[int, int] = {}
        self.constants: list[bytes] = []
        self.constant_offsets = dict(placed)
        self.constant_end = max((at + len(data) for data, at in placed.items()), default=0)
        self.constant_end += -self.constant_end % CONSTANT_ALIGNMENT
        self.failures: dict[int, str] = {}
        self.sends = 0
        self.ranks = 1

    def read(self, block: Block, depth: int) -> tuple[Step, ...]:
        refs, steps = self.refs, list[Step]()
        in_flight: dict[SSAValue, tuple[int, Operation]] = {}
        for op in block.ops:
            match op:
                case host.LaunchOp():
                    operands = tuple(refs[buffer] for buffer in op.operands)
                    steps.append(Launch(op.kernel.root_reference.data, operands))
                case host.CopyOp():
                    if nbytes := real_bytes_of(op.source):
                        steps.append(Copy(refs[op.source], refs[op.destination], nbytes))
                case host.LoopOp():
                    steps.append(Loop(op.count.data, *self._bodies(op, depth)))
                case host.WhileOp():
                    failure = FIRST_LOOP_FAILURE + len(self.failures)
                    if op.limit is not None:
                        self.failures[failure] = too_many_steps(op, op.limit)
                    bodies = self._bodies(op, depth)
                    steps.append(While(refs[op.condition], op.limit, failure, *bodies))
                case host.SwitchOp():
                    branches = tuple(self.read(region.block, depth) for region in op.regions)
                    steps.append(Switch(refs[op.index], bytes_of(op.index), branches))
                case host.SendOp():
                    if op.destination in in_flight or self.ranks not in (1, op.ranks.data):
                        raise CompileError(op, "this exchange conflicts with an earlier one")
                    in_flight[op.destination] = self.sends, op
                    steps.append(self._send(op))
                case host.WaitOp():
                    if op.destination not in in_flight:
                        raise CompileError(op, "no 'host.send' of this block is still to end here")
                    steps.append(Wait(in_flight.pop(op.destination)[0]))
                case _:
                    refs[op.results[0]] = self._declare(op)
        for _, op in in_flight.values():
            raise CompileError(op, "this exchange needs a 'host.wait' later in its block")
        return tuple(steps)

    def _bodies(self, op: host.Looping, depth: int) -> list[tuple[Step, ...]]:
        self.depths |= {region.block.args[0]: depth for region in op.regions}
        return [self.read(region.block, depth + 1) for region in op.regions]

    def _send(self, op: host.SendOp) -> Send:
        self.sends, self.ranks = self.sends + 1, op.ranks.data
        ends = self.refs[op.source], self.refs[op.destination]
        nbytes = bytes_of(op.destination) // self.ranks
        return Send(self.sends - 1, *ends, nbytes, op.scatter is not None, op.contents.data)

    def _declare(self, op: Operation) -> Ref:
        match op:
            case host.TemporaryOp():
                return Ref(ARENA_SLOT, op.offset.data)
            case host.ArgumentOp():
                return Ref(FIRST_ARGUMENT_SLOT + op.position.data, 0)
            case host.ResultOp():
                if op.donated:
                    self.aliases[op.position.data] = (
                        self.refs[op.donated].slot - FIRST_ARGUMENT_SLOT
                    )
                return Ref(self.first_result_slot + op.position.data, 0)
            case host.ConstantOp():
                data = op.value.data * count_of(op.buffer) if op.is_splat else op.value.data
                return self._constant(data)
            case host.TableOp():
                return self._constant(
                    array("Q", (self.refs[x].word() for x in op.operands)).tobytes()
                )
            case host.SliceOp():
                whole = self.refs[op.whole]
                ref = whole._replace(offset=whole.offset + op.offset.data)
                return self._moved(ref, op.index, op.step.data, 0) if op.index and op.step else ref
            case _:
                assert isinstance(op, host.AlternateOp)
                even, odd = self.refs[op.even], self.refs[op.odd]
                return self._moved(even, op.index, 0, odd.offset - even.offset)

    def _constant(self, data: bytes) -> Ref:
        if data not in self.constant_offsets:
            self.constant_offsets[data] = self.constant_end
            self.constants += data, (gap := bytes(-len(data) % CONSTANT_ALIGNMENT))
            self.constant_end += len(data) + len(gap)
        return Ref(CONSTANTS_SLOT, self.constant_offsets[data])

    def _moved(self, ref: Ref, index: SSAValue, stride: int, swap: int) -> Ref:
        depth = self.depths[index]
        moves = [*ref.moves, *[(0, 0)] * (depth + 1 - len(ref.moves))]
        moves[depth] = (moves[depth][0] + stride, moves[depth][1] + swap)
        return ref._replace(moves=tuple(moves))
