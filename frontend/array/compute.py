"""`compute`: from a traced scalar function of indices to `ten.compute` ops.

    bl.compute((8,), lambda i: bl.sum(bl.where(i + k >= 1, x[i + k - 1], 0) * w[k], axis=k) + b[i])

Each reduction becomes one op, over the axes that are free in it, and what surrounds it another.
A `where` on a condition of indices passes that condition down to the reads in its branches as a
guard. Above, the guarded read of `x` is 0 where the condition fails, so no select remains.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.base import block_of
from ...dialects.diagnostics import CompileError
from ...dialects.index import Guard, Index, Var, bounds
from ...dialects.index_syntax import Access
from ...dialects.sizes import possibly
from ...dialects.ten import Builder, ComputeOp, ConstantOp, Elementwise, SelectOp, YieldOp, identity
from ...dialects.types import BOOL, I64, dtype_of, shape_of, tensor
from ..eager import staged
from ..locations import IndexRangeError, error
from ..tensor import ArrayLike, Tensor
from ..tracing import Tracer, builder, value_of
from .closures import with_indexable_arrays
from .conditions import Condition, find_conditions, merged
from .creation import ShapeLike
from .positions import ExpressionTrace, Position, Read, Reduction, new_axis
from .sizes import sizes

Guards = tuple[Guard, ...]
Request = tuple[SSAValue, Guards]


@staged
def compute(shape: ShapeLike, fn: Callable[..., ArrayLike]) -> Tensor:
    """The array whose element at each index `i, j, ...` is `fn(i, j, ...)`.

    `fn` may read arrays at affine indices, apply elementwise functions, and reduce over axes from
    `reduce_axis`. A read that could be out of range needs a `where` on its index around it.
    """
    shape = sizes("compute", shape)
    axes = [new_axis(extent) for extent in shape]
    names = _parameter_names(fn, len(shape))
    with ExpressionTrace() as trace:
        result = value_of(with_indexable_arrays(fn)(*(Position(axis.index) for axis in axes)))
    if shape_of(result):
        raise error(f"compute's function must return a scalar, but returns {result.type}")
    if 0 in shape:
        return Tracer(builder().full(shape, 0, dtype_of(result)))
    _hoist(trace)
    expression = _Expression(trace, dict(zip(axes, names)))
    return Tracer(_Body(expression).finish(result, (), axes)[0])


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    """What errors call the indices."""
    names = [f"i{n}" for n in range(count)]
    try:
        bound = inspect.signature(fn).bind(*names).arguments
    except TypeError:
        raise error(f"compute's function must take {count} indices, one for each axis") from None
    except ValueError:  # it has no signature
        return names
    return list(bound) if list(bound.values()) == names else names


def _hoist(trace: ExpressionTrace) -> None:
    """Moves the ops that depend on no index out of the trace, into the enclosing block."""
    outside = builder().block
    for op in list(trace.block.ops):
        uses = (operand for inner in op.walk() for operand in inner.operands)
        if not any(block_of(operand) is trace.block for operand in uses):
            op.detach()
            outside.add_op(op)
        elif not isinstance(op, Elementwise) or shape_of(op.result):
            raise CompileError(
                op,
                f"a tensor expression applies '{op.name}' to a value that depends on an index",
                hint="there, use elementwise functions on scalars, and reduce over bl.reduce_axis",
            )


def _is_zero(value: SSAValue) -> bool:
    return isinstance(value.owner, ConstantOp) and not any(value.owner.value.data)


class _Expression:
    """What all the ops that come from one trace share."""

    def __init__(self, trace: ExpressionTrace, names: dict[Var, str]) -> None:
        self.block, self.notes, self.names = trace.block, trace.notes, names
        indices = {value: note for value, note in self.notes.items() if isinstance(note, Index)}
        self.conditions = find_conditions(trace.block.ops, indices)
        self.reductions: dict[Request, tuple[SSAValue, Sequence[Var]]] = {}

    def spell(self, index: Index) -> Index:
        """`index` with the names that the user knows."""
        others = sorted(index.variables - set(self.names), key=lambda axis: axis.name)
        names = self.names | {axis: f"k{n}" if others[1:] else "k" for n, axis in enumerate(others)}
        return index.substitute({a: Var(name, a.extent).index for a, name in names.items()})


class _Body:
    """Writes one `ten.compute`."""

    def __init__(self, expression: _Expression) -> None:
        self.expression = expression
        self.builder = Builder(Block(), builder().location)
        self.reads: dict[tuple[SSAValue, Access], SSAValue] = {}
        self.made: dict[Hashable, SSAValue] = {}

    def finish(
        self, value: SSAValue, guards: Guards, axes: Sequence[Var] | None = None
    ) -> tuple[SSAValue, Sequence[Var]]:
        """The tensor of `value` over `axes`, or else over those that are free in it."""
        kind, over, location = None, list[Var](), builder().location
        while (
            isinstance(note := self.expression.notes.get(value), Reduction)
            and kind in (None, note.kind)
            and set(over).isdisjoint(note.over)
        ):
            kind, value, location = note.kind, note.of, note.location
            over += note.over
        if kind is not None and not all(axis.extent for axis in over):
            value = builder().full((), identity(kind, dtype_of(value)), dtype_of(value))
        outer = tuple(guard for guard in guards if guard.index.variables.isdisjoint(over))
        self.builder.insert(YieldOp(self.scalar(value, outer)))

        free = {axis for _, access in self.reads for axis in access.variables} - set(over)
        if axes is None:
            axes = sorted(free, key=lambda axis: (axis not in self.expression.names, axis.name))
        elif not free <= set(axes):
            raise error(
                "a tensor expression uses an axis that it does not reduce over",
                hint="pass each bl.reduce_axis to a reduction, as in bl.sum(a[i, k], axis=k)",
            )
        renamed = {axis: Var(f"i{n}", axis.extent) for n, axis in enumerate(axes)}
        reduced = {axis: Var(f"k{n}", axis.extent) for n, axis in enumerate(over)}
        values = {old: new.index for old, new in (renamed | reduced).items()}
        reads = [(source, access.substitute(values)) for source, access in self.reads]
        op = ComputeOp([*renamed.values()], reads, self.builder.block, kind, [*reduced.values()])
        return Builder(builder().block, location).value(op), axes

    def scalar(self, value: SSAValue, guards: Guards) -> SSAValue:
        """`value` in this body, where only its elements within `guards` matter."""
        stack: list[tuple[Request, Any]] = [((value, guards), self._steps(value, guards))]
        answer = None
        while stack:  # in place of recursion, since a body may be a long chain
            request, steps = stack[-1]
            try:
                wanted = steps.send(answer)
            except StopIteration as done:
                answer = self.made[request] = done.value
                stack.pop()
            else:
                if (answer := self.made.get(wanted)) is None:
                    stack.append((wanted, self._steps(*wanted)))
        return self.made[value, guards]

    def _steps(self, value: SSAValue, guards: Guards) -> Generator[Request, SSAValue, SSAValue]:
        """Yields each operand that it needs, and is sent that operand's value in this body."""
        notes, conditions, op = self.expression.notes, self.expression.conditions, value.owner
        if value in notes:
            return self._noted(value, guards)
        if isinstance(op, ConstantOp):
            return self._copy(op, ())
        if block_of(value) is not self.expression.block:
            return self._read(value, Access(()))
        if (known := conditions.get(value, Condition()).if_true).exact:
            return self._read(builder().full((), True, BOOL), Access((), known.guards))
        assert isinstance(op, Elementwise)
        requests = [(operand, guards) for operand in op.inputs]
        if isinstance(op, SelectOp):
            cases = conditions.get(op.inputs[0], Condition())
            for at, other, known in zip((1, 2), op.inputs[:0:-1], cases):
                requests[at] = op.inputs[at], merged(guards + known.guards)
                read = notes.get(op.inputs[at])
                if known.exact and isinstance(read, Read) and _is_zero(other):
                    return self._guarded(read, known.guards, requests[at][1])
        operands = []
        for request in requests:
            operands.append((yield request))
        return self._copy(op, operands)

    def _copy(self, op: Operation, operands: Sequence[SSAValue]) -> SSAValue:
        key = op, *operands
        if key not in self.made:
            self.builder.location = op.location
            copy = op.create(
                operands=operands, result_types=op.result_types, properties=dict(op.properties)
            )
            self.made[key] = self.builder.value(copy)
        return self.made[key]

    def _noted(self, value: SSAValue, guards: Guards) -> SSAValue:
        note = self.expression.notes[value]
        if isinstance(note, Read):
            return self._guarded(note, (), guards)
        if isinstance(note, Index):
            numbers = builder().iota([note.high - note.low + 1], 0, I64)
            offset = self._read(numbers, Access((note - note.low,)))
            return self.builder.add(offset, note.low) if note.low else offset
        reductions = self.expression.reductions
        if (value, guards) not in reductions:
            reductions[value, guards] = _Body(self.expression).finish(value, guards)
        source, axes = reductions[value, guards]
        return self._read(source, Access(tuple(axis.index for axis in axes)))

    def _guarded(self, read: Read, needed: Guards, available: Guards) -> SSAValue:
        """A read under the guards in `needed`, and those others that keep it in range."""
        if problem := self._out_of_range(read, available):
            raise problem
        kept = list(available)
        for guard in available:
            fewer = [each for each in kept if each is not guard]
            if not self._out_of_range(read, merged((*needed, *fewer))):
                kept = fewer
        return self._read(read.source, Access(read.indices, merged((*needed, *kept))))

    def _out_of_range(self, read: Read, guards: Guards) -> CompileError | None:
        if any(guard.never for guard in guards):
            return None
        for axis, (index, extent) in enumerate(zip(read.indices, shape_of(read.source))):
            low, high = bounds(index, guards)
            if possibly(low <= high) and (possibly(low < 0) or possibly(high >= extent)):
                text = self.expression.spell(index)
                return IndexRangeError(
                    read.location,
                    f"the index {text} can be {low if possibly(low < 0) else high}, "
                    f"which is out of range for axis {axis} of {read.source.type}",
                    hint=f"guard the read: bl.where(({text} >= 0) & ({text} < {extent}), ..., 0)",
                )
        return None

    def _read(self, source: SSAValue, access: Access) -> SSAValue:
        if (source, access) not in self.reads:
            block, type = self.builder.block, tensor((), dtype_of(source))
            self.reads[source, access] = block.insert_arg(type, len(block.args))
        return self.reads[source, access]
