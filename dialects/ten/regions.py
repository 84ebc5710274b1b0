"""Ops with a body: tensor expressions and loops. A body sees only its own arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, TensorType, UnitAttr
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Op, Word, block_of, flag, listed, parse_operand, require
from ..index import Var, bounds
from ..index_syntax import Access, AccessAttr, Axes, IndexParser, axes_text
from ..types import dtype_of, layout_of, shape_of, tensor
from .constants import ConstantOp
from .elementwise import ChainOp, Elementwise, MulOp
from .reductions import check_combiner


@irdl_op_definition
class YieldOp(Op):
    """Ends a body, and gives its results."""

    name = "ten.yield"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator(), Pure())
    SYNTAX = "$values"

    def __init__(self, *values: SSAValue) -> None:
        self.setup(values)


def yielded(block: Block) -> Sequence[SSAValue]:
    require(isinstance(block.last_op, YieldOp), "the body must end in 'ten.yield'")
    assert block.last_op is not None
    return block.last_op.operands


def check_body(block: Block, types: Sequence[Attribute]) -> None:
    """Verifies that a body has arguments of `types`, and uses nothing from outside."""
    if list(block.arg_types) != list(types):
        raise VerifyException(f"the body takes {listed(block.arg_types)}, not {listed(types)}")
    for op in block.ops:
        for operand in op.operands:
            if block_of(operand) is not block:
                raise VerifyException(f"'{op.name}' uses a value from outside the body; pass it in")


def print_binding(printer: Printer, argument: SSAValue, operand: SSAValue) -> None:
    printer.print_ssa_value(argument)
    printer.print_string(" = ")
    printer.print_ssa_value(operand)


def parse_binding(parser: Parser) -> tuple[Parser.UnresolvedArgument, SSAValue]:
    """`%argument = %operand`"""
    argument = parser.parse_argument(expect_type=False)
    parser.parse_punctuation("=")
    return argument, parse_operand(parser)


@irdl_op_definition
class ComputeOp(Op):
    """A tensor expression. At each point of its axes, the body maps elements to one element.

    Each input is read at an affine index, and as 0 where a guard fails. The result has the first
    list of axes; the second, if any, is combined by add, mul, max or min. The body holds
    constants and elementwise ops on rank-0 tensors. Read an iota for an index as a value.

        %y = ten.compute (i: 8) add (k: 3) (%a = %x[i + k - 1] if 0 <= i + k - 1 < 8, %b = %w[k]) {
          %p = ten.mul %a, %b : tensor<f32>
          ten.yield %p
        } : tensor<8xf32>, tensor<3xf32> -> tensor<8xf32>
    """

    name = "ten.compute"
    inputs = var_operand_def(TensorType)
    axes = prop_def(Axes)
    kind = opt_prop_def(Word)
    over = prop_def(Axes)
    reads = prop_def(ArrayAttr[AccessAttr])
    body = region_def("single_block")
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(
        self,
        axes: Sequence[Var],
        reads: Sequence[tuple[SSAValue, Access]],
        body: Block,
        kind: str | None = None,
        over: Sequence[Var] = (),
    ) -> None:
        self.setup(
            [input for input, _ in reads],
            [tensor((axis.extent for axis in axes), dtype_of(yielded(body)[0]))],
            [Region(body)],
            axes=Axes(tuple(axes)),
            kind=Word(kind) if kind else None,
            over=Axes(tuple(over)),
            reads=ArrayAttr(AccessAttr(access) for _, access in reads),
        )
        self.verify_()

    @property
    def accesses(self) -> list[Access]:
        return [read.data for read in self.reads]

    @property
    def flops(self) -> int:
        """Two for each point if this is a sum of products, like a contraction; else none."""
        is_product = isinstance(yielded(self.body.block)[0].owner, MulOp | ChainOp)
        if not (is_product and self.over.data and self.kind and self.kind.data == "add"):
            return 0
        return 2 * math.prod(axis.extent for axis in self.axes.data + self.over.data)

    def verify_(self) -> None:
        block, axes = self.body.block, self.axes.data + self.over.data
        require(len({axis.name for axis in axes}) == len(axes), "each axis needs its own name")
        require(len(self.reads) == len(self.inputs), "each input needs one access")
        check_body(block, [tensor((), dtype_of(input)) for input in self.inputs])
        for op in block.ops:
            scalar = isinstance(op, Elementwise | ConstantOp) and not shape_of(op.results[0])
            if not scalar and not isinstance(op, YieldOp):
                raise VerifyException(f"the body takes rank-0 elementwise ops, not '{op.name}'")
        require(len(yielded(block)) == 1, "the body must yield one value")
        dtype = dtype_of(yielded(block)[0])
        require(self.kind or not self.over.data, "reduced axes need a way to combine elements")
        if self.kind:
            check_combiner(self.kind.data, dtype)
        for input, access in zip(self.inputs, self.accesses, strict=True):
            require(access.variables <= set(axes), "an index uses an axis that is not declared")
            _check_access(input, access, is_read=all(axis.extent for axis in axes))
        self.expect(tensor((axis.extent for axis in self.axes.data), dtype))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {axes_text(self.axes.data)} ")
        if self.kind:
            printer.print_string(f"{self.kind.data} {axes_text(self.over.data)} ")

        def read(position: int) -> None:
            print_binding(printer, self.body.block.args[position], self.inputs[position])
            printer.print_string(str(self.reads.data[position].data))

        with printer.in_parens():
            printer.print_list(range(len(self.inputs)), read)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes = Axes.parse_bare(parser)
        kind = parser.parse_optional_identifier()
        over = Axes.parse_bare(parser) if kind else ()
        indices = IndexParser(parser, axes + over)
        reads = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: (*parse_binding(parser), indices.access())
        )
        body = parser.parse_region([arg.resolve(tensor((), dtype_of(x))) for arg, x, _ in reads])
        properties: dict[str, Attribute] = {
            "axes": Axes(axes),
            "over": Axes(over),
            "reads": ArrayAttr(AccessAttr(access) for *_, access in reads),
        }
        if kind:
            properties["kind"] = Word(kind)
        return cls.parse_types(parser, [input for _, input, _ in reads], properties, [body])


def _check_access(input: SSAValue, access: Access, is_read: bool) -> None:
    shape = shape_of(input)
    if len(access.indices) != len(shape):
        raise VerifyException(
            f"{input.type} needs {len(shape)} indices, not {list(access.indices)}"
        )
    if not is_read or any(guard.never for guard in access.guards):
        return
    for axis, (index, extent) in enumerate(zip(access.indices, shape, strict=True)):
        low, high = bounds(index, access.guards)
        if low <= high and (low < 0 or high >= extent):
            raise VerifyException(
                f"the index {index} can be {low if low < 0 else high}, outside axis {axis} of "
                f"{input.type}; guard it with 0 <= {index} < {extent}"
            )


@irdl_op_definition
class ScanOp(Op):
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
        require(min(length, *counts) >= 0, "a length or count cannot be negative")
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
