"""A score region as ops on whole tensors.

Each value has only the axes of the scores that it varies along. So the gradient of what a batch
shares is summed over the batch before it is scattered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from ...dialects import ten
from ...dialects.sizes import surely
from ...dialects.types import I64, dtype_of, shape_of, tensor
from ..editing import ancestors


class _Varying(NamedTuple):
    value: SSAValue
    axes: tuple[int, ...]
    """The axis of the scores for each of its own, in ascending order."""


def expand_region(
    b: ten.Builder,
    region: ten.ScoreRegion,
    inputs: Sequence[SSAValue],
    arrays: Sequence[SSAValue],
    rows: SSAValue | None = None,
) -> tuple[list[SSAValue], SSAValue | None]:
    """An output for each of `inputs`, and the factor. They have the shape of the inputs.

    `rows` are the positions of the queries, if not 0, 1, 2... An array may be given widened.
    """
    shape, outer = shape_of(inputs[0]), b.location
    writer = _Writer(b, shape, dict(zip(region.parameters, arrays, strict=True)))
    values, everywhere = writer.values, tuple(range(len(shape)))
    values |= {inner: _Varying(x, everywhere) for inner, x in zip(region.inputs, inputs)}
    for axis, index in enumerate(region.indices):
        if rows is not None and axis == len(shape) - 2:
            values[index] = _Varying(rows, (axis,))
        else:
            values[index] = _Varying(b.iota([shape[axis]], 0, I64), (axis,))
            writer.counting[index] = axis
    for inner, array in writer.arrays.items():
        if not shape_of(array):
            values[inner] = _Varying(b.cast(array, dtype_of(inner)), ())
    wanted = [*region.outputs[: len(inputs)], *filter(None, [region.factor])]
    for op in ancestors(wanted, set(region.block.args).__contains__):
        b.location = (
            op.location if isinstance(op, ten.GatherOp) and op.mode.data != "clamp" else outer
        )
        if isinstance(op, ten.GatherOp):
            values[op.result] = writer.gather(op)
            continue
        axes, operands = writer.aligned(op.operands)
        type = tensor([shape[axis] for axis in axes], dtype_of(op.results[0]))
        new = op.create(operands=operands, result_types=[type], properties=dict(op.properties))
        values[op.results[0]] = _Varying(b.value(new), axes)
    b.location = outer
    results = [b.broadcast(values[x].value, shape, values[x].axes) for x in wanted]
    return results[: len(inputs)], results[-1] if region.factor else None


class _Writer:
    def __init__(
        self, b: ten.Builder, shape: Sequence[int], arrays: dict[SSAValue, SSAValue]
    ) -> None:
        self.b, self.shape, self.arrays = b, shape, arrays
        self.values: dict[SSAValue, _Varying] = {}
        self.counting: dict[SSAValue, int] = {}
        """The indices that are 0, 1, 2... along an axis of the scores."""

    def aligned(self, scalars: Sequence[SSAValue]) -> tuple[tuple[int, ...], list[SSAValue]]:
        """All the axes of some values, and each of them broadcast to those."""
        parts = [self.values[x] for x in scalars]
        axes = tuple(sorted({axis for part in parts for axis in part.axes}))
        shape = [self.shape[axis] for axis in axes]
        return axes, [self.b.broadcast(x, shape, [*map(axes.index, own)]) for x, own in parts]

    def gather(self, op: ten.GatherOp) -> _Varying:
        """An axis that is read straight along one of the scores needs no index."""
        b, x = self.b, self.arrays[op.input]
        indices = dict(sorted(zip(op.axes.data, op.indices, strict=True)))
        whole: dict[int, int] = {}
        for at, index in indices.items():
            others = {a for n, y in indices.items() if n != at for a in self.values[y].axes}
            axis = self.counting.get(index)
            if (
                axis is not None
                and axis not in others
                and surely(self.shape[axis] <= shape_of(x)[at])
            ):
                whole[at] = axis
        listed = [at for at in indices if at not in whole]
        axes, tensors = self.aligned([indices[at] for at in listed])
        if listed:
            x = b.value(ten.GatherOp(x, tensors, listed, mode=op.mode.data))
        axes += tuple(whole.values())
        x = b.slice(x, [0] * len(axes), [self.shape[axis] for axis in axes])
        x = b.permute(x, sorted(range(len(axes)), key=axes.__getitem__))
        return _Varying(b.cast(x, dtype_of(op.result)), tuple(sorted(axes)))
