"""The loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Op, flag, listed, require
from ..interfaces import (
    Body,
    Flow,
    HasRegionFlow,
)
from ..sizes import bound, lowest
from ..types import dtype_of, layout_of, shape_of, tensor
from .regions import check_body, parse_binding, print_binding, yielded

CHUNKS = "ten.chunks"
"""A unit attribute on a scan over chunks of rows. It is there to save memory, so no pass spends
memory to make it faster."""


@irdl_op_definition
class ScanOp(Op, HasRegionFlow):
    """Runs the body `length` times, with `reverse` from the last position to the first.

    The body takes the carries, one slice of each tensor in `over`, and the values in `with`.
    It yields the next carries, then outputs. The results are the last carries, then each
    output stacked along a new first axis, at the position of the slices that gave it.

        %h, %hs = ten.scan 100 carry(%c = %h0) over(%x = %xs) with(%w = %weight) {
          ...
          ten.yield %next, %next
        } : tensor<8xf32>, tensor<100x8xf32>
    """

    name = "ten.scan"
    inputs = var_operand_def(TensorType)
    length = prop_def(Int)
    carry_count = prop_def(Int)
    sequence_count = prop_def(Int)
    reverse = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())
    SYNTAX = "$length{ $reverse}"
    PRINTS_OPERAND_TYPES = False

    GROUPS = ("carry", "over", "with")

    def __init__(
        self,
        length: int,
        carries: Sequence[SSAValue],
        sequences: Sequence[SSAValue],
        invariants: Sequence[SSAValue],
        body: Block,
        reverse: bool = False,
    ) -> None:
        self.setup(
            [*carries, *sequences, *invariants],
            self.infer(length, carries, body),
            [Region(body)],
            length=Int(length),
            carry_count=Int(len(carries)),
            sequence_count=Int(len(sequences)),
            reverse=flag(reverse),
        )
        self.verify_()

    def split(self, values: Sequence[SSAValue]) -> tuple[list[SSAValue], ...]:
        """The operands or the body's arguments, as carries, sequences and invariants."""
        first = self.carry_count.data
        second = first + self.sequence_count.data
        return list(values[:first]), list(values[first:second]), list(values[second:])

    @staticmethod
    def slice_type(sequence: SSAValue) -> TensorType:
        shape, dtype = layout_of(sequence)
        return tensor(shape[1:], dtype)

    @staticmethod
    def infer(length: int, carries: Sequence[SSAValue], body: Block) -> list[Attribute]:
        values, types = yielded(body), [carry.type for carry in carries]
        if (next_types := [value.type for value in values[: len(carries)]]) != types:
            raise VerifyException(
                f"the carries are {listed(types)} but become {listed(next_types)}"
            )
        stacked = (tensor((length, *shape_of(y)), dtype_of(y)) for y in values[len(carries) :])
        return [*types, *stacked]

    def verify_(self) -> None:
        length, counts = self.length.data, (self.carry_count.data, self.sequence_count.data)
        require(min(lowest(length), *counts) >= 0, "a length or count cannot be negative")
        require(sum(counts) <= len(self.inputs), "there are too few operands")
        carries, sequences, invariants = self.split(self.inputs)
        for sequence in sequences:
            if shape_of(sequence)[:1] != (length,):
                raise VerifyException(f"{sequence.type} must have the scan's length, {length}")
        slices = map(self.slice_type, sequences)
        types = [*(each.type for each in carries), *slices, *(each.type for each in invariants)]
        check_body(self.body.block, types)
        self.expect(*self.infer(length, carries, self.body.block))

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)
        groups = self.split(self.body.block.args), self.split(self.inputs)
        for keyword, arguments, operands in zip(self.GROUPS, *groups, strict=True):
            if operands:
                printer.print_string(f" {keyword}")
                with printer.in_parens():
                    pairs = zip(arguments, operands, strict=True)
                    printer.print_list(pairs, lambda pair: print_binding(printer, *pair))
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        _, properties = cls.parse_fields(parser)
        operands: list[SSAValue] = []
        arguments: list[Parser.Argument] = []
        counts: list[int] = []
        for keyword in cls.GROUPS:
            bindings = []
            if parser.parse_optional_keyword(keyword):
                bindings = parser.parse_comma_separated_list(
                    parser.Delimiter.PAREN, lambda: parse_binding(parser)
                )
            counts.append(len(bindings))
            for argument, operand in bindings:
                operands.append(operand)
                type = cls.slice_type(operand) if keyword == "over" else operand.type
                arguments.append(argument.resolve(type))
        properties |= {"carry_count": Int(counts[0]), "sequence_count": Int(counts[1])}
        return cls.parse_types(parser, operands, properties, [parser.parse_region(arguments)])

    @property
    def bodies(self) -> Sequence[Body]:
        return [Body(self.body.block, bound(self.length.data))]

    @property
    def flows(self) -> Sequence[Flow]:
        block, count = self.body.block, self.carry_count.data
        carries, values = block.args[:count], yielded(block)
        return [
            *map(Flow, self.inputs, block.args),
            *map(Flow, values[:count], carries),
            *map(Flow, (*carries, *values[count:]), self.results),
        ]

    @property
    def carried(self) -> Mapping[int, int]:
        return {at: at for at in range(self.carry_count.data)}
