"""The meaning in NumPy of each `ten` op."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from ...dialects import ten
from ...dialects.diagnostics import StepLimitError, failure_at, too_many_steps
from ...dialects.ten.indexing import NOT_SORTED
from ...dialects.types import I64, dtype_of, layout_of, shape_of
from .collectives import (
    evaluate_all_gather,
    evaluate_all_reduce,
    evaluate_exchange,
    evaluate_reduce_scatter,
)
from .convolution import evaluate_conv, evaluate_transform
from .foreach import evaluate_foreach
from .numerics import Array, combined, contract, reduce, rounded, summing_type, widened
from .tensor_expressions import evaluate_compute

Rule = Callable[..., Array | Sequence[Array]]
Run = Callable[[Block, Sequence[Array]], list[Array]]
"""Runs a block on arguments, and gives what it yields."""
RULES: dict[type[Operation], Rule] = {
    ten.ComputeOp: evaluate_compute,
    ten.ConvOp: evaluate_conv,
    ten.TransformOp: evaluate_transform,
    ten.ForeachOp: evaluate_foreach,
    ten.AllReduceOp: evaluate_all_reduce,
    ten.AllGatherOp: evaluate_all_gather,
    ten.ReduceScatterOp: evaluate_reduce_scatter,
    ten.ExchangeOp: evaluate_exchange,
}


def rule(*op_types: type[Operation]) -> Callable[[Rule], Rule]:
    """Registers `function(op, *operands)`, which returns the op's result or a list of them.

    The rule of an op that runs blocks is `function(op, run, *operands)`, and returns a list.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@rule(ten.ConstantOp)
def _constant(op: ten.ConstantOp) -> Array:
    return op.array()


@rule(ten.SizeOp)
def _size(op: ten.SizeOp) -> Array:
    return np.array(op.value.data, np.int64)


@rule(ten.IotaOp)
def _iota(op: ten.IotaOp) -> Array:
    shape, dtype = layout_of(op.result)
    steps = ten.CastOp.evaluate([_positions(shape, op.axis.data)], I64, dtype)
    return np.broadcast_to(steps, shape)


def _positions(shape: Sequence[int], axis: int) -> Array:
    """0, 1, ... along `axis`, ready to broadcast to `shape`."""
    return np.arange(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))


@rule(*ten.ELEMENTWISE.values())
def _elementwise(op: ten.Elementwise, *inputs: Array) -> Array:
    shape, dtype = layout_of(op.result)
    result = op.evaluate([_unrepeated(each) for each in inputs], dtype_of(op.inputs[-1]), dtype)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _unrepeated(array: Array) -> Array:
    """A broadcast array with each repeated axis cut to one element, so that it stays cheap."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


@rule(ten.BroadcastOp)
def _broadcast(op: ten.BroadcastOp, x: Array) -> Array:
    shape = shape_of(op.result)
    added = [axis for axis in range(len(shape)) if axis not in op.axes.data]
    return np.broadcast_to(np.expand_dims(x, added), shape)


@rule(ten.ReshapeOp)
def _reshape(op: ten.ReshapeOp, x: Array) -> Array:
    return x.reshape(shape_of(op.result))


@rule(ten.PermuteOp)
def _permute(op: ten.PermuteOp, x: Array) -> Array:
    return x.transpose(op.order.data)


@rule(ten.ReverseOp)
def _reverse(op: ten.ReverseOp, x: Array) -> Array:
    return np.flip(x, op.axes.data)


@rule(ten.SliceOp)
def _slice(op: ten.SliceOp, x: Array) -> Array:
    return x[tuple(map(slice, op.start.data, op.stop.data, op.step.data))]


@rule(ten.PadOp)
def _pad(op: ten.PadOp, x: Array, value: Array) -> Array:
    result = np.full(shape_of(op.result), value)
    amounts = zip(result.shape, op.low.data, op.high.data, op.interior.data, strict=True)
    result[tuple(slice(low, size - high, gap + 1) for size, low, high, gap in amounts)] = x
    return result


@rule(ten.ConcatOp)
def _concat(op: ten.ConcatOp, *inputs: Array) -> Array:
    return np.concatenate(inputs, op.axis.data)


@rule(ten.BarrierOp)
def _barrier(op: ten.BarrierOp, *inputs: Array) -> Sequence[Array]:
    return inputs


@rule(ten.ReduceOp)
def _reduce(op: ten.ReduceOp, x: Array) -> Array:
    kind, axes = op.kind.data, op.axes.data
    if kind in ("argmax", "argmin"):
        return getattr(np, kind)(widened(x), axes[0]).astype(np.int64)
    return rounded(reduce(kind, x, axes), dtype_of(op.result))


@rule(ten.CumulateOp)
def _cumulate(op: ten.CumulateOp, x: Array) -> Array:
    kind, axis = op.kind.data, op.axis.data
    flipped = (axis,) if op.reverse else ()
    wide, x = summing_type(kind, x), np.flip(widened(x), flipped)
    running = combined(kind, lambda ufunc, x: ufunc.accumulate(x, axis, wide), x)
    return rounded(np.flip(running, flipped), dtype_of(op.result))


@rule(ten.ContractOp)
def _contract(op: ten.ContractOp, lhs: Array, rhs: Array) -> Array:
    return rounded(contract(widened(lhs), widened(rhs), *op.terms), dtype_of(op.result))


def _addresses(
    op: ten.GatherOp | ten.ScatterOp, indices: Sequence[Array]
) -> tuple[tuple[Array, ...], Array]:
    """Safe indices for the batch axes and the indexed axes, and where they were in range."""
    shape, common, mode = shape_of(op.input), indices[0].shape, op.mode.data
    addresses = [
        np.broadcast_to(_positions(common, at), common) for at in range(len(op.batch_axes))
    ]
    inside = np.ones(common, bool)
    for axis, given in zip(op.axes.data, indices, strict=True):
        size = shape[axis]
        index = (np.minimum(given, size) if given.dtype == np.uint64 else given).astype(np.int64)
        if mode == "wrap":
            index = np.where(index < 0, index + size, index)
        valid = (index >= 0) & (index < size)
        if mode in ("wrap", "strict") and not valid.all():
            problem = f"index {given[~valid][0]} is out of range for an axis of size {size}"
            raise IndexError(failure_at(op, problem))
        if mode == "drop":
            inside &= valid
        addresses.append(np.clip(index, 0, size - 1))
    return tuple(addresses), inside


@rule(ten.GatherOp)
def _gather(op: ten.GatherOp, x: Array, *indices: Array) -> Array:
    addresses, inside = _addresses(op, indices)
    if x.size == 0:  # a size that varies is 0 in this call
        return np.zeros(inside.shape + tuple(x.shape[axis] for axis in op.other_axes), x.dtype)
    values = x.transpose(op.batch_axes + op.axes.data + op.other_axes)[addresses]
    if inside.all():
        return values
    inside = inside.reshape(inside.shape + (1,) * len(op.other_axes))
    return np.where(inside, values, np.zeros((), x.dtype))


@rule(ten.ScatterOp)
def _scatter(op: ten.ScatterOp, x: Array, updates: Array, *indices: Array) -> Array:
    addresses, inside = _addresses(op, indices)
    if updates.size == 0 or x.size == 0:
        return x
    order, kind = op.batch_axes + op.axes.data + op.other_axes, op.kind.data
    convert: Any = np.asarray if kind == "set" else widened
    result = np.array(convert(x).transpose(order), order="C")
    indexed = result.shape[: len(addresses)]
    rows, values = result.reshape(prod(indexed), -1), convert(updates).reshape(inside.size, -1)
    targets = np.ravel_multi_index(addresses, indexed).reshape(-1)
    if not inside.all():
        targets, values = targets[inside.reshape(-1)], values[inside.reshape(-1)]
    if op.sorted and (targets[1:] < targets[:-1]).any():
        raise IndexError(failure_at(op, NOT_SORTED))
    if kind == "set":
        distinct, from_end = np.unique(targets[::-1], return_index=True)
        rows[distinct] = values[len(targets) - 1 - from_end]
    else:

        def update(ufunc: np.ufunc, old: Array, new: Array) -> Array:
            total = old.copy()
            if op.sorted:  # far faster
                distinct, starts = np.unique(targets, return_index=True)
                ufunc.at(total, distinct, ufunc.reduceat(new, starts, dtype=new.dtype))
            else:
                ufunc.at(total, targets, new)
            return total

        rows[...] = combined(kind, update, rows, values)
    return rounded(result.transpose(np.argsort(order)), dtype_of(op.result))


@rule(ten.ScanOp)
def _scan(op: ten.ScanOp, run: Run, *inputs: Array) -> list[Array]:
    first, length = op.carry_count.data, op.length.data
    second = first + op.sequence_count.data
    carries, sequences, invariants = inputs[:first], inputs[first:second], inputs[second:]
    stacks = [np.empty(shape_of(each), dtype_of(each).numpy) for each in op.results[first:]]
    for step in reversed(range(length)) if op.reverse else range(length):
        slices = (sequence[step, ...] for sequence in sequences)
        outputs = run(op.body.block, [*carries, *slices, *invariants])
        carries = outputs[:first]
        for stack, output in zip(stacks, outputs[first:], strict=True):
            stack[step] = output
    return [*carries, *stacks]


@rule(ten.WhileOp)
def _while(op: ten.WhileOp, run: Run, *inputs: Array) -> list[Array]:
    count, step = op.carry_count.data, 0
    carries, invariants = inputs[:count], inputs[count:]
    stacks = [np.zeros(shape_of(each), dtype_of(each).numpy) for each in op.results[count:]]
    while carries[0]:
        if step == op.limit:
            raise StepLimitError(too_many_steps(op, step))
        outputs = run(op.body.block, [*carries, *invariants])
        carries = outputs[:count]
        for stack, output in zip(stacks, outputs[count:], strict=True):
            stack[step] = output
        step += 1
    return [*carries, *stacks]


@rule(ten.SwitchOp)
def _switch(op: ten.SwitchOp, run: Run, index: Array, *inputs: Array) -> list[Array]:
    return run(op.blocks[min(max(int(index), 0), len(op.blocks) - 1)], inputs)


@rule(ten.UndefinedOp)
def _undefined(op: ten.UndefinedOp) -> Array:
    return np.zeros(shape_of(op.result), dtype_of(op.result).numpy)
