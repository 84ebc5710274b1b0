"""Tensor expressions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Op, Word, require
from ..index import Var, bounds
from ..index_syntax import Access, AccessAttr, Axes, IndexParser, axes_text
from ..types import dtype_of, shape_of, tensor
from .constants import ConstantOp
from .elementwise import CastOp, ChainOp, Elementwise, MulOp
from .reductions import check_combiner
from .regions import YieldOp, check_body, parse_binding, print_binding, yielded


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

    @property
    def multiplies_reads(self) -> bool:
        """Whether this is a sum of products of its two reads, which may be widened first."""
        block = self.body.block
        product = yielded(block)[0].owner
        is_sum = self.over.data and self.kind and self.kind.data == "add"
        if not (is_sum and len(block.args) == 2 and isinstance(product, MulOp)):
            return False
        factors = {x.owner.inputs[0] if isinstance(x.owner, CastOp) else x for x in product.inputs}
        first, second = map(dtype_of, block.args)
        widths = first, first.accumulator
        return factors == set(block.args) and first is second and dtype_of(self.result) in widths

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
