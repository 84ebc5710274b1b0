"""Attention and its gradient, the one composite that has ops of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import TensorType, UnitAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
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
    same_axes,
)
from ..types import BOOL, F32, F64, Shape, dtype_of, layout_of, shape_of, tensor
from .constants import encode, number_text
from .elementwise import ExpOp

EXTRAS = ("bias", "mask", "fill", "dropout")
"""The optional operands, in order. Each has the shape of the scores."""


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

    scores = select(mask, scale * product + bias, fill), and -inf past the diagonal if `causal`.
    The weights are softmax(scores) * dropout. Without a `fill`, a masked score is -inf.
    """

    scale: float = 1.0
    causal: bool = False
    tf32: bool = False
    bias: SSAValue | None = None
    mask: SSAValue | None = None
    fill: SSAValue | None = None
    dropout: SSAValue | None = None

    @property
    def extras(self) -> dict[str, SSAValue]:
        return {name: x for name in EXTRAS if (x := getattr(self, name)) is not None}


class Attending(Op, HasCost, HasAxisMaps):
    """An op on queries [..., I, D], keys [..., J, D] and values [..., J, E], its first operands.

    Its last operands are the extras whose flags are set.
    """

    inputs = var_operand_def(TensorType)
    scale = prop_def(Real)
    causal = opt_prop_def(UnitAttr)
    tf32 = opt_prop_def(UnitAttr)
    bias = opt_prop_def(UnitAttr)
    mask = opt_prop_def(UnitAttr)
    fill = opt_prop_def(UnitAttr)
    dropout = opt_prop_def(UnitAttr)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())
    PRINTS_OPERAND_TYPES = False

    ROLES: ClassVar[tuple[str, ...]]
    """The operands that are always there."""
    FLAGS: ClassVar[tuple[str, ...]] = ("causal", "tf32")

    def build_from(self, tensors: Sequence[SSAValue], scoring: Scoring, **flags: bool) -> None:
        flags |= dict.fromkeys(scoring.extras, True)
        flags |= {"causal": scoring.causal, "tf32": scoring.tf32}
        _check_matrices(*tensors[:3])
        self.setup(
            [*tensors, *scoring.extras.values()],
            self.infer(*tensors[:3]),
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
    def extras(self) -> dict[str, SSAValue]:
        names = (name for name in EXTRAS if name in self.properties)
        return dict(zip(names, self.operands[len(self.ROLES) :], strict=True))

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale.data, bool(self.causal), bool(self.tf32), **self.extras)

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
        return 0 in self.score_shape or min(*self.score_shape[-2:], *self.widths) < 2

    def verify_(self) -> None:
        count = len(self.ROLES) + sum(name in self.properties for name in EXTRAS)
        require(len(self.operands) == count, f"'{self.name}' takes {', '.join(self.ROLES)}")
        _check_matrices(*self.operands[:3])
        dtype = dtype_of(self.operands[0])
        require(math.isfinite(self.scale.data), "the scale must be finite")
        require(not self.tf32 or dtype is F32, "tf32 needs f32 operands")
        require(self.mask or not self.fill, "a fill needs a mask")
        for name, value in self.extras.items():
            element = BOOL if name == "mask" else dtype.accumulator
            _check_type(name, value, tensor(self.score_shape, element))
        self.expect(*self.infer(*self.operands[:3]))

    def print_fields(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_list(self.tensors, printer.print_ssa_value)
        printer.print_string(" scale ")
        self.scale.print_bare(printer)
        for name, value in self.extras.items():
            printer.print_string(f" {name} ")
            printer.print_ssa_value(value)
        printer.print_string("".join(f" {name}" for name in self.FLAGS if name in self.properties))

    @classmethod
    def parse_fields(cls, parser: Parser) -> tuple[list[SSAValue], dict[str, Attribute]]:
        operands = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, lambda: parse_operand(parser)
        )
        parser.parse_keyword("scale")
        properties: dict[str, Attribute] = {"scale": Real(Real.parse_bare(parser))}
        for name in (*EXTRAS, *cls.FLAGS):
            if parser.parse_optional_keyword(name):
                properties[name] = UnitAttr()
                operands += [parse_operand(parser)] if name in EXTRAS else []
        return operands, properties

    @property
    def points(self) -> int:
        return math.prod(self.score_shape)

    @property
    def instructions(self) -> int:
        return ExpOp.COST + sum(self.widths)

    @property
    def combiner(self) -> str:
        return "add"

    def rereads(self, operand: SSAValue) -> bool:
        return operand in self.operands[:3]

    def axis_maps(self) -> list[AxisMap]:
        return same_axes(self, range(len(self.score_shape) - 2))

    def batched(self, operands: Sequence[SSAValue], size: int) -> Operation:
        types = [tensor((size, *shape), dtype) for shape, dtype in map(layout_of, self.results)]
        return self.resized(operands, types)


@irdl_op_definition
class AttentionOp(Attending):
    """softmax(select(mask, scale * q @ k.mT + bias, fill)) * dropout @ v, and two row statistics.

        %out, %peak, %total = ten.attention %q, %k, %v scale 0.125 mask %m causal zeroing
            : tensor<4x9x8xf32>, tensor<4x9xf32>, tensor<4x9xf32>

    `fill` is -inf unless given. With `causal`, query i sees the keys up to i. A row of -inf gives
    NaN, or 0 with `zeroing`. `peak` is each row's largest score, and a constant to gradients.
    `total` is its sum of exp(score - peak), and 0 for a row of -inf. For 16-bit q, k and v,
    the statistics, `bias`, `fill` and `dropout` are f32.
    """

    name = "ten.attention"
    zeroing = opt_prop_def(UnitAttr)
    ROLES = ("q", "k", "v")
    FLAGS = (*Attending.FLAGS, "zeroing")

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
        return 2 * math.prod(self.score_shape) * sum(self.widths)

    def axis_maps(self) -> list[AxisMap]:
        """Also the queries, unless `causal` ties each to its position."""
        row = len(self.score_shape) - 2
        queries = AxisMap((row, None, None, *[row] * len(self.extras)), (row,) * 3)
        return super().axis_maps() + ([] if self.causal else [queries])


@irdl_op_definition
class AttentionGradOp(Attending):
    """The gradients of `ten.attention`'s q, k and v, from its operands and statistics.

        %dq, %dk, %dv = ten.attention_grad %q, %k, %v, %dout, %peak, %total, %delta scale 0.125
            : tensor<4x9x8xf32>, tensor<4x7x8xf32>, tensor<4x7x8xf32>

    For each row, delta = sum(dout * out) - dtotal * total. With p = exp(scores - peak) / total,
    the gradient of the scores is p * (dout @ v.mT * dropout - delta).
    """

    name = "ten.attention_grad"
    ROLES = ("q", "k", "v", "dout", "peak", "total", "delta")

    def __init__(self, tensors: Sequence[SSAValue], scoring: Scoring) -> None:
        self.build_from(tensors, scoring)

    @staticmethod
    def infer(q: SSAValue, k: SSAValue, v: SSAValue) -> list[Attribute]:
        return [q.type, k.type, v.type]

    @property
    def flops(self) -> int:
        d, e = self.widths
        return 2 * math.prod(self.score_shape) * (3 * d + 2 * e)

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
