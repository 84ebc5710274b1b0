"""One function over many tensors, written once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Int, Op, Word, parse_operand, require
from ..interfaces import (
    HasCost,
)
from ..types import count_of, dtype_of, layout_of, shape_of, tensor
from .constants import ConstantOp
from .elementwise import Elementwise
from .reductions import check_combiner
from .regions import check_body, parse_binding, print_binding, yielded

T = TypeVar("T")


@irdl_op_definition
class FoldOp(Op, HasCost):
    """In `ten.foreach`, combines a value over a whole tensor by add, mul, max or min."""

    name = "ten.fold"
    input = operand_def(TensorType)
    kind = prop_def(Word)
    result = result_def(TensorType)
    traits = traits_def(Pure())
    SYNTAX = "$kind $input"
    PRINTS_OPERAND_TYPES = False

    def __init__(self, kind: str, input: SSAValue) -> None:
        self.setup([input], [input.type], kind=Word(kind))

    def verify_(self) -> None:
        require(isinstance(self.parent_op(), ForeachOp), "it must stand in a 'ten.foreach'")
        check_combiner(self.kind.data, dtype_of(self.input))
        self.expect(self.input.type)

    @property
    def points(self) -> int:
        return 1

    @property
    def instructions(self) -> int:
        return 1

    @property
    def combiner(self) -> str | None:
        return self.kind.data


class Columns(NamedTuple, Generic[T]):
    """The operands of a `ten.foreach`, or things that stand for them, by the body's arguments."""

    over: list[list[T]]
    each: list[list[T]]
    shared: list[T]

    @property
    def by_argument(self) -> list[list[T]]:
        return [*self.over, *self.each, *([x] for x in self.shared)]


@irdl_op_definition
class ForeachOp(Op, HasCost):
    """Runs the body for each row of a table of tensors, as if on one element at a time.

    `over` lists columns of tensors, of one shape in each row, and `each` columns of rank 0.
    A `with` operand has rank 0, or one element for each row. The body holds constants, elementwise
    ops and `ten.fold` on rank-0 tensors. A yielded value that varies with the element gives one
    tensor for each row, and any other gives one vector with an element for each row.

        %y0, %y1, %sums = ten.foreach over(%x = [%x0, %x1]) with(%c = %shift) {
          %sum = ten.fold add %x : tensor<f32>
          %y = ten.sub %x, %c : tensor<f32>
          ten.yield %y, %sum
        } : tensor<3x4xf32>, tensor<7xf32>, tensor<2xf32>
    """

    name = "ten.foreach"
    inputs = var_operand_def(TensorType)
    rows = prop_def(Int)
    over_count = prop_def(Int)
    each_count = prop_def(Int)
    body = region_def("single_block")
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())
    PRINTS_OPERAND_TYPES = False

    def __init__(self, columns: Columns[SSAValue], body: Block) -> None:
        self.setup(
            [x for column in columns.by_argument for x in column],
            _result_types(columns, body),
            [Region(body)],
            **_counts(columns),  # pyright: ignore[reportArgumentType]
        )

    def split(self, operands: Sequence[T]) -> Columns[T]:
        rows, over = self.rows.data, self.over_count.data
        end = rows * (over + self.each_count.data)
        lists = [list(operands[start : start + rows]) for start in range(0, end, rows)]
        return Columns(lists[:over], lists[over:], list(operands[end:]))

    @property
    def columns(self) -> Columns[SSAValue]:
        return self.split(tuple(self.operands))

    @property
    def varying(self) -> set[SSAValue]:
        """The values of the body that differ from one element to the next."""
        return varying_values(self.body.block, self.over_count.data)

    def results_by_yield(self) -> Iterator[tuple[SSAValue, list[SSAValue]]]:
        """Each yielded value, with its tensors or with its one vector."""
        results, varying = iter(self.results), self.varying
        for value in yielded(self.body.block):
            yield value, [next(results) for _ in range(self.rows.data if value in varying else 1)]

    def verify_(self) -> None:
        rows, over, each = self.rows.data, self.over_count.data, self.each_count.data
        require(min(rows, over) > 0 and each >= 0, "it needs a tensor to run over")
        require(rows * (over + each) <= len(self.operands), "there are too few operands")
        columns, block = self.columns, self.body.block
        shapes = [shape_of(x) for x in columns.over[0]]
        for number, column in enumerate(columns.over + columns.each):
            for x, shape in zip(column, shapes, strict=True):
                wanted = shape if number < over else (), dtype_of(column[0])
                if layout_of(x) != wanted:
                    raise VerifyException(f"column {number} has {x.type}, not {tensor(*wanted)}")
        for x in columns.shared:
            if shape_of(x) not in ((), (rows,)):
                raise VerifyException(f"{x.type} must have rank 0, or an element for each row")
        check_body(block, [tensor((), dtype_of(column[0])) for column in columns.by_argument])
        self.expect(*_result_types(columns, block))
        for op in list(block.ops)[:-1]:
            if not isinstance(op, Elementwise | ConstantOp | FoldOp) or shape_of(op.results[0]):
                raise VerifyException(f"the body takes rank-0 elementwise ops, not '{op.name}'")

    def print(self, printer: Printer) -> None:
        columns, arguments = self.columns, iter(self.body.block.args)

        def column(operands: list[SSAValue]) -> None:
            printer.print_ssa_value(next(arguments))
            printer.print_string(" = ")
            with printer.in_square_brackets():
                printer.print_list(operands, printer.print_ssa_value)

        for keyword, lists in (("over", columns.over), ("each", columns.each)):
            if lists:
                printer.print_string(f" {keyword}")
                with printer.in_parens():
                    printer.print_list(lists, column)
        if columns.shared:
            printer.print_string(" with")
            with printer.in_parens():
                printer.print_list(
                    columns.shared, lambda x: print_binding(printer, next(arguments), x)
                )
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, arguments, columns = (
            parser.pos,
            list[Parser.Argument](),
            Columns[SSAValue]([], [], []),
        )

        def column() -> list[SSAValue]:
            argument = parser.parse_argument(expect_type=False)
            parser.parse_punctuation("=")
            operands = parser.parse_comma_separated_list(
                parser.Delimiter.SQUARE, lambda: parse_operand(parser)
            )
            if not operands:
                parser.raise_error("a column needs at least one tensor", start)
            arguments.append(argument.resolve(tensor((), dtype_of(operands[0]))))
            return operands

        def shared() -> SSAValue:
            argument, operand = parse_binding(parser)
            arguments.append(argument.resolve(tensor((), dtype_of(operand))))
            return operand

        for keyword, group, item in zip(
            ("over", "each", "with"), columns, (column, column, shared)
        ):
            if parser.parse_optional_keyword(keyword):
                group += parser.parse_comma_separated_list(parser.Delimiter.PAREN, item)  # pyright: ignore
        if not columns.over or len({len(each) for each in columns.over + columns.each}) > 1:
            parser.raise_error("'ten.foreach' needs 'over', and columns of one length", start)
        operands = [x for each in columns.by_argument for x in each]
        return cls.parse_types(parser, operands, _counts(columns), [parser.parse_region(arguments)])

    @property
    def points(self) -> int:
        return sum(map(count_of, self.operands[: self.rows.data]))

    @property
    def instructions(self) -> int:
        return sum(op.instructions for op in self.body.ops if isinstance(op, HasCost))

    @property
    def combiner(self) -> str | None:
        return None

    def rereads(self, operand: SSAValue) -> bool:
        return not shape_of(operand)


def varying_values(body: Block, over_count: int) -> set[SSAValue]:
    varying: set[SSAValue] = set(body.args[:over_count])
    for op in body.ops:
        if isinstance(op, Elementwise) and not varying.isdisjoint(op.operands):
            varying.add(op.result)
    return varying


def _counts(columns: Columns[SSAValue]) -> dict[str, Attribute]:
    return {
        "rows": Int(len(columns.over[0])),
        "over_count": Int(len(columns.over)),
        "each_count": Int(len(columns.each)),
    }


def _result_types(columns: Columns[SSAValue], body: Block) -> list[Attribute]:
    varying, shapes = varying_values(body, len(columns.over)), [*map(shape_of, columns.over[0])]
    return [
        tensor(shape, dtype_of(value))
        for value in yielded(body)
        for shape in (shapes if value in varying else [(len(shapes),)])
    ]
