"""Random programs of opaque kernels must mean the same before and after memory planning.

A kernel here is a hash of all that it reads, so any stale or overwritten element shows.
"""

import random
import zlib

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

from backlit.dialects import kern, ten
from backlit.dialects.parsing import new_context, parse, to_text, verify
from backlit.dialects.types import BOOL, I32, buffer, count_of, dtype_of, shape_of, tensor
from backlit.passes.plan_memory import PlanMemory
from backlit.passes.plan_memory.packing import Request, live_bytes, pack
from backlit.runtime.plan import SLOT_SHIFT, Copy, Loop, Switch, While
from backlit.runtime.read_plan import read_plan

SHAPES = [(4,), (4,), (4,), (3,), (3, 4), (3, 4), (2, 4), (2, 3, 4), (0,)]


class RandomProgram:
    def __init__(self, seed):
        self.random, self.kernels = random.Random(seed), []
        block = Block(arg_types=[self.type() for _ in range(self.random.randint(1, 5))])
        values = self.fill(block, 0)
        results = [self.pick(values) for _ in range(self.random.randint(1, 5))]
        donations = {}
        for argument in block.args:
            if self.random.random() < 0.6:
                donations[argument.index] = len(results)
                results.append(self.pick(values, argument.type))
        block.add_op(ReturnOp(*results))
        function = FuncOp("main", (block.arg_types, [r.type for r in results]), Region(block))
        ten.donate(function, donations)
        self.function, self.module = function, ModuleOp([*self.kernels, function])

    def type(self):
        return tensor(self.random.choice(SHAPES), I32)

    def pick(self, values, type=None):
        values = [value for value in values if type in (None, value.type)]
        return self.random.choice(values[-3:] if self.random.random() < 0.6 else values)

    def fill(self, block, depth):
        values = list(block.args)
        for _ in range(self.random.randint(0, 8 >> depth)):
            choice = self.random.random()
            if choice < 0.1:
                value = self.pick(values)
                op = ten.ReshapeOp(value, shape_of(value))
            elif choice < 0.15:
                op = ten.ConstantOp.of(np.arange(4, dtype=np.int32) + self.random.randrange(2))
            elif choice < 0.4 and depth < 2:
                op = self.scan(values, depth)
            else:
                op = self.call(values)
            block.add_op(op)
            values += op.results
        return values

    def call(self, values):
        choose = self.random
        inputs = [self.pick(values) for _ in range(choose.randint(0, 3))]
        types = [self.pick(values).type if choose.random() < 0.8 else self.type() for _ in "abc"]
        types = types[: choose.randint(1, 3)]
        known = {value.type for value in values}
        updates = [at for at, type in enumerate(types) if type in known and choose.random() < 0.25]
        pairs = [(r, i) for r, t in enumerate(types) for i, x in enumerate(inputs) if x.type == t]
        reuses = [pair for pair in pairs if choose.random() < 0.6]
        body = Block(arg_types=[buffer(count_of(each), I32) for each in (*inputs, *types)])
        name = f"k{len(self.kernels)}"
        self.kernels.append(kern.KernelOp(name, body, len(inputs), updates, reuses))
        return kern.CallOp(name, inputs + [self.pick(values, types[at]) for at in updates], types)

    def scan(self, values, depth):
        choose = self.random
        length = choose.choice([0, 1, 2, 2, 3, 3, 3])
        carries = [self.pick(values) for _ in range(choose.randint(1, 3))]
        sequences = [v for v in values if shape_of(v)[:1] == (length,) and choose.random() < 0.5]
        invariants = [self.pick(values) for _ in range(choose.randint(0, 2))]
        slices = map(ten.ScanOp.slice_type, sequences)
        body = Block(arg_types=[*(c.type for c in carries), *slices, *(i.type for i in invariants)])
        inner = self.fill(body, depth + 1)
        following = [self.pick(inner, carry.type) for carry in carries]
        pool = inner + following + list(body.args[: len(carries)])
        outputs = [choose.choice(pool) for _ in range(choose.randint(0, 3))]
        body.add_op(ten.YieldOp(*following, *outputs))
        return ten.ScanOp(length, carries, sequences, invariants, body, choose.random() < 0.5)


class NestedLoops(RandomProgram):
    """Short blocks of one type, in which a loop often hands its carries straight to another."""

    def type(self):
        return tensor((4,), I32)

    def fill(self, block, depth):
        values = list(block.args)
        for _ in range(self.random.randint(1, 2 if depth else 5)):
            is_loop = depth < 3 and self.random.random() < 0.7 - 0.2 * depth
            block.add_op(op := self.scan(values, depth) if is_loop else self.call(values))
            values += op.results
        return values


class Conditional(RandomProgram):
    """Loops are often whiles and switches. In this test's memory, a truth value takes a word."""

    def condition(self, block, values, dtype, name="test"):
        input, type = self.pick(values), tensor((), dtype)
        body = Block(arg_types=[buffer(count_of(input), I32), buffer(1, dtype)])
        self.kernels.append(kern.KernelOp(name := f"{name}{len(self.kernels)}", body, 1, [], []))
        block.add_op(call := kern.CallOp(name, [input], [type]))
        return call.results[0]

    def fill(self, block, depth):
        self.blocks = [*getattr(self, "blocks", [])[:depth], block]
        values = [each for each in block.args if dtype_of(each) is I32]
        for _ in range(self.random.randint(1, 2 if depth else 5)):
            kinds = [self.scan, self.switch, self.switch, self.repeat]
            is_nested = depth < 3 and self.random.random() < 0.7 - 0.2 * depth
            op = self.random.choice(kinds)(values, depth) if is_nested else self.call(values)
            block.add_op(op)
            values += [each for each in op.results if dtype_of(each) is I32]
        return values

    def switch(self, values, depth):
        index = self.condition(self.blocks[depth], values, I32)
        inputs = [self.pick(values) for _ in range(self.random.randint(1, 3))]
        types = [self.pick(inputs).type for _ in range(self.random.randint(1, 3))]
        blocks = [Block(arg_types=[x.type for x in inputs]) for _ in range(3)]
        for block in blocks:
            inner = self.fill(block, depth + 1)
            block.add_op(ten.YieldOp(*(self.pick(inner, type) for type in types)))
        return ten.SwitchOp(index, inputs, blocks)

    def repeat(self, values, depth):
        """One that stacks outputs takes all its steps, so that they have no undefined rows."""
        outputs = self.random.choice([0, 0, 1, 2])
        name = "true" if outputs else "test"
        first = self.condition(self.blocks[depth], values, BOOL, name)
        carries = [self.pick(values) for _ in range(self.random.randint(1, 3))]
        invariants = [self.pick(values) for _ in range(self.random.randint(0, 2))]
        body = Block(arg_types=[x.type for x in (first, *carries, *invariants)])
        inner = self.fill(body, depth + 1)
        following = [self.pick(inner, carry.type) for carry in carries]
        stacked = [self.random.choice(inner + following) for _ in range(outputs)]
        body.add_op(ten.YieldOp(self.condition(body, inner, BOOL, name), *following, *stacked))
        return ten.WhileOp([first, *carries], invariants, body, self.random.choice([2, 3]))


class NestedConditional(Conditional):
    type = NestedLoops.type


def run_kernel(kernel, inputs, starts):
    seed = zlib.crc32(b"|".join(each.tobytes() for each in (*inputs, *starts)))
    seed ^= zlib.crc32(kernel.sym_name.data.encode())
    if not kernel.sym_name.data.startswith("k"):
        return [np.array([kernel.sym_name.data.startswith("true") or seed % 3], np.int32)]
    return [
        (np.arange(count_of(output)) * 7 + seed * (at + 1)).astype(np.int32)
        for at, output in enumerate(kernel.outputs)
    ]


def evaluate(block, arguments, kernels):
    values = dict(zip(block.args, arguments))
    for op in block.ops:
        inputs = [values[operand] for operand in op.operands]
        if isinstance(op, kern.CallOp):
            outputs = run_kernel(kernels[op.kernel_name], inputs, [])
        elif isinstance(op, ten.ScanOp):
            carries, sequences, invariants = op.split(inputs)
            length, rows = op.length.data, {}
            for step in reversed(range(length)) if op.reverse else range(length):
                slices = [np.split(sequence, length)[step] for sequence in sequences]
                made = evaluate(op.body.block, carries + slices + invariants, kernels)
                carries, rows[step] = made[: len(carries)], made[len(carries) :]
            outputs = carries + [
                np.concatenate([np.zeros(0, np.int32)] + [rows[step][at] for step in range(length)])
                for at in range(len(op.results) - len(carries))
            ]
        elif isinstance(op, ten.SwitchOp):
            outputs = evaluate(op.blocks[inputs[0][0]], inputs[1:], kernels)
        elif isinstance(op, ten.WhileOp):
            (carries, _, invariants), rows = op.split(inputs), []
            while carries[0][0] and len(rows) < op.limit:
                made = evaluate(op.body.block, carries + invariants, kernels)
                carries, rows = made[: len(carries)], [*rows, made[len(carries) :]]
            outputs = carries + [np.concatenate(stack) for stack in zip(*rows)]
        elif isinstance(op, ten.ConstantOp):
            outputs = [op.array()]
        else:
            outputs = inputs
        values.update(zip(op.results, outputs))
    return inputs


def execute(plan, arguments, kernels):
    memory = [None, np.full(plan.arena_bytes // 4, -1, np.int32)]
    memory.append(np.frombuffer(plan.constants, np.int32))
    for position, argument in enumerate(arguments):
        memory.append(argument.copy())
        memory[-1].flags.writeable = position in plan.aliases.values()
    for position, spec in enumerate(plan.results):
        alias = plan.aliases.get(position)
        memory.append(
            np.full(spec.nbytes // 4, -2, np.int32) if alias is None else memory[3 + alias]
        )

    def view(ref, iterations, count):
        slot, offset = divmod(ref.word(iterations), 1 << SLOT_SHIFT)
        assert offset % np.gcd(4 * count, 16) == 0
        found = memory[slot][offset // 4 :][:count]
        assert len(found) == count
        return found

    def taken(steps, at):
        for step in steps:
            if isinstance(step, Switch):
                yield from taken(step.branches[view(step.selector, at, 1)[0]], at)
            elif isinstance(step, Loop | While):
                i, limit = 0, step.count if isinstance(step, Loop) else step.max_steps
                while i < limit and (isinstance(step, Loop) or view(step.condition, at, 1)[0]):
                    yield from taken(step.body, (*at, i))
                    i += 1
                yield from taken(step.after, (*at, i))
            else:
                yield step, at

    for step, iterations in taken(plan.steps, ()):
        if isinstance(step, Copy):
            words = -(-step.nbytes // 4)
            source, destination = (view(ref, iterations, words) for ref in step[:2])
            assert not np.shares_memory(source, destination)
            destination[:] = source
            continue
        kernel = kernels[step.kernel]
        parameters = zip(step.refs, kernel.body.block.args, strict=True)
        buffers = [view(ref, iterations, count_of(parameter)) for ref, parameter in parameters]
        inputs, outputs = buffers[: len(kernel.inputs)], buffers[len(kernel.inputs) :]
        for result, output in enumerate(outputs):
            for at, other in enumerate(buffers):
                if other is not output and np.shares_memory(output, other):
                    assert at in kernel.overwritable[result]
                    assert other.ctypes.data == output.ctypes.data
        starts = [outputs[result] for result in kernel.tied]
        for output, value in zip(outputs, run_kernel(kernel, inputs, starts)):
            if len(output):
                output[:] = value
    return memory[3 + len(arguments) :]


def check(kind, seed):
    program = kind(seed)
    kernels = {kernel.sym_name.data: kernel for kernel in program.kernels}
    generator = np.random.default_rng(seed)
    block = program.function.body.block
    arguments = [generator.integers(1 << 30, size=count_of(a), dtype=np.int32) for a in block.args]
    expected = evaluate(block, arguments, kernels)
    PlanMemory().apply(new_context(), program.module)
    verify(program.module)
    module = parse(to_text(program.module)) if seed % 50 == 0 else program.module
    actual = execute(read_plan(module, {}), arguments, kernels)
    assert [each.tolist() for each in actual] == [each.tolist() for each in expected], seed


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 10_000), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", [RandomProgram, NestedLoops, Conditional, NestedConditional])
def test_planning_keeps_the_meaning_of_random_programs(kind, seeds):
    for seed in seeds[:: 4 if issubclass(kind, Conditional) else 1]:  # those are larger
        check(kind, seed)


def test_buffers_that_are_live_together_never_overlap():
    choose = random.Random(0)
    requests = [
        Request(choose.randrange(5000), first, first + int(choose.expovariate(0.1)))
        for first in choose.choices(range(200), k=300)
    ]
    offsets, total = pack(requests)
    for at, (one, start) in enumerate(zip(requests, offsets)):
        assert start % 64 == 0 and start + one.nbytes <= total
        for other, other_start in zip(requests[:at], offsets):
            apart = start + one.nbytes <= other_start or other_start + other.nbytes <= start
            assert apart or one.last < other.first or other.last < one.first


def test_a_training_step_packs_with_no_gaps():
    layers, sizes = 200, [1 << 20, 4 << 20, 4096, 3 << 20]
    saved = [Request(sizes[at % 4], at, 2 * layers - at) for at in range(layers)]
    gradients = [Request(sizes[at % 4], layers + at, layers + at + 1) for at in range(layers)]
    requests = saved + gradients
    assert pack(requests)[1] == max(live_bytes(requests, 2 * layers + 2))
