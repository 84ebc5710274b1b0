"""Rules for constants, and for the ops that move elements to places known in advance."""

from collections.abc import Sequence
from math import prod

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation, SSAValue

from ....dialects import dense, ten
from ....dialects.base import require
from ....dialects.sizes import maximum, minimum
from ....dialects.ten.builder import Operand
from ....dialects.types import I32, dtype_of, layout_of, real_count_of, shape_of, tensor
from ..attributes import integer, ints, text
from ..dynamic_axes import OPEN
from ..importer import Importer, Rule, Unsupported, rule

CUSTOM_CALLS: dict[str, Rule] = dict.fromkeys(
    ("Sharding", "annotate_device_placement", "LayoutConstraint"), lambda b, op, *inputs: inputs
)
"""By their targets. These three say where a tensor lives, which means nothing on one device."""


@rule("constant", "chlo.constant", pointwise=True)
def _constant(b: Importer, op: Operation) -> SSAValue:
    value = op.get_attr_or_prop("value")
    if not isinstance(value, DenseIntOrFPElementsAttr):
        raise Unsupported("whose value is elided or is no dense<...> literal")
    if len(value) == 1:
        return b.value(ten.ConstantOp(value.data.data, tensor(*layout_of(value.type))))
    return b.value(ten.ConstantOp.of(dense.array(value)))


@rule("iota")
def _iota(b: Importer, op: Operation) -> SSAValue:
    shape, dtype = layout_of(op.results[0])
    require(OPEN not in shape, "its shape is not known")
    return b.iota(shape, integer(op, "iota_dimension"), dtype)


@rule("get_dimension_size")
def _dimension_size(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.full((), shape_of(x)[integer(op, "dimension")], I32)


@rule("broadcast_in_dim")
def _broadcast_in_dim(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    """A bounded axis of the result is one of the operand's."""
    given = dict(zip(ints(op, "broadcast_dimensions"), shape_of(x), strict=True))
    declared = enumerate(shape_of(op.results[0]))
    return broadcast_in_dim(b, op, x, [given[axis] if n is OPEN else n for axis, n in declared])


def broadcast_in_dim(b: Importer, op: Operation, x: SSAValue, shape: Sequence[int]) -> SSAValue:
    axes = ints(op, "broadcast_dimensions")
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return b.broadcast(b.permute(x, order), shape, sorted(axes))


@rule("broadcast")
def _broadcast(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.broadcast(x, (*ints(op, "broadcast_sizes"), *shape_of(x)))


@rule("reshape")
def _reshape(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    """A bounded axis of the result takes what the others leave."""
    shape = shape_of(op.results[0])
    rest = lambda: real_count_of(x) // prod(n for n in shape if n is not OPEN)
    return b.reshape(x, [rest() if n is OPEN else n for n in shape])


@rule("transpose")
def _transpose(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.permute(x, ints(op, "permutation"))


@rule("reverse")
def _reverse(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.value(ten.ReverseOp(x, axes)) if (axes := ints(op, "dimensions")) else x


@rule("slice")
def _slice(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.slice(x, ints(op, "start_indices"), ints(op, "limit_indices"), ints(op, "strides"))


@rule("concatenate")
def _concatenate(b: Importer, op: Operation, *inputs: SSAValue) -> SSAValue:
    return b.concat(inputs, integer(op, "dimension"))


def pad(
    b: Importer,
    x: SSAValue,
    value: Operand,
    low: Sequence[int],
    high: Sequence[int],
    interior: Sequence[int],
) -> SSAValue:
    """Pads, where a negative amount cuts."""
    x = b.pad(x, [maximum(n, 0) for n in low], [maximum(n, 0) for n in high], interior, value)
    stop = [size + minimum(n, 0) for size, n in zip(shape_of(x), high, strict=True)]
    return b.slice(x, [maximum(-n, 0) for n in low], stop)


@rule("pad")
def _pad(b: Importer, op: Operation, x: SSAValue, value: SSAValue) -> SSAValue:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    return pad(b, x, b.cast(value, dtype_of(x)), *(ints(op, name) for name in names))


@rule("optimization_barrier")
def _barrier(b: Importer, op: Operation, *inputs: SSAValue) -> Sequence[SSAValue]:
    """It keeps JAX's checkpoints apart. The ids are negative, to differ from those of ours."""
    return b.insert(ten.BarrierOp(inputs, next(b.barrier_ids))).results if inputs else ()


@rule("sdy.sharding_constraint", "sdy.reshard", pointwise=True)
def _sharding(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return x


@rule("custom_call")
def _custom_call(b: Importer, op: Operation, *inputs: SSAValue) -> SSAValue | Sequence[SSAValue]:
    if (target := text(op, "call_target_name")) not in CUSTOM_CALLS:
        raise Unsupported(f"of @{target}")
    return CUSTOM_CALLS[target](b, op, *inputs)
