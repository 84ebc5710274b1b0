"""The top of the builder: memory, `ten`'s elementwise ops, reductions and checked indices.

In registers, f16 and bf16 are f32 that has been rounded, a bool is an i1, and unsigned integers
are signless. So whatever computes takes the `DType` beside the values.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import math
from xdsl.ir import SSAValue

from ...dialects import shared
from ...dialects.base import Int, Text
from ...dialects.index import Index
from ...dialects.registers import lanes_of, register, stored
from ...dialects.sizes import bound, maximum, terms_of
from ...dialects.ten.reductions import identity
from ...dialects.types import BOOL, I32, I64, DType, buffer, count_of, dtype_of
from ..nests import Folding
from .elementwise import emit
from .indices import Indices

NEAR = 16 << 10
"""Bytes outside a buffer that an access may stray, as a window does at the edge of an image."""


class Code(Indices):
    """Builds the body of one `simd` or `simt` kernel. Scalars and vectors mix freely."""

    def local(self, count: int, dtype: DType) -> SSAValue:
        """A small uninitialized array, private to the thread."""
        return self.effect(shared.LocalOp, (), (buffer(count, dtype),))[0]

    def address(self, index: Index | int) -> tuple[SSAValue, Int | None]:
        """A scalar index, as the operand and the `offset` property of an access."""
        index = Index.of(index)
        offset = terms_of(index.constant).get((), 0)
        varying = self.index(index - offset)
        if self._width(index, index + 64) is I64:  # the offset and a lane are added in its type
            varying = self.convert(varying, I64)
        return varying, Int(offset) if offset else None

    def load(
        self, buffer: SSAValue, index: Index | int, lanes: int = 1, mask: SSAValue | None = None
    ) -> SSAValue:
        """Reads elements, which are 0 where `mask` is not set.

        A vector index reads an element for each lane, by a contiguous load or a gather.
        A scalar index reads `lanes` consecutive elements.
        """
        return self.from_stored(self.load_stored(buffer, index, lanes, mask), dtype_of(buffer))

    def store(
        self, value: SSAValue, buffer: SSAValue, index: Index | int, mask: SSAValue | None = None
    ) -> None:
        """Writes elements where `mask` is set, rounding an f32 to a buffer of 16-bit floats.

        A vector index writes an element for each lane. At a scalar index, lanes are consecutive.
        """
        self.store_stored(self.to_stored(value, dtype_of(buffer)), buffer, index, mask)

    def load_stored(
        self, buffer: SSAValue, index: Index | int, lanes: int = 1, mask: SSAValue | None = None
    ) -> SSAValue:
        """As `load`, but leaves the elements as they are in memory."""
        index, dtype = Index.of(index), dtype_of(buffer)
        if mask is not None and lanes_of(mask) > max(lanes, self.lanes_in(index)):
            one = self.load_stored(buffer, index, mask=self.any(mask))
            return self.select(mask, one, self.to_stored(self.constant(0, dtype), dtype))
        base, offsets, lanes = self._place(index, lanes)
        if mask is not None and lanes_of(mask) < lanes and self._strays(base, buffer):
            with self.when(mask, [self.to_stored(self.constant(0, dtype, lanes), dtype)]) as inside:
                inside.values = [self.load_stored(buffer, index, lanes)]
            return inside.values[0]
        masks = () if mask is None else (self.splat(mask, lanes),)
        types = (register(stored(dtype), lanes),)
        if offsets is None:
            at, offset = self.address(base)
            return self.effect(shared.LoadOp, (buffer, at, *masks), types, offset=offset)[0]
        if (mask is None or not self.narrow) and offsets == -self.lane(lanes):
            backwards = range(lanes - 1, -1, -1)
            masks = (self.shuffle(each, each, backwards) for each in masks)
            forward = self.load_stored(buffer, base - (lanes - 1), lanes, *masks)
            return self.shuffle(forward, forward, backwards)
        operands = (buffer, self.index(base), self.index(offsets), *masks)
        return self.effect(shared.GatherOp, operands, types)[0]

    def _strays(self, index: Index, buffer: SSAValue) -> bool:
        """Whether it may be far outside. On an unmapped page, a CPU's masked load is very slow."""
        beyond = max(-index.low, index.high - count_of(buffer))
        return not self.narrow and beyond * dtype_of(buffer).bytes > NEAR

    def store_stored(
        self, value: SSAValue, buffer: SSAValue, index: Index | int, mask: SSAValue | None = None
    ) -> None:
        """As `store`, for elements that have the form that they have in memory."""
        base, offsets, lanes = self._place(Index.of(index), lanes_of(value))
        masks = () if mask is None else (self.splat(mask, lanes),)
        value = self.splat(value, lanes)
        if offsets is None:
            at, offset = self.address(base)
            self.effect(shared.StoreOp, (value, buffer, at, *masks), offset=offset)
        else:
            operands = (value, buffer, self.index(base), self.index(offsets), *masks)
            self.effect(shared.ScatterOp, operands)

    def _place(self, index: Index, lanes: int) -> tuple[Index, Index | None, int]:
        """What all lanes share, each lane's offset unless they are consecutive, and the lanes."""
        vectors = self._vector_variables
        if vectors.isdisjoint(index.variables):
            return index, None, lanes
        lanes = self.lanes_in(index)
        varying = {atom: n for atom, n in index.terms if not vectors.isdisjoint(atom.variables)}
        base = Index({atom: n for atom, n in index.terms if atom not in varying}, index.constant)
        offsets = Index(varying)
        return base, None if offsets == self.lane(lanes) else offsets, lanes

    def apply(
        self, mnemonic: str, dtype: DType, *operands: SSAValue, to: DType | None = None
    ) -> SSAValue:
        """An elementwise op of `ten`. `dtype` is its last operand's, and `to` a cast's result's."""
        return emit(self, mnemonic, dtype, operands, to)

    def cast(self, value: SSAValue, source: DType, to: DType) -> SSAValue:
        return emit(self, "cast", source, (value,), to)

    def fma(self, a: SSAValue, b: SSAValue, c: SSAValue) -> SSAValue:
        """a * b + c in f32 or f64, rounded once on machines that can."""
        return self.op(math.FmaOp, a, b, c)

    def identity(self, kind: str, dtype: DType, lanes: int = 1) -> SSAValue:
        """What a reduction by add, mul, max or min starts from."""
        return self.constant(identity(kind, dtype), dtype, lanes)

    def combine(self, kind: str, dtype: DType, first: SSAValue, second: SSAValue) -> SSAValue:
        """One step of a reduction. 16-bit floats are not rounded: that is for `rounded`, once."""
        return emit(self, kind, dtype.accumulator, (first, second))

    def combine_each(
        self, foldings: Sequence[Folding], first: Sequence[SSAValue], second: Sequence[SSAValue]
    ) -> list[SSAValue]:
        """One step of each of several reductions."""
        triples = zip(foldings, first, second, strict=True)
        return [self.combine(node.kind, node.dtype, a, b) for node, a, b in triples]

    def combine_lanes(self, kind: str, dtype: DType, vector: SSAValue) -> SSAValue:
        """Reduces a vector to a scalar, by combining its halves until one lane is left."""
        while (lanes := lanes_of(vector)) > 1:
            vector = self.combine(kind, dtype, *self.halves(vector, lanes))
        return vector

    def halves(self, vector: SSAValue, lanes: int) -> tuple[SSAValue, SSAValue]:
        """The lower and the upper half of a vector of `lanes` lanes."""
        if lanes == 2:
            return self.extract(vector, 0), self.extract(vector, 1)
        low, high = range(lanes // 2), range(lanes // 2, lanes)
        return self.shuffle(vector, vector, low), self.shuffle(vector, vector, high)

    def fail(self, message: str) -> None:
        """Reports an IndexError. `shared.number_failures` gives the codes, once all is lowered."""
        self.effect(shared.FailOp, code=Int(1), message=Text(message))

    def check(
        self, value: SSAValue, dtype: DType, extent: int, mode: str, mask: SSAValue | None = None
    ) -> Index:
        """An integer made safe as an index below `extent`, by the mode wrap, strict or clamp.

        A lane that is out of range becomes 0, and fails unless it is masked off.
        """
        wide = I64 if dtype.bytes == 8 or bound(extent) >= 1 << 31 else I32
        signed = dtype.kind == "i"
        value = self.convert(value, wide, unsigned=not signed)
        zero, size = self.constant(0, wide), self.index(extent, wide)
        if mode == "clamp":
            value = self.apply("max", wide, value, zero) if signed else value
            other = self.index(maximum(extent - 1, 0), wide)
        else:
            if mode == "wrap" and signed:
                wrapped = self.apply("add", wide, value, size)
                value = self.select(self.compare("lt", value, zero), wrapped, value)
            other = zero
        outside = self.compare("uge", value, size)
        if mode != "clamp":
            wrong = outside if mask is None else self.apply("and", BOOL, outside, mask)
            with self.when(self.any(wrong)):
                self.fail(f"an index is out of range for an axis of size {extent}")
        safe = self.select(outside, other, value)
        return self.variable(safe, maximum(extent, 1))
