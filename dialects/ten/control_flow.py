"""Control flow that depends on data: a choice among branches, and a loop with a condition."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_region_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Op, listed, require
from ..interfaces import Body, Flow, HasCost, HasRegionFlow
from ..types import BOOL, I32, layout_of
from .regions import check_body, parse_binding, print_binding, yielded
from .scan import ScanOp


@irdl_op_definition
class SwitchOp(Op, HasRegionFlow):
    """Runs the one branch that `index` names, and gives what that yields.

    The index is an i1, for which false is the first branch, or an i32, which is clamped to the
    branches that there are. Every branch takes all the operands.

        %y = ten.switch %is_large of(%x) case(%a) {
          ten.yield %a
        } case(%b) {
          %log = ten.log %b : tensor<8xf32>
          ten.yield %log
        } : tensor<8xf32>
    """

    name = "ten.switch"
    index = operand_def(TensorType)
    inputs = var_operand_def(TensorType)
    branches = var_region_def("single_block")
    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())
    SYNTAX = "$index of($inputs)"
    PRINTS_OPERAND_TYPES = False

    def __init__(self, index: SSAValue, inputs: Sequence[SSAValue], blocks: Sequence[Block]):
        types = [value.type for value in yielded(blocks[0])]
        self.setup([index, *inputs], types, [Region(block) for block in blocks])
        self.verify_()

    @property
    def blocks(self) -> list[Block]:
        return [region.block for region in self.regions]

    def verify_(self) -> None:
        if layout_of(self.index) not in (((), BOOL), ((), I32)):
            raise VerifyException(f"the index is {self.index.type}, not one i1 or i32")
        require(self.regions, "there must be a branch")
        for number, block in enumerate(self.blocks):
            check_body(block, [each.type for each in self.inputs])
            if (types := tuple(each.type for each in yielded(block))) != tuple(self.result_types):
                results = listed(self.result_types)
                raise VerifyException(f"branch {number} yields {listed(types)}, not {results}")

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)
        for region in self.regions:
            printer.print_string(" case")
            with printer.in_parens():
                printer.print_list(region.block.args, printer.print_ssa_value)
            printer.print_string(" ")
            printer.print_region(region, print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, properties = cls.parse_fields(parser)
        inputs, regions = operands[1:], list[Region]()
        while parser.parse_optional_keyword("case"):
            names = parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parser.parse_argument(expect_type=False)
            )
            if len(names) != len(inputs):
                parser.raise_error(f"a branch names all {len(inputs)} operands, not {len(names)}")
            regions.append(parser.parse_region([a.resolve(x.type) for a, x in zip(names, inputs)]))
        return cls.parse_types(parser, operands, properties, regions)

    @property
    def bodies(self) -> Sequence[Body]:
        return [Body(block, 1) for block in self.blocks]

    @property
    def runs_one_body(self) -> bool:
        return True

    @property
    def condition(self) -> SSAValue:
        return self.index

    @property
    def flows(self) -> Sequence[Flow]:
        return [
            flow
            for block in self.blocks
            for ends in ((self.inputs, block.args), (yielded(block), self.results))
            for flow in map(Flow, *ends)
        ]


@irdl_op_definition
class WhileOp(Op, HasRegionFlow):
    """Runs the body for as long as the first carry, an i1, is true. That may be never.

    The body takes the carries and the values in `with`, and yields the next carries. It is an
    error at run time to need more than `max_steps`. A loop that has them may also yield outputs,
    which are stacked as in `ten.scan`; the rows that no step wrote are as in `ten.undefined`.

        %done, %last = ten.while max_steps 50 carry(%go = %first, %x = %x0) with(%w = %weight) {
          ...
          ten.yield %again, %next
        } : tensor<i1>, tensor<8xf32>
    """

    name = "ten.while"
    inputs = var_operand_def(TensorType)
    max_steps = opt_prop_def(Int)
    carry_count = prop_def(Int)
    body = region_def("single_block")
    outputs = var_result_def(TensorType)
    traits = traits_def(RecursiveMemoryEffect())
    SYNTAX = "{ max_steps $max_steps}"
    PRINTS_OPERAND_TYPES = False

    def __init__(
        self,
        carries: Sequence[SSAValue],
        invariants: Sequence[SSAValue],
        body: Block,
        max_steps: int | None = None,
    ) -> None:
        self.setup(
            [*carries, *invariants],
            ScanOp.infer(max_steps or 0, carries, body),
            [Region(body)],
            max_steps=None if max_steps is None else Int(max_steps),
            carry_count=Int(len(carries)),
        )
        self.verify_()

    @property
    def limit(self) -> int | None:
        return None if self.max_steps is None else self.max_steps.data

    @property
    def length(self) -> Int:
        """The rows of its stacked outputs."""
        return Int(self.limit or 0)

    def split(self, values: Sequence[SSAValue]) -> tuple[list[SSAValue], ...]:
        """As for a scan, with no sequences."""
        count = self.carry_count.data
        return list(values[:count]), [], list(values[count:])

    def verify_(self) -> None:
        count = self.carry_count.data
        require(0 <= self.length.data < 1 << 62, "max_steps is from 0 to 2^62")
        require(0 < count <= len(self.inputs), "the condition must be carried")
        if layout_of(self.inputs[0]) != ((), BOOL):
            raise VerifyException(f"the first carry is {self.inputs[0].type}, not one i1")
        check_body(self.body.block, self.operand_types)
        types: list[Attribute] = ScanOp.infer(
            self.length.data, self.inputs[:count], self.body.block
        )
        require(self.max_steps is not None or len(types) == count, "outputs need max_steps")
        self.expect(*types)

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)
        pairs, count = list(zip(self.body.block.args, self.inputs)), self.carry_count.data
        for keyword, group in (("carry", pairs[:count]), ("with", pairs[count:])):
            if group:
                printer.print_string(f" {keyword}")
                with printer.in_parens():
                    printer.print_list(group, lambda pair: print_binding(printer, *pair))
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def bindings() -> list[tuple[Parser.UnresolvedArgument, SSAValue]]:
            return parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parse_binding(parser)
            )

        _, properties = cls.parse_fields(parser)
        parser.parse_keyword("carry")
        pairs = bindings()
        properties["carry_count"] = Int(len(pairs))
        pairs += bindings() if parser.parse_optional_keyword("with") else []
        body = parser.parse_region([argument.resolve(x.type) for argument, x in pairs])
        return cls.parse_types(parser, [x for _, x in pairs], properties, [body])

    @property
    def bodies(self) -> Sequence[Body]:
        return [Body(self.body.block, 1 if self.limit is None else self.limit)]

    @property
    def condition(self) -> SSAValue:
        return self.body.block.args[0]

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


@irdl_op_definition
class UndefinedOp(Op, HasCost):
    """A tensor of any elements, which takes no time to make. No result may depend on them.

    A branch yields it in place of what only another branch saves for its gradient.
    """

    name = "ten.undefined"
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def __init__(self, type: Attribute) -> None:
        self.setup((), [type])

    def verify_(self) -> None:
        layout_of(self.result)

    @property
    def points(self) -> int:
        return 0

    @property
    def instructions(self) -> int:
        return 0

    @property
    def combiner(self) -> None:
        return None
