"""What the ops with a body share. A body sees only its own arguments."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Block, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Op, block_of, listed, parse_operand, require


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
