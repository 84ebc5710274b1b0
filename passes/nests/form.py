"""The forms that a nest may take. `fuse` makes no others, and every target can schedule these.

cells      No reduction. Every store covers all axes.
rows       Reductions over the same axes, the row, whose results may feed further work on the row.
           Beside them may stand reductions across the rows; what follows those, the late part,
           is only stored.
product    Dots that give one block of results, elementwise work before them and after them.
           On a GPU, that may end in sums over a strip of the result's rows, which are only stored.
composite  An op with a strategy of its own, such as attention, and elementwise work after it.
ordered    A running reduction, or a store whose points may collide.
segments   A sorted store, and the work on its entries, reductions included: see `segments.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Literal, NamedTuple

from ...dialects.index import Var
from .nest import Nest
from .nodes import Cumulate, Dot, Node, Reduce, Store, ancestors, volume
from .segments import Segments

FEW_ROWS = 48
"""Fewer rows than this are summed column by column, with no partial sums."""
VECTOR_ROW = 8
"""Elements from which a row repays adding the lanes of its vectors. Tuned."""
LONG_ROW = 1 << 15
MANY_ROWS = 32
"""Fewer rows than this, if they are long, must be split among threads."""
STRIP_ROWS = 128
"""The rows of a product over which its epilogue may sum: those of a GPU's tile."""


class Product(NamedTuple):
    """The axes of a dot's result: shared by the operands, of the left one, of the right one."""

    batch: tuple[Var, ...]
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    dots: tuple[Dot, ...]


class Form(NamedTuple):
    kind: Literal["cells", "rows", "product", "composite", "ordered", "segments"]
    row: tuple[Var, ...] = ()
    """The axes of a row, or those that go in order."""
    across: tuple[Reduce, ...] = ()
    """The reductions across rows: over all the other axes, with or without the row's.

    In a product, those over a strip.
    """
    product: Product | None = None


def contiguous_axis(nest: Nest, among: Iterable[Var] | None = None) -> Var | None:
    """The axis along which most of the nest's memory traffic is to consecutive addresses."""
    axes = list(nest.axes if among is None else among)
    weights = [0] * len(axes)
    for node in (*nest.loads, *nest.stores):
        offset = node.offset
        for position, axis in enumerate(axes):
            if (stride := offset.stride(axis)) in (1, -1, 2):
                touched = volume(node.axes if node.symbols else offset.variables)  # guards add none
                weight = 3 if isinstance(node, Store) else 2
                weights[position] += touched * weight // (1 if stride == 1 else 4)
    if not axes:
        return None
    heaviest = max(zip(weights, count(), axes))[2]  # of equals, the innermost
    return _along_the_terms(nest, heaviest, axes) or heaviest


def _along_the_terms(nest: Nest, heaviest: Var, axes: Sequence[Var]) -> Var | None:
    """A reduced axis, if a reduction's terms are contiguous along that and strided otherwise.

    The distances between two lists of points store more than they touch, but load far more often.
    """
    reduced = {axis for node in nest.of_type(Reduce) for axis in node.over}
    if not reduced or heaviest in reduced:
        return None
    terms = [load.offset for load in nest.loads if not reduced.isdisjoint(load.axes)]
    is_dense = lambda axis: all(offset.stride(axis) in (0, 1, -1) for offset in terms)
    long = (axis for axis in axes if axis in reduced and volume([axis]) >= VECTOR_ROW)
    return None if is_dense(heaviest) else next(filter(is_dense, long), None)


def form_of(nest: Nest) -> Form | str:
    """The form of a nest, or the reason why it has none."""
    everywhere = all(len(store.axes) == len(nest.axes) for store in nest.stores)
    if any(store.is_sorted for store in nest.stores):
        segments = Segments.of(nest)
        return segments if isinstance(segments, str) else Form("segments", (segments.entry,))
    if nest.is_ordered:
        if not everywhere or not all(isinstance(node, Cumulate) for node in nest.foldings):
            return "a scatter or running reduction takes only elementwise work"
        return Form("ordered", nest.ordered_axes)
    if not nest.foldings:
        return Form("cells") if everywhere else "their results have different sizes"
    if nest.composite:
        return nest.composite.fault_in(nest) or Form("composite")
    if any(isinstance(node, Dot) for node in nest.foldings):
        return _product_form(nest)
    contiguous = contiguous_axis(nest)
    reduced = list(dict.fromkeys(frozenset(node.over) for node in nest.foldings))
    rows = [row for row in reduced if contiguous in row]
    rows += [set(nest.axes) - each for each in reduced if volume(each) >= FEW_ROWS]
    for row in sorted((row for row in rows if contiguous in row), key=len):
        if (form := rows_form(nest, row)) is not None:
            return form
    if len(reduced) == 1 and (form := rows_form(nest, reduced[0])) is not None:
        return form
    return "their reductions run along different axes"


def rows_form(nest: Nest, row_axes: Iterable[Var]) -> Form | None:
    """The nest as rows along `row_axes`, if it can be seen so."""
    row, everything = frozenset(row_axes), frozenset(nest.axes)
    others = everything - row
    across: list[Reduce] = []
    late: set[Node] = set()
    needs_row: set[Node] = set()
    for node in nest.nodes:
        is_late = not late.isdisjoint(node.args)
        if not needs_row.isdisjoint(node.args):
            needs_row.add(node)
        if isinstance(node, Reduce):
            over = frozenset(node.over)
            if is_late or over not in (row, others, everything):
                return None
            if over == row:
                needs_row.add(node)
            elif node.axes and node.axes != row:
                return None
            else:
                across.append(node)
                late.add(node)
                needs_row.discard(node)
        elif is_late:
            if node in needs_row or not node.axes <= row:
                return None
            late.add(node)
    for store in nest.stores:
        if store.axes not in ((row, frozenset()) if store in late else (everything, others)):
            return None
    return Form("rows", tuple(axis for axis in nest.axes if axis in row), tuple(across))


def _product_form(nest: Nest) -> Form | str:
    dots = nest.of_type(Dot)
    if len(dots) != len(nest.foldings):
        return _with_strips(nest)
    summed = {axis for dot in dots for axis in dot.over}
    kept = [axis for axis in nest.axes if axis not in summed]
    after: set[Node] = set()
    for node in nest.nodes:
        if not after.isdisjoint(node.args):
            if isinstance(node, Dot):
                return "one matmul needs the whole result of the other"
            after.add(node)
        elif isinstance(node, Dot):
            after.add(node)
    if any(store.axes != frozenset(kept) for store in nest.stores):
        return "the work after a matmul must have the shape of its result"
    shares = {dot.per for dot in dots}
    sides = {(_own(kept, *dot.args), _own(kept, *reversed(dot.args))) for dot in dots}
    if len(sides) > 1 or len(shares) > 1:
        return "the matmuls have different shapes"
    left, right = sides.pop()
    if not left and not right:
        return "an operand of a matmul must vary along an axis that the other lacks"
    batch = tuple(axis for axis in kept if axis not in (*left, *right, *shares))
    return Form("product", product=Product(batch, left, right, tuple(dots)))


def _with_strips(nest: Nest) -> Form | str:
    sums = nest.of_type(Reduce)
    plain = Nest(nest.axes, tuple(store for store in nest.stores if store.value not in sums))
    dots, terms = nest.of_type(Dot), ancestors(node.args[0] for node in sums)
    are_last = set(plain.foldings) == set(dots) and not any(node in terms for node in sums)
    overs = {node.over for node in sums}
    if not are_last or len(overs) != 1 or [axis.extent for axis in min(overs)] != [STRIP_ROWS]:
        return "a reduction does not join a matmul"
    if isinstance(form := _product_form(plain), str):
        return form
    rest = plain.stores[0].axes.difference(*overs)
    if any(store.axes != rest for store in nest.stores if store not in plain.stores):
        return "a reduction does not join a matmul"
    return form._replace(across=tuple(sums))


def _own(axes: Iterable[Var], operand: Node, other: Node) -> tuple[Var, ...]:
    return tuple(axis for axis in axes if axis in operand.axes and axis not in other.axes)
