"""A program, its buffers, and the steps that use them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import (
    BytesAttr,
    IndexType,
    MemRefType,
    StringAttr,
    SymbolRefAttr,
    UnitAttr,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from .. import kern, shared
from ..base import Int, Op, Text, flag, parse_operands, require
from ..diagnostics import CompileError
from ..kern import ForeachOp
from ..sizes import divisor_of, surely
from ..ten.constants import Literal
from ..types import bytes_of, real_bytes_of

ALIGNMENT = 16
MAX_ARENA_BYTES = 1 << 44


@irdl_op_definition
class ProgramOp(Op):
    """One call of a compiled function. All its working memory is one arena of `arena` bytes."""

    name = "host.program"
    sym_name = prop_def(StringAttr)
    arena = prop_def(Int)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator(), SymbolOpInterface())

    def __init__(self, name: str, arena: int, body: Block) -> None:
        self.setup((), (), [Region(body)], sym_name=StringAttr(name), arena=Int(arena))

    @property
    def arguments(self) -> list[ArgumentOp]:
        return [op for op in self.body.ops if isinstance(op, ArgumentOp)]

    @property
    def outputs(self) -> list[ResultOp]:
        return [op for op in self.body.ops if isinstance(op, ResultOp)]

    def verify_(self) -> None:
        require(0 <= self.arena.data < MAX_ARENA_BYTES, "an arena has from 0 to 2^44 bytes")
        require(not self.body.block.args, "the body has no arguments; use 'host.argument'")
        for ops in (self.arguments, self.outputs):
            for position, op in enumerate(ops):
                if op.position.data != position:
                    raise CompileError(op, f"expected '{op.name} {position}' next")
        donated = [op.donated for op in self.outputs if op.donated]
        require(len(set(donated)) == len(donated), "two results take the place of one argument")
        siblings = self.parent.ops if self.parent else ()
        kernels = {op.properties.get("sym_name"): op for op in siblings}
        for op in self.body.walk():
            if not isinstance(op, HostOp | ConstantOp):
                raise CompileError(op, f"a program holds only host ops, not '{op.name}'")
            if isinstance(op, LaunchOp):
                op.check_against(kernels.get(op.kernel.root_reference))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        printer.print_string(f" arena {self.arena.data} ")
        printer.print_region(self.body, print_empty_block=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name()
        parser.parse_keyword("arena")
        properties = {"sym_name": name, "arena": Int(Int.parse_bare(parser))}
        return cls.parse_types(parser, (), properties, [parse_body(parser)])


def parse_body(parser: Parser, *arguments: Parser.Argument) -> Region:
    body = parser.parse_region(arguments or None)
    return body if body.blocks else Region(Block())


class HostOp(Op):
    """An op inside a program."""

    PRINTS_OPERAND_TYPES = False

    @property
    def program(self) -> ProgramOp:
        parent = self.parent_op()
        while isinstance(parent, HostOp):
            parent = parent.parent_op()
        if not isinstance(parent, ProgramOp):
            raise VerifyException(f"'{self.name}' must be inside a 'host.program'")
        return parent


@irdl_op_definition
class ArgumentOp(HostOp):
    """The buffer of an argument. It may be written only if a result takes its place."""

    name = "host.argument"
    position = prop_def(Int)
    buffer = result_def(MemRefType)
    SYNTAX = "$position"

    def __init__(self, position: int, type: MemRefType) -> None:
        self.setup((), [type], position=Int(position))

    def verify_(self) -> None:
        require(self.parent_op() is self.program, "an argument cannot be declared in a loop")


@irdl_op_definition
class ResultOp(HostOp):
    """The buffer of a result: a new one, or that of the donated argument named by `in`."""

    name = "host.result"
    position = prop_def(Int)
    donated = opt_operand_def(MemRefType)
    buffer = result_def(MemRefType)
    SYNTAX = "$position{ in $donated}"

    def __init__(self, position: int, type: MemRefType, donated: SSAValue | None = None) -> None:
        self.setup([donated] if donated else [], [type], position=Int(position))

    def verify_(self) -> None:
        require(self.parent_op() is self.program, "a result cannot be declared in a loop")
        if self.donated:
            require(isinstance(self.donated.owner, ArgumentOp), "only an argument can be donated")
            self.expect(self.donated.type)


@irdl_op_definition
class ConstantOp(Literal):
    """A buffer with fixed elements, written as in `ten.constant`."""

    name = "host.constant"
    buffer = result_def(MemRefType)

    def __init__(self, data: bytes, type: MemRefType) -> None:
        self.setup((), [type], value=BytesAttr(data))


@irdl_op_definition
class TemporaryOp(HostOp):
    """A part of the arena. Temporaries that are not live together may overlap."""

    name = "host.temporary"
    offset = prop_def(Int)
    buffer = result_def(MemRefType)
    SYNTAX = "at $offset"

    def __init__(self, offset: int, type: MemRefType) -> None:
        self.setup((), [type], offset=Int(offset))

    def verify_(self) -> None:
        require(self.offset.data % ALIGNMENT == 0, "a temporary starts at a multiple of 16")
        _check_range(self.offset.data, bytes_of(self.buffer), self.program.arena.data, "the arena")


def _check_range(offset: int, nbytes: int, size: int, whole: str) -> None:
    if surely(offset < 0) or surely(offset + nbytes > size):
        end = offset + nbytes
        raise VerifyException(f"bytes {offset} to {end} lie outside {whole}, which has {size}")


class Looping(HostOp):
    """A loop. The argument of its body counts from 0.

    It may be followed by `then %n { ... }`, which runs once, with the number of steps taken.
    """

    traits = traits_def(NoTerminator())

    @property
    def limit(self) -> int | None:
        """The most steps that it takes."""
        raise NotImplementedError

    def verify_(self) -> None:
        require(self.program and 1 <= len(self.regions) <= 2, "a loop has one 'then' at most")
        for region in self.regions:
            require(region.block.arg_types == (IndexType(),), "the body takes one index")

    def print(self, printer: Printer) -> None:
        for region, keyword in zip(self.regions, (" ", " then ")):
            printer.print_string(keyword)
            printer.print_ssa_value(region.block.args[0])
            if region is self.regions[0]:
                self.print_fields(printer)
            printer.print_string(" ")
            printer.print_region(region, print_entry_block_args=False, print_empty_block=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parse_index = lambda: parser.parse_argument(expect_type=False).resolve(IndexType())
        index = parse_index()
        operands, properties = cls.parse_fields(parser)
        regions = [parse_body(parser, index)]
        if parser.parse_optional_keyword("then"):
            regions.append(parse_body(parser, parse_index()))
        return cls.parse_types(parser, operands, properties, regions)


def _last_value(index: SSAValue) -> int | None:
    """The most that a loop's index can be, if anything bounds it."""
    block = index.owner
    if not (isinstance(block, Block) and isinstance(loop := block.parent_op(), Looping)):
        raise VerifyException("the index must be that of a 'host.loop' or a 'host.while'")
    is_in_body = block.parent is loop.regions[0]
    return None if loop.limit is None else loop.limit - is_in_body


@irdl_op_definition
class SliceOp(HostOp):
    """The part of a buffer that starts at `offset`, plus `step` for each iteration of a loop."""

    name = "host.slice"
    whole = operand_def(MemRefType)
    index = opt_operand_def(IndexType)
    offset = prop_def(Int)
    step = opt_prop_def(Int)
    buffer = result_def(MemRefType)
    SYNTAX = "$whole at $offset{ step $step of $index}"

    def __init__(
        self,
        whole: SSAValue,
        offset: int,
        type: MemRefType,
        step: int = 0,
        index: SSAValue | None = None,
    ) -> None:
        operands = [whole, index] if index else [whole]
        self.setup(operands, [type], offset=Int(offset), step=Int(step) if index else None)

    def verify_(self) -> None:
        require((self.step is None) == (self.index is None), "a step needs a loop's index")
        step = self.step.data if self.step else 0
        if (last := _last_value(self.index) if self.index else 0) is None:
            raise VerifyException("a slice can move only with a loop that has max_steps")
        nbytes = real_bytes_of(self.buffer)
        for offset in (self.offset.data, self.offset.data + last * step):
            _check_range(offset, nbytes, real_bytes_of(self.whole), "the buffer")
        alignment = math.gcd(divisor_of(nbytes), ALIGNMENT)
        if divisor_of(self.offset.data) % alignment or divisor_of(step) % alignment:
            raise VerifyException(f"a slice of this size starts at a multiple of {alignment}")


@irdl_op_definition
class AlternateOp(HostOp):
    """One temporary in the even iterations of a loop, and another in the odd ones."""

    name = "host.alternate"
    even = operand_def(MemRefType)
    odd = operand_def(MemRefType)
    index = operand_def(IndexType)
    buffer = result_def(MemRefType)
    SYNTAX = "$even, $odd on $index"

    def __init__(self, even: SSAValue, odd: SSAValue, index: SSAValue, type: MemRefType) -> None:
        self.setup([even, odd, index], [type])

    def verify_(self) -> None:
        _last_value(self.index)
        for each in (self.even, self.odd):
            require(isinstance(each.owner, TemporaryOp), "only temporaries can alternate")
            require(bytes_of(each) == bytes_of(self.buffer), "the buffers must have one size")


def _check_writable(buffer: SSAValue) -> None:
    while isinstance(buffer.owner, SliceOp):
        buffer = buffer.owner.whole
    require(not isinstance(buffer.owner, ConstantOp | TableOp), "a constant cannot be written")
    if isinstance(buffer.owner, ArgumentOp):
        donated = any(isinstance(use.operation, ResultOp) for use in buffer.uses)
        require(donated, "an argument can be written only if a result takes its place")


@irdl_op_definition
class TableOp(HostOp):
    """Lists buffers for a `kern.foreach`, which writes those from number `input_count` on.

    Each element is a launch operand. They are fixed, so no buffer can move with a loop.
    """

    name = "host.table"
    buffers = var_operand_def(MemRefType)
    input_count = prop_def(Int)
    buffer = result_def(MemRefType)
    SYNTAX = "$buffers inputs $input_count"

    def __init__(self, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> None:
        type = MemRefType(i64, [len(inputs) + len(outputs)])
        self.setup([*inputs, *outputs], [type], input_count=Int(len(inputs)))

    def verify_(self) -> None:
        require(self.parent_op() is self.program, "a table cannot be declared in a loop")
        require(0 <= self.input_count.data <= len(self.operands), "too many inputs")
        self.expect(MemRefType(i64, [len(self.operands)]))
        for output in self.operands[self.input_count.data :]:
            _check_writable(output)


@irdl_op_definition
class LaunchOp(HostOp):
    """Runs a kernel. A buffer that is both an input and an output is updated in place."""

    name = "host.launch"
    kernel = prop_def(SymbolRefAttr)
    buffers = var_operand_def(MemRefType)
    input_count = prop_def(Int)

    def __init__(self, kernel: str, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]):
        self.setup([*inputs, *outputs], kernel=SymbolRefAttr(kernel), input_count=Int(len(inputs)))

    @property
    def inputs(self) -> Sequence[SSAValue]:
        return self.operands[: self.input_count.data]

    @property
    def outputs(self) -> Sequence[SSAValue]:
        return self.operands[self.input_count.data :]

    def verify_(self) -> None:
        require(self.program and 0 <= self.input_count.data <= len(self.buffers), "too many inputs")
        for output in self.outputs:
            _check_writable(output)

    def check_against(self, kernel: Operation | None) -> None:
        """A kernel of any level has its buffers as the first arguments of its body."""
        if isinstance(kernel, ForeachOp):
            return self._check_table(kernel)
        if not isinstance(kernel, kern.KernelOp | shared.KernelOp):
            raise CompileError(self, f"there is no kernel {self.kernel}")
        types = kernel.body.block.arg_types
        wanted = [bytes_of(type) for type in types if isinstance(type, MemRefType)]
        given = [bytes_of(buffer) for buffer in self.buffers]
        if given != wanted:
            raise CompileError(self, f"{self.kernel} takes buffers of {wanted} bytes, not {given}")

    def _check_table(self, kernel: ForeachOp) -> None:
        table = self.operands[0].owner if len(self.operands) == 2 else None
        wanted = [count * dtype.bytes for side in kernel.signature for count, dtype in side]
        if not isinstance(table, TableOp) or list(map(bytes_of, table.operands)) != wanted:
            raise CompileError(self, f"{self.kernel} takes the table of its tensors, and its work")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_attribute(self.kernel)
        for group, after in ((self.inputs, " -> "), (self.outputs, "")):
            with printer.in_parens():
                printer.print_list(group, printer.print_ssa_value)
            printer.print_string(after)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kernel = SymbolRefAttr(parser.parse_symbol_name())
        with parser.in_parens():
            inputs = parse_operands(parser)
        parser.parse_punctuation("->")
        with parser.in_parens():
            outputs = parse_operands(parser)
        properties: dict[str, Attribute] = {"kernel": kernel, "input_count": Int(len(inputs))}
        return cls.parse_types(parser, [*inputs, *outputs], properties)


@irdl_op_definition
class CopyOp(HostOp):
    """Copies a buffer to another that it does not overlap."""

    name = "host.copy"
    source = operand_def(MemRefType)
    destination = operand_def(MemRefType)
    SYNTAX = "$source to $destination"

    def __init__(self, source: SSAValue, destination: SSAValue) -> None:
        self.setup([source, destination])

    def verify_(self) -> None:
        sizes = real_bytes_of(self.source), real_bytes_of(self.destination)
        require(
            self.program and sizes[0] == sizes[1], f"cannot copy {sizes[0]} bytes to {sizes[1]}"
        )
        _check_writable(self.destination)


@irdl_op_definition
class SendOp(HostOp):
    """Starts a `ten.exchange`. Both buffers belong to it until `host.wait` on the destination."""

    name = "host.send"
    source = operand_def(MemRefType)
    destination = operand_def(MemRefType)
    ranks = prop_def(Int)
    scatter = opt_prop_def(UnitAttr)
    contents = prop_def(Text)
    SYNTAX = "$source to $destination among $ranks{ $scatter} of $contents"

    def __init__(
        self, source: SSAValue, destination: SSAValue, ranks: int, scatter: bool, contents: str
    ) -> None:
        self.setup(
            [source, destination], ranks=Int(ranks), scatter=flag(scatter), contents=Text(contents)
        )

    def verify_(self) -> None:
        ranks, size = self.ranks.data, bytes_of(self.destination)
        require(self.program and ranks > 1, "an exchange is among two ranks or more")
        require(size % ranks == 0, "the destination has an equal part for each rank")
        wanted = size if self.scatter else size // ranks
        require(bytes_of(self.source) == wanted, f"the source must have {wanted} bytes")
        _check_writable(self.destination)


@irdl_op_definition
class WaitOp(HostOp):
    """Ends the exchange that an earlier `host.send` of this block started into `destination`."""

    name = "host.wait"
    destination = operand_def(MemRefType)
    SYNTAX = "$destination"

    def __init__(self, destination: SSAValue) -> None:
        self.setup([destination])
