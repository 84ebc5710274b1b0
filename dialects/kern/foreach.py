"""The `kern` dialect's kernel over lists of tensors.

Each member is a kernel of one nest, which runs for every row of a table:

    kern.foreach @foreach_0 {
      kern.kernel @member(%x: memref<12xf32>, %c: memref<1xf32>) -> (%y: memref<12xf32>) {
        kern.nest (row: 2, i: 12) { ... }
      } {kern.sizes = #ten.ints<[12, 7]>, kern.lists = #ten.ints<[0, 2]>}
    }
    %y0, %y1 = kern.call @foreach_0(%x0, %x1, %c) : tensor<3x4xf32>, tensor<7xf32>

A call gives one tensor for each row in the place of each parameter in `kern.lists`. Such a tensor
has one element if its parameter has, or else the row's size, at which the axis `i` then ends.
The members are independent, and their operands and their results follow one another.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, cast

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, Region
from xdsl.irdl import irdl_op_definition, prop_def, region_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator, SymbolOpInterface
from xdsl.utils.exceptions import VerifyException

from ..base import Ints, Op, require
from ..types import DType, count_of, dtype_of
from .ops import CallOp, KernelOp

SIZES, LISTS = "kern.sizes", "kern.lists"
ROW, PIECE, ELEMENT = "row", "piece", "i"
"""The axes of a member's nest. `schedule` cuts the rows into pieces, and numbers them through."""

Flat = tuple[int, DType]


def numbers_of(member: Operation, name: str) -> tuple[int, ...]:
    if not isinstance(attribute := member.attributes.get(name), Ints):
        raise VerifyException(f"each member needs the attribute '{name}'")
    return attribute.data


def tensors_of(member: KernelOp) -> list[list[Flat]]:
    """For each parameter of a member, the tensors that a call gives in its place."""
    sizes, lists = numbers_of(member, SIZES), numbers_of(member, LISTS)
    flat = ((count_of(x), dtype_of(x)) for x in member.body.block.args)
    return [
        [(min(size, count), dtype) for size in sizes] if position in lists else [(count, dtype)]
        for position, (count, dtype) in enumerate(flat)
    ]


@irdl_op_definition
class ForeachOp(Op):
    """Kernels over lists of tensors, which one launch runs."""

    name = "kern.foreach"
    sym_name = prop_def(StringAttr)
    body = region_def("single_block")
    traits = traits_def(SymbolOpInterface(), IsolatedFromAbove(), NoTerminator())

    def __init__(self, name: str, members: Sequence[Operation]) -> None:
        self.setup(regions=[Region(Block(members))], sym_name=StringAttr(name))
        self.location = members[0].location

    @property
    def members(self) -> list[KernelOp]:
        return cast("list[KernelOp]", list(self.body.ops))

    @property
    def signature(self) -> tuple[list[Flat], list[Flat]]:
        """The operands and the results of a call."""
        inputs, outputs = list[Flat](), list[Flat]()
        for member in self.members:
            for position, tensors in enumerate(tensors_of(member)):
                (inputs if position < member.input_count.data else outputs).extend(tensors)
        return inputs, outputs

    @property
    def overwritable(self) -> list[list[int]]:
        """For each result of a call, the operands whose memory it may take: some of its row."""
        found, operands = list[list[int]](), 0
        for member in self.members:
            lengths, starts = [len(each) for each in tensors_of(member)], list[int]()
            for length in lengths[: member.input_count.data]:
                starts.append(operands)
                operands += length
            for own, length in zip(member.overwritable, lengths[member.input_count.data :]):
                inputs = [starts[n] for n in own if lengths[n] == length]
                found += ([start + row for start in inputs] for row in range(length))
        return found

    def verify_(self) -> None:
        require(self.body.block.first_op and not self.body.block.args, "it needs a member")
        for op, member in zip(self.body.ops, self.members):
            is_one_nest = isinstance(op, KernelOp) and len(op.body.ops) == 1
            require(is_one_nest and not member.updates, "each member is a kernel of one nest")
            sizes, parameters = numbers_of(member, SIZES), member.body.block.args
            require(min(sizes, default=0) > 0, "a member needs rows, and none can be empty")
            for position in numbers_of(member, LISTS):
                require(0 <= position < len(parameters), f"there is no parameter {position}")
                count = count_of(parameters[position])
                require(count == 1 or count >= max(sizes), "a row is longer than its parameter")

    def verify_call(self, call: CallOp) -> None:
        given = ([(count_of(x), dtype_of(x)) for x in xs] for xs in (call.operands, call.results))
        if tuple(given) != self.signature:
            raise VerifyException(f"the tensors do not match the rows of @{call.kernel_name}")

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        printer.print_string(" ")
        printer.print_region(self.body)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name()
        return cls.parse_types(parser, (), {"sym_name": name}, [parser.parse_region()])
