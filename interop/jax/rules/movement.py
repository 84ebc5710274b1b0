"""Rules for constants, and for the ops that move elements to places known in advance."""

from collections.abc import Sequence

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr
from xdsl.ir import Operation, SSAValue

from ....dialects import dense, ten
from ....dialects.ten.builder import Operand
from ....dialects.types import I32, dtype_of, layout_of, shape_of, tensor
from ..attributes import integer, ints, text
from ..importer import Importer, Unsupported, rule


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
    return b.iota(shape, integer(op, "iota_dimension"), dtype)


@rule("get_dimension_size")
def _dimension_size(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.full((), shape_of(x)[integer(op, "dimension")], I32)


@rule("broadcast_in_dim")
def _broadcast_in_dim(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    axes = ints(op, "broadcast_dimensions")
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return b.broadcast(b.permute(x, order), shape_of(op.results[0]), sorted(axes))


@rule("broadcast")
def _broadcast(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.broadcast(x, (*ints(op, "broadcast_sizes"), *shape_of(x)))


@rule("reshape")
def _reshape(b: Importer, op: Operation, x: SSAValue) -> SSAValue:
    return b.reshape(x, shape_of(op.results[0]))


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
    x = b.pad(x, [max(n, 0) for n in low], [max(n, 0) for n in high], interior, value)
    stop = [size + min(n, 0) for size, n in zip(shape_of(x), high, strict=True)]
    return b.slice(x, [max(-n, 0) for n in low], stop)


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
def _custom_call(b: Importer, op: Operation, *inputs: SSAValue) -> Sequence[SSAValue]:
    """Only those that say where a tensor lives, which means nothing on one device."""
    target = text(op, "call_target_name")
    if target not in ("Sharding", "annotate_device_placement", "LayoutConstraint"):
        raise Unsupported(f"of @{target}")
    return inputs
