"""The lowering of `ten.argsort`."""

from ....dialects import ten
from ....dialects.index import Var, flatten
from ....dialects.types import BOOL, F32, I32, I64, U32, U64, shape_of
from ...nests import Nest, Node, Result, long_axes, volume
from ...nests.sorting import Argsort
from ..lowerings import nest_rule
from ..nest_builder import NestBuilder, indices_of

INFINITY_BITS = {I32: 0x7F80 << 16, I64: 0x7FF0 << 48}
NAN_BITS = {I32: 0x7FC0 << 16, I64: 0x7FF8 << 48}
"""Those of the usual NaN. Its low bits are 0, so it keeps a radix sort of 16-bit floats short."""


@nest_rule(ten.ArgsortOp)
def argsort_nests(b: NestBuilder, op: ten.ArgsortOp) -> list[Nest]:
    """y[i, r] = the j of rank r among key(x[i, j])"""
    shape, axis = shape_of(op.result), op.axis.data
    axes = [Var("r" if at == axis else f"b{at}", extent) for at, extent in enumerate(shape)]
    j, r = Var("j", op.length), axes[axis]
    if volume([j]) == 1:
        return [b.nest(op.result, b.axes(shape), b.const(0, I64))]
    key = _ordered(b, b.element(op.input, indices_of(j if each is r else each for each in axes)))
    if volume([j]) >= key.dtype.highest // 2:  # a strategy may keep positions in the keys' type
        key = b.cast(key, I64)
    key = b.apply("not", key) if op.descending else key
    roles = long_axes([j, r])
    position = b.add(Result(b.add(Argsort(key, roles)), 0))
    store = b.store(b.buffer_of(op.result), flatten(indices_of(axes), shape), position)
    batch = long_axes(each for each in axes if each is not r)
    return [Nest((*batch, *roles), (store,))]


def _ordered(b: NestBuilder, x: Node) -> Node:
    """An i32 or i64 that is in the same order as `x`."""
    signed = I64 if x.dtype.bytes == 8 else I32
    if x.dtype in (U32, U64):
        return b.apply("xor", b.apply("bitcast", x, dtype=signed), b.const(signed.lowest, signed))
    if x.dtype is BOOL or x.dtype.is_integer:
        return b.cast(x, signed)
    # A float is a sign and a magnitude. As two's complement, both zeros become 0.
    number = lambda value: b.const(value, signed)
    bits = b.apply("bitcast", b.cast(x, F32) if signed is I32 else x, dtype=signed)
    magnitude = b.apply("and", bits, number(signed.highest))
    key = b.apply("select", b.apply("lt", bits, number(0)), b.apply("neg", magnitude), magnitude)
    is_nan = b.apply("gt", magnitude, number(INFINITY_BITS[signed]))
    return b.apply("select", is_nan, number(NAN_BITS[signed]), key)
