"""Rules for gather, scatter and the dynamic slices.

Each of them moves, for every point of a batch, a window of the operand that starts where the
data say. An axis that the window covers moves whole, and each other axis gets an index tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ....dialects import ten
from ....dialects.sizes import maximum, minimum, surely
from ....dialects.types import I64, U64, Shape, count_of, dtype_of, is_static, shape_of
from ..attributes import Fields, integer, ints
from ..importer import Importer, Unsupported, returned, rule
from .reductions import combiner


@dataclass
class _Windows:
    """Windows of `sizes` in a tensor of `shape`. Each of `starts` has the shape `batch`, whose
    first axes run along the tensor's `paired` axes. Other axes start at 0."""

    shape: Shape
    sizes: Sequence[int]
    starts: dict[int, SSAValue]
    batch: Shape = ()
    paired: Sequence[int] = ()
    indexed: list[int] = field(init=False)
    moved: list[int] = field(init=False)
    """The axes of the tensor in the order in which they follow the batch in `ten`'s values."""

    def __post_init__(self) -> None:
        pairs = zip(self.sizes, self.shape, strict=True)
        if not all(surely(n >= 0) and surely(n <= size) for n, size in pairs):
            raise VerifyException(f"a window of {list(self.sizes)} may not fit {list(self.shape)}")
        free = [axis for axis in range(len(self.shape)) if axis not in self.paired]
        self.indexed = [axis for axis in free if self.sizes[axis] != self.shape[axis]]
        self.moved = self.indexed + [axis for axis in free if axis not in self.indexed]

    def indices(self, b: Importer, mode: str) -> list[SSAValue]:
        """Index tensors. A window that sticks out is moved inside ("clamp") or dropped whole."""
        long = [axis for axis in self.indexed if self.sizes[axis] not in (0, 1)]
        common = (*self.batch, *(self.sizes[axis] for axis in long))
        spread = lambda x: b.broadcast(x, common, range(len(self.batch)))
        indices: list[SSAValue] = []
        for axis in self.indexed:
            start = self.starts.get(axis) or b.full(self.batch, 0, I64)
            if axis in long:
                start = self._clamped(b, axis, start)
                steps = b.iota(common, len(self.batch) + long.index(axis), I64)
                indices.append(b.add(spread(start), steps))
            else:
                indices.append(spread(start))
        indices = indices or [b.full(common, 0, I64)]
        for axis, start in self.starts.items():
            if mode == "drop" and (axis in long or axis not in self.indexed):
                inside = b.apply("eq", self._clamped(b, axis, start), _wide(b, start))
                indices[0] = b.select(spread(inside), _wide(b, indices[0]), -1)
        return indices

    def known_start(self, b: Importer, *, clamps: bool) -> list[int] | None:
        """Of the only window, if the sizes decide it. JAX slices a dynamic shape this way."""
        first = [0] * len(self.shape)
        for axis, start in self.starts.items():
            if (known := b.known(start)[0]) is None:
                return None
            first[axis] = minimum(maximum(known, 0), self.shape[axis] - self.sizes[axis])
            if not clamps and first[axis] != known:
                return None
        return first

    def _clamped(self, b: Importer, axis: int, start: SSAValue) -> SSAValue:
        last = self.shape[axis] - self.sizes[axis]
        return b.apply("min", b.apply("max", _wide(b, start), 0), last)

    def _indexable(self, b: Importer, x: SSAValue) -> tuple[SSAValue, list[int]]:
        """`x` and its indexed axes. If it has none, it gets one of size 1 to index."""
        if self.indexed:
            return x, self.indexed
        return b.reshape(x, (*self.shape, 1)), [len(self.shape)]

    def read(self, b: Importer, x: SSAValue, mode: str) -> SSAValue:
        """The windows, with the batch's axes first and then those of `moved`."""
        x, axes = self._indexable(b, x)
        values = b.value(ten.GatherOp(x, self.indices(b, mode), axes, self.paired, mode))
        return b.reshape(values, (*self.batch, *(self.sizes[axis] for axis in self.moved)))

    def write(self, b: Importer, kind: str, x: SSAValue, values: SSAValue, mode: str) -> SSAValue:
        """Combines `values`, laid out as `read` gives them, into `x`."""
        is_slice = kind == "add" and not self.batch and dtype_of(x).is_float
        if is_slice and (first := self.known_start(b, clamps=False)) is not None:
            moved = b.reshape(values, [self.sizes[axis] for axis in self.moved])
            part = b.permute(moved, ten.inverse_order(self.moved))
            high = [n - low - size for n, low, size in zip(self.shape, first, self.sizes)]
            return b.add(x, b.pad(part, first, high, None, -0.0))
        indices, (x, axes) = self.indices(b, mode), self._indexable(b, x)
        whole = (self.shape[axis] for axis in self.moved[len(self.indexed) :])
        values = b.reshape(values, (*shape_of(indices[0]), *whole))
        result = b.value(ten.ScatterOp(kind, x, values, indices, axes, self.paired, mode))
        return b.reshape(result, self.shape)


def _wide(b: Importer, index: SSAValue) -> SSAValue:
    if not dtype_of(index).is_integer:
        raise TypeError("an index is no integer")
    return b.cast(b.apply("min", index, I64.highest) if dtype_of(index) is U64 else index, I64)


@rule("dynamic_slice")
def _dynamic_slice(b: Importer, op: Operation, x: SSAValue, *starts: SSAValue) -> SSAValue:
    return dynamic_slice(b, x, starts, ints(op, "slice_sizes"))


def dynamic_slice(
    b: Importer, x: SSAValue, starts: Sequence[SSAValue], sizes: Sequence[int]
) -> SSAValue:
    """What is known in advance is sliced, and the rest gathered."""
    shape = shape_of(x)
    first, stop = [0] * len(shape), list(shape)
    unknown: dict[int, SSAValue] = {}
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if (known := 0 if 0 in sizes else b.known(start)[0]) is None:
            unknown[axis] = start
        else:
            first[axis] = minimum(maximum(known, 0), shape[axis] - size)
            stop[axis] = first[axis] + size
    x = b.slice(x, first, stop)
    windows = _Windows(shape_of(x), sizes, unknown)
    if not windows.indexed:
        return x
    return b.permute(windows.read(b, x, "clamp"), ten.inverse_order(windows.moved))


@rule("dynamic_update_slice")
def _dynamic_update_slice(
    b: Importer, op: Operation, x: SSAValue, update: SSAValue, *starts: SSAValue
) -> SSAValue:
    windows = _Windows(shape_of(x), shape_of(update), dict(enumerate(starts)))
    if not count_of(update) or not windows.indexed:
        return update if count_of(update) else x
    return windows.write(b, "set", x, b.permute(update, windows.moved), "clamp")


class _Numbering:
    """The dimension numbers of a gather or a scatter, under the names that a gather has."""

    def __init__(self, fields: Fields, names: Sequence[str], operand: SSAValue) -> None:
        self.offset, collapsed, self.paired, self.index_paired, self.map = (
            fields[n] for n in names
        )
        self.vector = (fields["index_vector_dim"] or [0])[0]
        rank = len(shape_of(operand))
        self.kept = [axis for axis in range(rank) if axis not in collapsed + self.paired]

    def windows(
        self, b: Importer, operand: SSAValue, indices: SSAValue, sizes: Sequence[int]
    ) -> tuple[_Windows, list[int]]:
        """The windows; and the axes of StableHLO's values, in the order that `ten` has them."""
        if self.vector == len(shape_of(indices)):
            indices = b.reshape(indices, (*shape_of(indices), 1))
        others = [axis for axis in range(len(shape_of(indices))) if axis != self.vector]
        order = self.index_paired + [axis for axis in others if axis not in self.index_paired]
        indices = b.permute(indices, [*order, self.vector])
        batch, zeros = shape_of(indices)[:-1], [0] * len(order)
        starts = {
            axis: b.reshape(b.slice(indices, [*zeros, at], [*batch, at + 1]), batch)
            for at, axis in enumerate(self.map)
        }
        windows = _Windows(shape_of(operand), sizes, starts, batch, self.paired)
        batch_axes = [a for a in range(len(order) + len(self.offset)) if a not in self.offset]
        place = dict(zip(self.kept, self.offset, strict=True))
        axes = [batch_axes[others.index(axis)] for axis in order]
        return windows, axes + [place[axis] for axis in windows.moved if axis in place]


@rule("gather")
def _gather(b: Importer, op: Operation, x: SSAValue, indices: SSAValue) -> SSAValue:
    if is_static(op.results[0]) and not (count_of(op.results[0]) and count_of(x)):
        return b.full(shape_of(op.results[0]), 0, dtype_of(x))
    names = (
        "offset_dims",
        "collapsed_slice_dims",
        "operand_batching_dims",
        "start_indices_batching_dims",
        "start_index_map",
    )
    numbering = _Numbering(Fields(op, "dimension_numbers"), names, x)
    sizes = ints(op, "slice_sizes")
    windows, axes = numbering.windows(b, x, indices, sizes)
    if not windows.batch and (first := windows.known_start(b, clamps=True)) is not None:
        part = b.slice(x, first, [n + size for n, size in zip(first, sizes)])
        return b.reshape(part, [sizes[axis] for axis in numbering.kept])
    shape = (*windows.batch, *(sizes[axis] for axis in windows.moved if axis in numbering.kept))
    return b.permute(b.reshape(windows.read(b, x, "clamp"), shape), ten.inverse_order(axes))


@rule("scatter")
def _scatter(b: Importer, op: Operation, *operands: SSAValue) -> Sequence[SSAValue]:
    count, body = len(op.results), op.regions[0]
    inputs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if not count_of(updates[0]) or not count_of(inputs[0]):
        return inputs
    names = (
        "update_window_dims",
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    )
    numbering = _Numbering(Fields(op, "scatter_dimension_numbers"), names, inputs[0])
    place = dict(zip(numbering.kept, numbering.offset, strict=True))
    rank, extents = len(shape_of(inputs[0])), shape_of(updates[0])
    sizes = [extents[place[axis]] if axis in place else 1 for axis in range(rank)]
    windows, axes = numbering.windows(b, inputs[0], indices, sizes)
    dtypes = [dtype_of(result) for result in op.results]
    inputs = [b.cast(x, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
    values = [b.cast(b.permute(x, axes), dtype) for x, dtype in zip(updates, dtypes, strict=True)]
    kinds = [_scatter_kind(op, position) for position in range(count)]
    if None in kinds:
        if windows.batch and not integer(op, "unique_indices", 0):
            raise Unsupported("with a general body and indices that may repeat")
        olds = [b.reshape(windows.read(b, x, "drop"), shape_of(values[0])) for x in inputs]
        values, kinds = b.lift(body, *olds, *values), ["set"] * count
    return [
        windows.write(b, "add", x, b.apply("neg", value), "drop")
        if kind == "sub"
        else windows.write(b, str(kind), x, value, "drop")
        for kind, x, value in zip(kinds, inputs, values, strict=True)
    ]


def _scatter_kind(op: Operation, position: int) -> str | None:
    body = op.regions[0]
    old, new = body.block.args[position :: len(op.results)]
    result = returned(body)[position]
    if result is new:
        return "set"
    owner = result.owner
    if isinstance(owner, Operation) and owner.name == "stablehlo.subtract":
        return "sub" if tuple(owner.operands) == (old, new) else None
    return combiner(body, position)
