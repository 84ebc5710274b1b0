"""Fixes the symbolic sizes of a graph to those of one call.

PyTorch makes a symbol of every integer that it has seen change. Those that are only computed with,
such as the number of a step, stay symbols here, and become arguments of the compiled code.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_map_only

from .nodes import SYMBOLIC, fake, is_number, likely_size, tensors_of
from .rules.table import rule_for, takes_numbers

Values = Mapping[sympy.Symbol, int]


def _integers(value: Any) -> Sequence[Any]:
    """A tensor's sizes and strides, or a number."""
    if not isinstance(value, torch.Tensor):
        return [value]
    return [*value.shape, *(value.stride() if value.layout == torch.strided else ())]


def is_symbolic(value: Any) -> bool:
    return any(isinstance(each, SYMBOLIC) for each in _integers(value))


def _symbols_in(value: Any) -> Iterator[sympy.Symbol]:
    for each in _integers(value):
        if isinstance(each, SYMBOLIC) and not each.node.is_nested_int():
            yield from each.node.expr.free_symbols


class Sizes:
    """The symbols that a graph must be compiled for, and where its arguments tell their values."""

    def __init__(self, graph: Graph) -> None:
        needed: set[sympy.Symbol] = set()
        for node in graph.nodes:
            needed.update(symbol for x in tensors_of(node) for symbol in _symbols_in(x))
            if rule_for(node.target) and not takes_numbers(node.target):
                numbers = filter(is_number, node.all_input_nodes)
                needed.update(symbol for each in numbers for symbol in _symbols_in(fake(each)))
        self._places: dict[sympy.Symbol, tuple[int, int]] = {}
        self._sizes: list[torch.SymInt] = []
        inputs = list(enumerate(graph.find_nodes(op="placeholder")))
        # Numbers come first: a tensor may be an absent gradient, or have other strides.
        for position, node in sorted(inputs, key=lambda pair: not is_number(pair[1])):
            for at, size in enumerate(_integers(fake(node))):
                is_plain = isinstance(size, torch.SymInt) and not size.node.is_nested_int()
                if is_plain and size.node.expr in needed and not free_unbacked_symbols(size):
                    self._places.setdefault(size.node.expr, (position, at))
                    self._sizes.append(size)

    def traced(self) -> dict[sympy.Symbol, int]:
        """The values that PyTorch traced with."""
        return {size.node.expr: likely_size(size, 1) for size in self._sizes}

    def guard(self) -> None:
        """Makes PyTorch trace again for other values, except of sizes that are marked dynamic."""
        if self._sizes:
            tracked = self._sizes[0].node.shape_env.tracked_fakes or ()
            marked = {symbol for x in tracked for symbol in _marked(x.fake, x.symbolic_context)}
            for size in self._sizes:
                if size.node.expr not in marked:
                    int(size)

    def of(self, arguments: Sequence[Any]) -> dict[sympy.Symbol, int]:
        return {
            symbol: _integers(arguments[position])[at]
            for symbol, (position, at) in self._places.items()
            if arguments[position] is not None
        }


def _marked(tensor: Any, context: Any) -> Iterator[sympy.Symbol]:
    """The symbols of an input that PyTorch has been told never to fix."""
    for name, inner in getattr(context, "inner_contexts", {}).items():
        yield from _marked(getattr(tensor, name), inner)
    for axis, constraint in enumerate(getattr(context, "constraint_sizes", ())):
        if constraint is not None and not constraint.warn_only:
            yield from _symbols_in(tensor.shape[axis])


def evaluated(size: Any, values: Values) -> Any:
    """An integer, if `values` decide it, and else `size` itself."""
    if not isinstance(size, torch.SymInt) or size.node.is_nested_int():
        return size
    known = sympy.sympify(size.node.expr.xreplace(values))
    return int(known) if known.is_number else size


def specialized(graph: Graph, values: Values) -> Graph:
    """A copy of `graph` in which all that follows from `values` is constant."""
    mode, copy = FakeTensorMode(), Graph()

    def fixed(like: torch.Tensor) -> torch.Tensor:
        integers = [evaluated(each, values) for each in _integers(like)]
        if not is_symbolic(like) or like.layout != torch.strided or any(map(is_symbolic, integers)):
            return like
        shape, strides = integers[: like.dim()], integers[like.dim() :]
        empty = torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")
        return FakeTensor(mode, empty, like.device)

    made: dict[Node, Any] = {}
    with unset_fake_temporarily():
        for node in graph.nodes:
            constant = _constant(node, made, values) if is_number(node) else None
            if constant is None or node.op == "placeholder":
                made[node] = copy.node_copy(node, made.__getitem__)
                made[node].meta["traced_val"] = fake(node)
                made[node].meta["val"] = tree_map_only(torch.Tensor, fixed, fake(node))
            if constant is not None:
                made[node] = constant
    return copy


def _constant(node: Node, made: Mapping[Node, Any], values: Values) -> Any:
    """The value of a node that is a number, or None if it is known only when the graph runs."""
    if not is_symbolic(number := evaluated(fake(node), values)):
        return number
    if node.op != "call_function" or any(isinstance(made[x], Node) for x in node.all_input_nodes):
        return None
    function: Any = node.target
    return function(*map_arg(node.args, made.__getitem__), **map_arg(node.kwargs, made.__getitem__))
