"""Lowerings of the ops that move elements.

A view only changes the indices at which its operand is asked for, so it costs nothing.
"""

from ....dialects import ten
from ....dialects.index import ZERO, Guard, Index, flatten, unflatten
from ....dialects.sizes import maximum
from ....dialects.types import count_of, shape_of
from ...editing import before_barrier
from ...nests import Nest, Node
from ..elements import Element, Elements
from ..lowerings import element_rule, nest_rule
from ..nest_builder import NestBuilder, indices_of


@element_rule(ten.BarrierOp)
def barrier_element(flow: Elements, op: ten.BarrierOp, element: Element) -> Node:
    """y[i] = x[i], in a nest that waits for the barrier's other operands"""
    flow.barriers.add(op)
    return flow.element(before_barrier(element.result), element.at, element.guards)


@element_rule(ten.ReshapeOp)
def reshape_element(flow: Elements, op: ten.ReshapeOp, element: Element) -> Node:
    """y[i] = x[unflatten(flatten(i))]"""
    at, shape, before = element.at, shape_of(op.result), shape_of(op.input)
    if flow.chosen[op.input] is None:
        return flow.load(flow.buffer_of(op.input), flatten(at, shape), element.guards)
    if len(shape) > 1 < len(before) and shape[-1] == before[-1]:
        # Under a pad this index passes its end, and must not carry into the others.
        source = (*unflatten(flatten(at[:-1], shape[:-1]), before[:-1]), at[-1])
    else:
        source = unflatten(flatten(at, shape), before)
    return flow.element(op.input, source, element.guards)


@element_rule(ten.BroadcastOp)
def broadcast_element(flow: Elements, op: ten.BroadcastOp, element: Element) -> Node:
    """y[i, j] = x[j]"""
    pairs = zip(op.axes.data, shape_of(op.input), strict=True)
    source = tuple(ZERO if extent == 1 else element.at[axis] for axis, extent in pairs)
    return flow.element(op.input, source, element.guards)


@element_rule(ten.PermuteOp)
def permute_element(flow: Elements, op: ten.PermuteOp, element: Element) -> Node:
    """y[i, j] = x[j, i]"""
    source = tuple(element.at[axis] for axis in ten.inverse_order(op.order.data))
    return flow.element(op.input, source, element.guards)


@element_rule(ten.ReverseOp)
def reverse_element(flow: Elements, op: ten.ReverseOp, element: Element) -> Node:
    """y[i] = x[n - 1 - i]"""
    pairs = enumerate(zip(element.at, shape_of(op.result), strict=True))
    source = tuple(n - 1 - i if axis in op.axes.data else i for axis, (i, n) in pairs)
    return flow.element(op.input, source, element.guards)


@element_rule(ten.SliceOp)
def slice_element(flow: Elements, op: ten.SliceOp, element: Element) -> Node:
    """y[i] = x[start + step i]"""
    triples = zip(element.at, op.start.data, op.step.data, strict=True)
    source = tuple(index * step + start for index, start, step in triples)
    return flow.element(op.input, source, element.guards)


@element_rule(ten.PadOp)
def pad_element(flow: Elements, op: ten.PadOp, element: Element) -> Node:
    """y[i] = x[i - low] if 0 <= i - low < n, else the padding"""
    source: list[Index] = []
    inside: list[Guard] = []
    for index, n, low, gap in zip(
        element.at, shape_of(op.input), op.low.data, op.interior.data, strict=True
    ):
        inside.append(Guard(0, index - low, maximum((n - 1) * (gap + 1) + 1, 0)))
        inside.append(Guard(0, (index - low) % (gap + 1), 1))
        source.append((index - low) // (gap + 1))
    fill = flow.element(op.value, (), element.guards)
    return flow.guarded(op.input, tuple(source), tuple(inside), element.guards, fill)


@nest_rule(ten.ConcatOp)
def concat_nests(b: NestBuilder, op: ten.ConcatOp) -> list[Nest]:
    """y[start + i] = x[i], in one nest for each piece"""
    start, axis, nests = 0, op.axis.data, list[Nest]()
    for input in filter(count_of, op.inputs):
        axes = b.axes(shape_of(input))
        at = indices_of(axes)
        offset = flatten((*at[:axis], at[axis] + start, *at[axis + 1 :]), shape_of(op.result))
        store = b.store(b.buffer_of(op.result), offset, b.element(input, at))
        nests.append(b.nest_around(store, axes))
        start += axes[axis].extent
    return nests
