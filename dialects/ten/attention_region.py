"""Attention's score region: a scalar function from a score and its indices to a score.

It is FlexAttention's `score_mod`, and a mask is a `select` of -inf in it.

    score(%s) at(%h, %i, %j) with(%t = %table) {
      %bias = ten.gather %t[%h, %j] axes [0, 1] wrap : tensor<f32>
      %biased = ten.add %s, %bias : tensor<f32>
      ten.yield %biased
    }
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ..base import require
from ..index import Index
from ..interfaces import Axis, Forwarding
from ..types import I64, DType, Shape, dtype_of, shape_of, tensor
from .builder import Builder
from .constants import ConstantOp, SizeOp
from .elementwise import Elementwise
from .indexing import GatherOp
from .regions import YieldOp, check_body, yielded

INDEX = tensor((), I64)


def is_scalar_op(op: Operation) -> bool:
    """Whether `op` may stand in a score region."""
    if isinstance(op, Forwarding):  # such as `grad.stop`
        return len(op.results) == 1 and not shape_of(op.results[0])
    return isinstance(op, Elementwise | ConstantOp | SizeOp | GatherOp) and not shape_of(
        op.results[0]
    )


@dataclass(frozen=True)
class ScoreRegion:
    """The block takes the inputs, then an index for each of `rank` axes, then the `arrays`.

    It yields one value for each input, and then perhaps a factor for the weight, as for dropout.
    """

    block: Block
    arrays: Sequence[SSAValue]
    rank: int

    @property
    def inputs(self) -> Sequence[SSAValue]:
        """The scaled product. In a gradient, the cotangent of the yielded score follows it."""
        return self.block.args[: len(self.block.args) - len(self.arrays) - self.rank]

    @property
    def indices(self) -> Sequence[SSAValue]:
        return self.block.args[len(self.inputs) :][: self.rank]

    @property
    def parameters(self) -> Sequence[SSAValue]:
        """What stands for the arrays inside."""
        return self.block.args[len(self.block.args) - len(self.arrays) :]

    @property
    def ops(self) -> list[Operation]:
        return list(self.block.ops)[:-1]

    @property
    def outputs(self) -> Sequence[SSAValue]:
        """The score. In a gradient, the cotangent of the scaled product follows it."""
        return yielded(self.block)[: len(self.inputs)]

    @property
    def factor(self) -> SSAValue | None:
        return next(iter(yielded(self.block)[len(self.inputs) :]), None)

    def verify(self, dtype: DType, inputs: int) -> None:
        scalar = tensor((), dtype)
        arrays = [x.type for x in self.arrays]
        check_body(self.block, [*[scalar] * inputs, *[INDEX] * self.rank, *arrays])
        values = yielded(self.block)
        for op in self.ops:
            if not is_scalar_op(op):
                problem = "a score region takes rank-0 elementwise ops, constants and gathers"
                raise VerifyException(f"{problem}, not this '{op.name}'")
        if len(values) - inputs not in (0, 1) or any(x.type != scalar for x in values):
            wanted = "the score" if inputs == 1 else "the score, the product's cotangent"
            raise VerifyException(f"the region must yield {wanted} and at most a factor: {scalar}")
        require(self.factor not in self.dependents(self.inputs), "the factor depends on the score")
        is_circular = values[0] in self.dependents(self.inputs[1:])
        require(not is_circular, "the score depends on its own cotangent")

    def dependents(self, sources: Sequence[SSAValue]) -> set[SSAValue]:
        """`sources`, and all that the region computes from them."""
        found = set(sources)
        for op in self.ops:
            if not found.isdisjoint(op.operands):
                found.update(op.results)
        return found

    def array_axes(self, axis: int, extent: int) -> list[Axis] | None:
        """Each array's axis that runs along this one of the scores; None if the index does more."""
        index, places = self.indices[axis], dict[SSAValue, Axis]()
        if not all(isinstance(use.operation, GatherOp) for use in index.uses):
            return None
        for op in self.ops:
            if isinstance(op, GatherOp):
                hits = [at for at, x in zip(op.axes.data, op.indices) if x is index]
                place = hits[0] if hits else None
                if [shape_of(op.input)[at] for at in hits] not in ([], [extent]):
                    return None
                if places.setdefault(op.input, place) != place:
                    return None
        return [places.get(x) for x in self.parameters]

    def over(self, arrays: Sequence[SSAValue], batched: bool = False) -> ScoreRegion:
        """A copy that reads other arrays. If `batched`, they and the scores have one more axis."""
        rank, count = self.rank + batched, len(self.inputs)
        types = [*(x.type for x in self.inputs), *[INDEX] * rank, *(x.type for x in arrays)]
        new = ScoreRegion(Block(arg_types=types), arrays, rank)
        kept = [*new.inputs, *new.block.args[count + batched :]]
        values: dict[SSAValue, SSAValue] = dict(zip(self.block.args, kept, strict=True))
        b, first = Builder(new.block), new.indices[0]
        for x in self.parameters if batched else ():
            if not shape_of(x):
                values[x] = b.value(GatherOp(values[x], [first], [0], mode="clamp"))
        for op in self.block.ops:
            b.location = op.location
            if batched and isinstance(op, GatherOp):
                source, *indices = (values[x] for x in op.operands)
                axes = [0, *(axis + 1 for axis in op.axes.data)]
                read = GatherOp(source, [first, *indices], axes, mode=op.mode.data)
                values[op.result] = b.value(read)
            else:
                b.insert(op.clone(values))
        return new

    def affine_values(self, at: Sequence[Index]) -> dict[SSAValue, Index]:
        """The integers that are index expressions, and never overflow, if the indices are `at`."""
        found = dict(zip(self.indices, at, strict=True))
        for op in self.ops:
            result, index = op.results[0], None
            if not (dtype := dtype_of(result)).is_integer:
                continue
            if isinstance(op, ConstantOp):
                index = Index.of(int(op.array()))
            elif isinstance(op, SizeOp):
                index = Index.of(op.value.data)
            elif isinstance(op, Elementwise) and all(x in found for x in op.operands):
                index = _affine(op.MNEMONIC, *(found[x] for x in op.operands))
            if index is not None and dtype.lowest <= index.low and index.high <= dtype.highest:
                found[result] = index
        return found


def _affine(mnemonic: str, x: Index, *others: Index) -> Index | None:
    y = others[0] if others else x
    match mnemonic:
        case "cast" | "neg":
            return x if mnemonic == "cast" else -x
        case "add" | "sub":
            return x + y if mnemonic == "add" else x - y
        case "mul" if not (x.terms and y.terms):
            return x * y.constant if x.terms else y * x.constant
        case "div" | "rem" if x.low >= 0 and not y.terms and y.low > 0:
            return x // y.constant if mnemonic == "div" else x % y.constant
        case _:
            return None


class ScoreBuilder(Builder):
    """Writes a score region for scores of this shape and type."""

    def __init__(
        self, shape: Shape, dtype: DType, location: LocationAttr | None = None, inputs: int = 1
    ) -> None:
        types = [*[tensor((), dtype)] * inputs, *[INDEX] * len(shape)]
        super().__init__(Block(arg_types=types), location)
        self.inputs: Sequence[SSAValue] = self.block.args[:inputs]
        self.indices: Sequence[SSAValue] = self.block.args[inputs:]
        names = ["s", "ds"][:inputs] + [f"b{n}" for n in range(len(shape) - 2)] + ["i", "j"]
        for argument, name in zip(self.block.args, names, strict=True):
            argument.name_hint = name
        self.arrays: dict[SSAValue, SSAValue] = {}

    def read(
        self, array: SSAValue, indices: Sequence[SSAValue] = (), mode: str = "clamp"
    ) -> SSAValue:
        """An element of a tensor outside the region."""
        if array not in self.arrays:
            self.arrays[array] = self.block.insert_arg(array.type, len(self.block.args))
        if not indices:
            return self.arrays[array]
        return self.value(GatherOp(self.arrays[array], indices, range(len(indices)), mode=mode))

    def at_score(self, array: SSAValue) -> SSAValue:
        """The element of a tensor that broadcasts to the scores."""
        shape = shape_of(array)
        pairs = zip(self.indices[len(self.indices) - len(shape) :], shape, strict=True)
        return self.read(array, [x if n != 1 else self.full((), 0, I64) for x, n in pairs])

    def copy(self, op: Operation, operands: Sequence[SSAValue]) -> SSAValue:
        """A scalar op of another block."""
        clone = op.clone(dict(zip(op.operands, operands, strict=True)))
        self.block.add_op(clone)
        return clone.results[0]

    def finish(self, *outputs: SSAValue, factor: SSAValue | None = None) -> ScoreRegion | None:
        """None if it does nothing."""
        if factor is None and outputs == tuple(self.inputs):
            return None
        self.insert(YieldOp(*outputs, *filter(None, [factor])))
        return ScoreRegion(self.block, list(self.arrays), len(self.indices))


def region_of_operands(
    extras: Mapping[str, SSAValue], shape: Shape, dtype: DType, is_gradient: bool
) -> ScoreRegion | None:
    """select(mask, score + bias, fill), with the factor `dropout`: tensors of the scores' shape."""
    if 0 in shape:
        return None
    b = ScoreBuilder(shape, dtype, inputs=1 + is_gradient)
    read = {name: b.at_score(x) for name, x in extras.items()}
    score, *cotangents = b.inputs
    if "bias" in read:
        score = b.add(score, read["bias"])
    if "mask" in read:
        score = b.select(read["mask"], score, read.get("fill", -math.inf))
        cotangents = [b.select(read["mask"], each, 0) for each in cotangents]
    return b.finish(score, *cotangents, factor=read.get("dropout"))
