"""Tensor expressions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, TensorType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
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
from ..interfaces import (
    Axis,
    AxisMap,
    HasAxisMaps,
    HasCost,
)
from ..sizes import bound, possibly
from ..types import dtype_of, shape_of, tensor
from .constants import ConstantOp, SizeOp
from .elementwise import CastOp, ChainOp, Elementwise, MulOp, SelectOp
from .reductions import check_combiner
from .regions import YieldOp, check_body, parse_binding, print_binding, yielded


@irdl_op_definition
class ComputeOp(Op, HasCost, HasAxisMaps):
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
            scalar = isinstance(op, Elementwise | ConstantOp | SizeOp)
            scalar = scalar and not shape_of(op.results[0])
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

    @property
    def points(self) -> int:
        return bound(math.prod(axis.extent for axis in self.axes.data + self.over.data))

    @property
    def instructions(self) -> int:
        body = sum(op.instructions for op in self.body.ops if isinstance(op, HasCost))
        return body + bool(self.over.data)

    @property
    def combiner(self) -> str | None:
        return self.kind.data if self.kind else None

    @property
    def flops(self) -> int:
        """Two for each point if this is a sum of products, like a contraction; else none."""
        term = yielded(self.body.block)[0].owner
        if isinstance(term, SelectOp) and isinstance(term.inputs[2].owner, ConstantOp):
            term = term.inputs[1].owner  # a window that is clipped to its image
        is_product = isinstance(term, MulOp | ChainOp)
        if not (is_product and self.over.data and self.kind and self.kind.data == "add"):
            return 0
        return 2 * self.points

    def axis_maps(self) -> list[AxisMap]:
        return list(self._maps().values())

    def _maps(self) -> dict[Var, AxisMap]:
        """The axes that each read either ignores, or takes alone as the index of a whole axis."""
        dtype, maps = dtype_of(self.result), dict[Var, AxisMap]()
        # The body fixes the result's type, and chunks of a 16-bit sum would each be rounded.
        for axis in self.axes.data + (self.over.data if dtype.accumulator is dtype else ()):
            reads = list(zip(self.inputs, self.accesses, strict=True))
            places = tuple(_place_of(axis, *read) for read in reads)
            if any(at is None and axis in read.variables for at, (_, read) in zip(places, reads)):
                continue
            if axis in self.axes.data:
                maps[axis] = AxisMap(places, (self.axes.data.index(axis),))
            elif any(place is not None for place in places):
                maps[axis] = AxisMap(places, (None,), self.combiner)
        return maps

    def resized(self, operands: Sequence[SSAValue], types: Sequence[Attribute]) -> Operation:
        shapes, cut = [shape_of(each) for each in (*operands, *types)], dict[Var, Var]()
        for axis, found in self._maps().items():
            places = zip(shapes, found.operands + found.results, strict=True)
            cut[axis] = Var(axis.name, next(shape[at] for shape, at in places if at is not None))
        indices = {old: new.index for old, new in cut.items()}
        reads = [(x, access.substitute(indices)) for x, access in zip(operands, self.accesses)]
        axes, over = (
            [cut.get(axis, axis) for axis in each.data] for each in (self.axes, self.over)
        )
        return ComputeOp(axes, reads, self.body.clone().detach_block(0), self.combiner, over)

    def needs_batch_axis(self, varies: Sequence[bool]) -> Sequence[bool] | None:
        return varies

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        taken = {axis.name for axis in self.axes.data + self.over.data}
        batch = Var(next(f"b{n}" for n in itertools.count() if f"b{n}" not in taken), size)
        reads = [
            (x, Access((batch.index, *access.indices), access.guards))
            if len(shape_of(x)) > len(access.indices)
            else (x, access)
            for x, access in zip(operands, self.accesses, strict=True)
        ]
        body = self.body.clone().detach_block(0)
        return ComputeOp((batch, *self.axes.data), reads, body, self.combiner, self.over.data)


def _place_of(axis: Var, input: SSAValue, access: Access) -> Axis:
    """The axis of `input` that `axis` runs along from end to end, if it does nothing else."""
    places = [at for at, index in enumerate(access.indices) if axis in index.variables]
    if len(places) != 1 or any(axis in guard.index.variables for guard in access.guards):
        return None
    (place,) = places
    is_whole = access.indices[place] == axis.index and shape_of(input)[place] == axis.extent
    return place if is_whole else None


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
        if possibly(low <= high) and (possibly(low < 0) or possibly(high >= extent)):
            outside = low if possibly(low < 0) else high
            raise VerifyException(
                f"the index {index} can be {outside}, outside axis {axis} of "
                f"{input.type}; guard it with 0 <= {index} < {extent}"
            )
