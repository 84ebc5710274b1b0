"""Loops and branches of a `host.program`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import (
    MemRefType,
)
from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    traits_def,
    var_region_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from ..base import Int, require
from ..sizes import bound, lowest, surely
from ..types import real_bytes_of
from .ops import HostOp, Looping, parse_body


def _regions(*blocks: Block | None) -> list[Region]:
    return [Region(block) for block in blocks if block is not None]


@irdl_op_definition
class LoopOp(Looping):
    """Runs the body `count` times. Its argument counts from 0."""

    name = "host.loop"
    count = prop_def(Int)
    bodies = var_region_def("single_block")
    SYNTAX = "to $count"

    def __init__(self, count: int, body: Block, after: Block | None = None) -> None:
        self.setup((), (), _regions(body, after), count=Int(count))

    @property
    def limit(self) -> int:
        return self.count.data

    def verify_(self) -> None:
        count = self.count.data
        require(lowest(count) >= 0 and 0 < bound(count) < 1 << 63, "a loop runs at least once")
        super().verify_()


@irdl_op_definition
class WhileOp(Looping):
    """Runs the body for as long as the byte in `condition` is not 0. Past `max_steps` it fails.

    host.while %i on %go max_steps 50 {
      host.launch @step(%x) -> (%x, %go)
    }
    """

    name = "host.while"
    condition = operand_def(MemRefType)
    max_steps = opt_prop_def(Int)
    bodies = var_region_def("single_block")
    SYNTAX = "on $condition{ max_steps $max_steps}"

    def __init__(
        self, condition: SSAValue, max_steps: int | None, body: Block, after: Block | None = None
    ) -> None:
        limit = None if max_steps is None else Int(max_steps)
        self.setup([condition], (), _regions(body, after), max_steps=limit)

    @property
    def limit(self) -> int | None:
        return None if self.max_steps is None else self.max_steps.data

    def verify_(self) -> None:
        require(real_bytes_of(self.condition) == 1, "the condition is one byte")
        require(surely(0 <= (self.limit or 0) < 1 << 62), "max_steps is from 0 to 2^62")
        super().verify_()


@irdl_op_definition
class SwitchOp(HostOp):
    """Runs the branch that the i1 or i32 in `index` names, clamped to those that there are.

    host.switch %is_large case {
    } case {
      host.launch @log(%x) -> (%x)
    }
    """

    name = "host.switch"
    index = operand_def(MemRefType)
    branches = var_region_def("single_block")
    traits = traits_def(NoTerminator())
    SYNTAX = "$index"

    def __init__(self, index: SSAValue, branches: Sequence[Block]) -> None:
        self.setup([index], (), _regions(*branches))

    def verify_(self) -> None:
        require(
            self.program and real_bytes_of(self.index) in (1, 4), "the index is an i1 or an i32"
        )
        require(self.regions, "there must be a branch")
        require(not any(each.block.args for each in self.regions), "a branch takes no arguments")

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)
        for region in self.regions:
            printer.print_string(" case ")
            printer.print_region(region, print_empty_block=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, properties = cls.parse_fields(parser)
        regions: list[Region] = []
        while parser.parse_optional_keyword("case"):
            regions.append(parse_body(parser))
        return cls.parse_types(parser, operands, properties, regions)
