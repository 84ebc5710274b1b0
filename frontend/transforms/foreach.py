"""`foreach`: one function over many tensors.

The function is traced once for each distinct kind of leaf, with its true shape, so that it may
read that. Traces that differ only in their shapes and their numbers then share one `ten.foreach`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import optree
from xdsl.ir import Block, SSAValue

from ...dialects import ten
from ...dialects.types import real_count_of, shape_of
from ...passes.editing import copy_body, erase_dead, terminator
from .. import tree
from ..eager import staged
from ..locations import error
from ..tracing import Trace, Tracer, builder, operand
from .bodies import argument_like, is_array
from .kinds import kind_of_keys
from .per_element import PerElement


@staged
def foreach(fn: Callable[..., Any], *trees: Any) -> Any:
    """Applies `fn` leaf by leaf, in a few kernels for any number of leaves.

    `fn` must have no side effects. It may use elementwise ops, reductions of a whole tensor, and
    scalars; where it does more, it is compiled for each leaf apart. The trees after the first may
    hold scalars, Python values or `None`. If `fn` returns a tuple, so does `foreach`: of trees.
    """
    if not callable(fn) or not trees:
        raise error("foreach needs a function and a tree", hint="write foreach(fn, tree, ...)")
    leaves, structure = optree.tree_flatten(trees[0])
    others = [tree.leaves(t, like=trees[0], name=f"tree {n}") for n, t in enumerate(trees[1:], 2)]
    rows = list(zip(leaves, *others, strict=True))
    results = _apply(fn, rows) if len(rows) > 1 else [fn(*row) for row in rows]
    if not any(isinstance(result, tuple) for result in results):
        return structure.unflatten(results)
    if len({len(result) if isinstance(result, tuple) else None for result in results}) > 1:
        hint = "return a tuple of one length for every leaf, with None for what a leaf lacks"
        raise error("foreach's function returns different numbers of results", hint=hint)
    return tuple(structure.unflatten(column) for column in zip(*results, strict=True))


@dataclass(eq=False)
class _Traced:
    """The function on one kind of leaf. `body` takes the leaf's arrays, then `captures`."""

    body: Block
    captures: list[SSAValue]
    results: list[Any]
    structure: optree.PyTreeSpec
    per_element: PerElement | None

    @staticmethod
    def of(
        fn: Callable[..., Any],
        parts: list[Any],
        structure: optree.PyTreeSpec,
        outer_size: Callable[[int], Tracer],
    ) -> "_Traced":
        with Trace() as trace:
            own = [argument_like(trace, x) if isinstance(x, Tracer) else x for x in parts]
            found, outer = optree.tree_flatten(fn(*structure.unflatten(own)))
            results = [operand(x) if is_array(x) else x for x in found]
            builder().insert(ten.YieldOp(*(x.value for x in results if isinstance(x, Tracer))))
        for op in [op for op in trace.block.ops if isinstance(op, ten.SizeOp)]:
            op.result.replace_all_uses_with(trace.adopt(outer_size(op.value.data)).value)
        erase_dead(trace.block)
        per_element = PerElement.of(trace.block, trace.captures)
        return _Traced(trace.block, trace.captures, results, outer, per_element)

    def wrap(self, values: Sequence[SSAValue]) -> Any:
        rest = iter(values)
        leaves = [Tracer(next(rest), x.weak) if isinstance(x, Tracer) else x for x in self.results]
        return self.structure.unflatten(leaves)


@dataclass
class _Row:
    position: int
    traced: _Traced
    arrays: list[SSAValue]


def _apply(fn: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
    traces: dict[Hashable, _Traced] = {}
    groups: dict[Hashable, list[_Row]] = {}
    group_of: dict[_Traced, list[_Row]] = {}
    outer_size = cache(operand)  # all leaves share the value of a size that varies
    for position, row in enumerate(rows):
        parts, structure = optree.tree_flatten(row)
        parts = [operand(x) if is_array(x) else x for x in parts]
        kind = structure, kind_of_keys(structure), *map(_kind, parts)
        if (traced := traces.get(kind)) is None:
            traced = traces[kind] = _Traced.of(fn, parts, structure, outer_size)
            group_of[traced] = groups.setdefault(traced.per_element and traced.per_element.key, [])
        arrays = [x.value for x in parts if isinstance(x, Tracer)]
        group_of[traced].append(_Row(position, traced, arrays))

    b, results = builder(), list[Any]([None] * len(rows))
    for row in groups.pop(None, ()):
        _, values = copy_body(b, row.traced.body, [*row.arrays, *row.traced.captures])
        results[row.position] = row.traced.wrap(values)
    # The ops stand side by side, so that they can share their launches.
    ops = [_op_for(b, group) for group in groups.values()]
    for op, group in [
        (b.insert(op), group) for op, group in zip(ops, groups.values(), strict=True)
    ]:
        columns, varying = list(op.results_by_yield()), op.varying
        for number, row in enumerate(group):
            values = [
                b.reshape(column[number], shape_of(like))
                if value in varying
                else b.broadcast(_element(b, column[0], number), shape_of(like))
                for (value, column), like in zip(columns, terminator(row.traced.body).operands)
            ]
            results[row.position] = row.traced.wrap(values)
    return results


def _kind(x: Any) -> Hashable:
    """Equal for leaves that the function cannot tell apart."""
    if isinstance(x, Tracer):
        return x.shape, x.element, x.weak
    return (type(x), repr(x)) if isinstance(x, bool | int | float | str) else id(x)


def _op_for(b: ten.Builder, rows: Sequence[_Row]) -> ten.ForeachOp:
    forms = [row.traced.per_element for row in rows if row.traced.per_element]
    first = forms[0]
    shapes = [shape_of(row.arrays[first.over[0]]) for row in rows]
    over = [[b.reshape(row.arrays[n], s) for row, s in zip(rows, shapes)] for n in first.over]
    scalars = {n: [row.arrays[n] for row in rows] for n in first.each}
    vectors = {n: whole for n, column in scalars.items() if (whole := _vector_of(column))}
    each = {n: [b.reshape(x, ()) for x in scalars[n]] for n in scalars if n not in vectors}
    shared = {n: b.reshape(x, ()) for n, x in first.shared.items()}
    body, numbers = first.body([*first.over, *each, *vectors, *shared], forms)
    others = [*vectors.values(), *shared.values(), *map(b.value, numbers)]
    return ten.ForeachOp(ten.Columns(over, list(each.values()), others), body)


def _element(b: ten.Builder, vector: SSAValue, number: int) -> SSAValue:
    return b.reshape(b.slice(vector, [number], [number + 1]), ())


def _vector_of(scalars: Sequence[SSAValue]) -> SSAValue | None:
    """The vector whose elements these are, in order, as when another `foreach` made them."""
    vectors: set[SSAValue] = set()
    for number, x in enumerate(scalars):
        part = x.owner.input.owner if isinstance(x.owner, ten.ReshapeOp) else None
        if not isinstance(part, ten.SliceOp) or part.start.data != (number,):
            return None
        vectors.add(part.input)
    vector = vectors.pop()
    return vector if not vectors and real_count_of(vector) == len(scalars) else None
