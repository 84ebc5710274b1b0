"""Attention and its gradient, the one composite that has ops of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Attribute, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    opt_region_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..base import Op, Plain, flag, listed, parse_operand, require
from ..interfaces import (
    AxisMap,
    HasAxisMaps,
    HasCost,
)
from ..sizes import bound
from ..types import BOOL, F32, F64, Shape, dtype_of, layout_of, shape_of, tensor
from .attention_region import INDEX, ScoreRegion, region_of_operands
from .constants import encode, number_text
from .elementwise import ExpOp
from .regions import parse_binding, print_binding

EXTRAS = ("bias", "mask", "fill", "dropout")
"""Operands of the scores' shape that text may give, in this order, in the place of a region."""


@irdl_attr_definition
class Real(Plain[float]):
    """A finite number."""

    name = "ten.real"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> float:
        start = parser.pos
        try:
            return float(parser.parse_number())
        except OverflowError:
            parser.raise_error("the number is too large", start)

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(str(number_text(encode(self.data, F64), F64)))


@dataclass(frozen=True)
class Scoring:
    """How the product of queries and keys becomes weights.

    scores, factor = region(scale * product), and the scores are -inf past the diagonal if `causal`.
    The weights are softmax(scores) * factor.
    """

    scale: float = 1.0
    causal: bool = False
    tf32: bool = False
    region: ScoreRegion | None = None


class Attending(Op, HasCost, HasAxisMaps):
    """An op on queries [..., I, D], keys [..., J, D] and values [..., J, E], its first operands.

    Its last operands are the arrays that its score region reads.
    """

    inputs = var_operand_def(TensorType)
    scale = prop_def(Real)
    causal = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    body = opt_region_def("single_block")
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())
    PRINTS_OPERAND_TYPES = False

    ROLES: ClassVar[tuple[str, ...]]
    """The operands that are always there."""
    FLAGS: ClassVar[tuple[str, ...]] = ("causal", "tf32")
    REGION_INPUTS: ClassVar[int]

    def build_from(self, tensors: Sequence[SSAValue], scoring: Scoring, **flags: bool) -> None:
        """The op takes the region's block for its own."""
        region = scoring.region
        flags |= {"causal": scoring.causal, "tf32": scoring.tf32}
        _check_matrices(*tensors[:3])
        self.setup(
            [*tensors, *(region.arrays if region else ())],
            self.infer(*tensors[:3]),
            [Region(region.block)] if region else [],
            scale=Real(float(scoring.scale)),
            **{name: flag(on) for name, on in flags.items()},  # pyright: ignore[reportArgumentType]
        )
        self.verify_()

    @staticmethod
    def infer(q: SSAValue, k: SSAValue, v: SSAValue) -> list[Attribute]:
        raise NotImplementedError

    @property
    def tensors(self) -> Sequence[SSAValue]:
        return self.operands[: len(self.ROLES)]

    @property
    def arrays(self) -> Sequence[SSAValue]:
        return self.operands[len(self.ROLES) :]

    @property
    def score_region(self) -> ScoreRegion | None:
        if not self.regions:
            return None
        return ScoreRegion(self.regions[0].block, self.arrays, len(self.score_shape))

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale.data, bool(self.causal), bool(self.tf32), self.score_region)

    @property
    def score_shape(self) -> Shape:
        return (*shape_of(self.operands[0])[:-1], shape_of(self.operands[1])[-2])

    @property
    def widths(self) -> tuple[int, int]:
        """D and E."""
        return shape_of(self.operands[0])[-1], shape_of(self.operands[2])[-1]

    @property
    def is_degenerate(self) -> bool:
        """Whether some product in it is empty, or has a vector for a matrix."""
        lengths = (*self.score_shape[-2:], *self.widths)
        return 0 in self.score_shape or min(map(bound, lengths)) < 2

    def verify_(self) -> None:
        is_complete = len(self.operands) >= len(self.ROLES) and (self.regions or not self.arrays)
        require(is_complete, f"'{self.name}' takes {', '.join(self.ROLES)}")
        _check_matrices(*self.operands[:3])
        dtype = dtype_of(self.operands[0])
        require(math.isfinite(self.scale.data), "the scale must be finite")
        require(not self.tf32 or dtype is F32, "tf32 needs f32 operands")
        if region := self.score_region:
            region.verify(dtype.accumulator, self.REGION_INPUTS)
        self.expect(*self.infer(*self.operands[:3]))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.tensors, printer.print_ssa_value)
        printer.print_string(" scale ")
        self.scale.print_bare(printer)
        printer.print_string("".join(f" {name}" for name in self.FLAGS if name in self.properties))
        if region := self.score_region:
            for keyword, arguments in (("score", region.inputs), ("at", region.indices)):
                printer.print_string(f" {keyword}")
                with printer.in_parens():
                    printer.print_list(arguments, printer.print_ssa_value)
            if region.arrays:
                printer.print_string(" with")
                with printer.in_parens():
                    pairs = zip(region.parameters, region.arrays, strict=True)
                    printer.print_list(pairs, lambda pair: print_binding(printer, *pair))
            printer.print_string(" ")
            printer.print_region(self.regions[0], print_entry_block_args=False)
        self.print_types(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: parse_operand(parser)
        )
        parser.parse_keyword("scale")
        properties: dict[str, Attribute] = {"scale": Real(Real.parse_bare(parser))}
        for name in (*EXTRAS, *cls.FLAGS):
            if parser.parse_optional_keyword(name):
                properties[name] = UnitAttr()
                operands += [parse_operand(parser)] if name in EXTRAS else []
        if not parser.parse_optional_keyword("score"):
            return cls.parse_types(parser, operands, properties)

        def names(type: Attribute) -> list[Parser.Argument]:
            return parser.parse_comma_separated_list(
                parser.Delimiter.PAREN,
                lambda: parser.parse_argument(expect_type=False).resolve(type),
            )

        arguments = names(tensor((), dtype_of(operands[0]).accumulator))
        parser.parse_keyword("at")
        arguments += names(INDEX)
        if parser.parse_optional_keyword("with"):
            for argument, array in parser.parse_comma_separated_list(
                parser.Delimiter.PAREN, lambda: parse_binding(parser)
            ):
                arguments.append(argument.resolve(array.type))
                operands.append(array)
        return cls.parse_types(parser, operands, properties, [parser.parse_region(arguments)])

    @classmethod
    def create(cls, **parts: Any) -> Self:
        """Both syntaxes come through here, and their `EXTRAS` become a region."""
        op = super().create(**parts)
        if names := [name for name in EXTRAS if op.properties.pop(name, None) is not None]:
            require(not op.regions, f"'{names[0]}' cannot stand beside a score region")
            require(len(op.arrays) == len(names), f"'{op.name}' takes {', '.join(op.ROLES)}")
            op._adopt(dict(zip(names, op.arrays, strict=True)))
        return op

    def _adopt(self, extras: Mapping[str, SSAValue]) -> None:
        _check_matrices(*self.operands[:3])
        shape, wide = self.score_shape, dtype_of(self.operands[0]).accumulator
        require("mask" in extras or "fill" not in extras, "a fill needs a mask")
        for name, value in extras.items():
            _check_type(name, value, tensor(shape, BOOL if name == "mask" else wide))
        region = region_of_operands(extras, shape, wide, is_gradient=self.REGION_INPUTS > 1)
        self.operands = [*self.tensors, *(region.arrays if region else ())]
        if region:
            self.add_region(Region(region.block))

    @property
    def points(self) -> int:
        return bound(math.prod(self.score_shape))

    @property
    def instructions(self) -> int:
        inner = (op for region in self.regions for op in region.ops if isinstance(op, HasCost))
        return ExpOp.COST + bound(sum(self.widths)) + sum(op.instructions for op in inner)

    @property
    def combiner(self) -> str:
        return "add"

    def rereads(self, operand: SSAValue) -> bool:
        return operand in self.operands[:3] or operand in self.arrays

    def axis_maps(self) -> list[AxisMap]:
        """The axes of the batch, unless the region computes with their indices."""
        batch = range(len(self.score_shape) - 2)
        return [each for axis in batch for each in self._cut(axis, [axis] * len(self.ROLES))]

    def _cut(self, axis: int, in_tensors: Sequence[int | None]) -> list[AxisMap]:
        region = self.score_region
        in_arrays = region.array_axes(axis, self.score_shape[axis]) if region else []
        return [] if in_arrays is None else [AxisMap((*in_tensors, *in_arrays), (axis,) * 3)]

    def resized(self, operands: Sequence[SSAValue], types: Sequence[Attribute]) -> Operation:
        return self._over(operands, types, batched=False)

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        types = [tensor((size, *shape), dtype) for shape, dtype in map(layout_of, self.results)]
        return self._over(operands, types, batched=True)

    def _over(
        self, operands: Sequence[SSAValue], types: Sequence[Attribute], batched: bool
    ) -> Operation:
        region, arrays = self.score_region, operands[len(self.ROLES) :]
        regions = [Region(region.over(arrays, batched).block)] if region else []
        return self.create(
            operands=operands, result_types=types, properties=self.properties, regions=regions
        )


@irdl_op_definition
class AttentionOp(Attending):
    """softmax(score(scale * q @ k.mT)) @ v, and two statistics of each row.

        %out, %peak, %total = ten.attention %q, %k, %v scale 0.125 causal zeroing
            score(%s) at(%h, %i, %j) with(%m = %valid) {
          %seen = ten.gather %m[%j] axes [0] wrap : tensor<i1>
          %fill = ten.constant -1.0e9 : tensor<f32>
          %score = ten.select %seen, %s, %fill : tensor<f32>
          ten.yield %score
        } : tensor<4x9x8xf32>, tensor<4x9xf32>, tensor<4x9xf32>

    The region is optional. It takes a score, an i64 index for each axis of the scores, and arrays,
    and holds rank-0 elementwise ops, constants and gathers. It yields the new score, and perhaps a
    factor for the weight that does not depend on the score, such as dropout's.

    With `causal`, query i sees the keys up to i. A row of -inf gives NaN, or 0 with `zeroing`.
    `peak` is each row's largest score, and a constant to gradients. `total` is its sum of
    exp(score - peak), and 0 for a row of -inf. For 16-bit q, k and v, these and the scores are f32.

    `bias %b mask %m fill %f dropout %d` may follow the scale instead, each with the scores' shape.
    They are read as the region select(m, s + b, f) with the factor d. The default fill is -inf.
    """

    name = "ten.attention"
    zeroing = opt_prop_def(UnitAttr)
    ROLES = ("q", "k", "v")
    FLAGS = (*Attending.FLAGS, "zeroing")
    REGION_INPUTS = 1

    def __init__(
        self, q: SSAValue, k: SSAValue, v: SSAValue, scoring: Scoring, zeroing: bool = False
    ) -> None:
        self.build_from((q, k, v), scoring, zeroing=zeroing)

    @staticmethod
    def infer(q: SSAValue, k: SSAValue, v: SSAValue) -> list[Attribute]:
        rows, dtype = shape_of(q)[:-1], dtype_of(q)
        return [tensor((*rows, shape_of(v)[-1]), dtype), *[tensor(rows, dtype.accumulator)] * 2]

    @property
    def flops(self) -> int:
        return 2 * self.points * bound(sum(self.widths))

    def axis_maps(self) -> list[AxisMap]:
        """Also the queries, unless `causal` ties each to its position."""
        row = len(self.score_shape) - 2
        return super().axis_maps() + ([] if self.causal else self._cut(row, (row, None, None)))


@irdl_op_definition
class AttentionGradOp(Attending):
    """The gradients of `ten.attention`'s q, k and v, from its operands and statistics.

        %dq, %dk, %dv = ten.attention_grad %q, %k, %v, %dout, %peak, %total, %delta scale 0.125
            : tensor<4x9x8xf32>, tensor<4x7x8xf32>, tensor<4x7x8xf32>

    For each row, delta = sum(dout * out) - dtotal * total. With p = exp(scores - peak) / total,
    the gradient of the scores is p * (dout @ v.mT * factor - delta). The region takes that as a
    second input, `score(%s, %ds)`, and yields the gradient of `%s` after the score.
    """

    name = "ten.attention_grad"
    ROLES = ("q", "k", "v", "dout", "peak", "total", "delta")
    REGION_INPUTS = 2

    def __init__(self, tensors: Sequence[SSAValue], scoring: Scoring) -> None:
        self.build_from(tensors, scoring)

    @staticmethod
    def infer(q: SSAValue, k: SSAValue, v: SSAValue) -> list[Attribute]:
        return [q.type, k.type, v.type]

    @property
    def flops(self) -> int:
        d, e = self.widths
        return 2 * self.points * bound(3 * d + 2 * e)

    def verify_(self) -> None:
        super().verify_()
        out, row, _ = AttentionOp.infer(*self.operands[:3])
        for name, value in zip(self.ROLES[3:], self.tensors[3:], strict=True):
            _check_type(name, value, out if name == "dout" else row)


def _check_matrices(q: SSAValue, k: SSAValue, v: SSAValue) -> None:
    a, b, c = map(shape_of, (q, k, v))
    fits = len(a) == len(b) == len(c) > 1 and (a[:-2], a[-1], b[:-1]) == (b[:-2], b[-1], c[:-1])
    if not (fits and dtype_of(q) is dtype_of(k) is dtype_of(v) and dtype_of(q).is_float):
        raise VerifyException(
            "attention needs [..., I, D], [..., J, D] and [..., J, E] of one float type, "
            f"but has {listed(x.type for x in (q, k, v))}"
        )


def _check_type(name: str, value: SSAValue, wanted: Attribute) -> None:
    if value.type != wanted:
        raise VerifyException(f"'{name}' is {value.type}, but must be {wanted}")
