"""Replaces the symbolic sizes of a graph by integers, or by backlit's bounded sizes.

PyTorch makes a symbol of every integer that it has seen change. Those that are only computed with,
such as the number of a step, stay symbols here, and become arguments of the compiled code.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from ...dialects.sizes import MAX_BOUND, VaryingSizeError, bound, lowest, maximum, minimum, varies
from .bounded import bounded
from .nodes import SYMBOLIC, fake, is_number, likely_size, tensors_of
from .rules.table import numbers_to_know

Values = Mapping[sympy.Symbol, int]

LIKELY_SIZE = 4096
"""Assumed for a size that depends on data."""
_LARGEST_UNIT = 1024
"""No model needs its sizes to be multiples of more, and the search for one must end."""
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": minimum,
    "Max": maximum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}
"""By the names of SymPy's functions and of PyTorch's own."""
_ROUNDINGS = ("FloorToInt", "CeilToInt", "TruncToInt")
_FINEST_FACTOR = 1 << 10
"""A float holds a size times a multiple of 1 over this without rounding."""


class NeedsFixedSizes(Exception):
    """A node cannot be compiled while these symbols vary."""

    def __init__(self, node: Node, symbols: Collection[sympy.Symbol]) -> None:
        self.node, self.symbols = node, symbols


_SYMBOLIC_TYPES = frozenset(SYMBOLIC)


def _integers(value: Any) -> Sequence[Any]:
    """A tensor's sizes and strides, or a number."""
    if not isinstance(value, torch.Tensor):
        return [value]
    return [*value.shape, *(value.stride() if value.layout == torch.strided else ())]


def is_symbolic(value: Any) -> bool:
    return not _SYMBOLIC_TYPES.isdisjoint(map(type, _integers(value)))


def _symbols_in(value: Any) -> Iterator[sympy.Symbol]:
    for each in _integers(value):
        if isinstance(each, SYMBOLIC) and not each.node.is_nested_int():
            yield from each.node.expr.free_symbols


class Sizes:
    """The symbols that a graph must be compiled for, and where its arguments tell their values."""

    def __init__(self, graph: Graph) -> None:
        tensors = [x for node in graph.nodes for x in tensors_of(node) if is_symbolic(x)]
        self.of_tensors = {symbol for x in tensors for symbol in _symbols_in(x)}
        """Those that may become dims. Any other, such as the number of an axis, is fixed."""
        self._tensors, needed = tensors, set(self.of_tensors)
        numbers = (x for node in graph.nodes for x in numbers_to_know(node))
        needed.update(symbol for x in numbers for symbol in _symbols_in(fake(x)))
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
        self._shape_env: Any = self._sizes[0].node.shape_env if self._sizes else None
        tracked = self._shape_env.tracked_fakes or () if self._sizes else ()
        self._marked = dict(pair for x in tracked for pair in _marked(x.fake, x.symbolic_context))
        self.declared = {
            x for x, has_range in self._marked.items() if has_range and self.range(x)[1] < MAX_BOUND
        }
        """Those whose bounds the user has given."""

    def range(self, symbol: sympy.Symbol) -> tuple[int, int]:
        """The least and the most that PyTorch's guards let through."""
        known = self._shape_env.var_to_range[symbol]
        return int(max(known.lower, 0)), int(min(known.upper, MAX_BOUND))

    def unit(self, symbol: sympy.Symbol) -> int:
        """A number that PyTorch's guards seem to make it a multiple of.

        A U-Net's skip connection leaves the guard s == 4 * (s // 4). With s = 4 * dim, its two
        shapes are one polynomial. A wrong guess is harmless, since `Bounds.fit` checks each call.
        """
        own = (x for x in self._equations if x.free_symbols == {symbol})
        return math.lcm(*(_period(x, symbol, self.traced()[symbol]) for x in own))

    @cached_property
    def _equations(self) -> set[sympy.Eq]:
        guards = (x.expr for x in self._shape_env.guards if isinstance(x.expr, sympy.Eq))
        return {self._shape_env.replace(x) for x in guards}

    def largest_bytes(self, values: Values) -> int:
        """Of a tensor whose shape varies."""
        return max((bytes_at([x], values) for x in self._distinct), default=0)

    @cached_property
    def _distinct(self) -> list[torch.Tensor]:
        varying = (x for x in self._tensors if is_symbolic(x.numel()))
        return list({(x.numel().node.expr, x.dtype): x for x in varying}.values())  # pyright: ignore[reportAttributeAccessIssue]

    def traced(self) -> dict[sympy.Symbol, int]:
        """The values that PyTorch traced with."""
        return {size.node.expr: likely_size(size, 1) for size in self._sizes}

    def guard(self, limits: Values) -> None:
        """Makes PyTorch trace again past these limits, and for another value of any other size.

        It may not be told to fix a size that is marked dynamic.
        """
        for size in self._sizes:
            if (symbol := size.node.expr) in limits:
                bool(size <= limits[symbol])
            elif symbol not in self._marked:
                int(size)

    def of(self, arguments: Sequence[Any]) -> dict[sympy.Symbol, int]:
        return {
            symbol: _integers(arguments[position])[at]
            for symbol, (position, at) in self._places.items()
            if arguments[position] is not None
        }


def _period(equation: sympy.Eq, symbol: sympy.Symbol, value: int) -> int:
    """The least divisor of `value` in whose steps the equation goes on holding, or else 1."""
    holds = lambda n: equation.xreplace({symbol: sympy.Integer(n)}) is sympy.true
    steps = (n for n in range(1, min(value, _LARGEST_UNIT) + 1) if value % n == 0)
    return next((n for n in steps if holds(value + n) and holds(value + 2 * n)), 1)


def _marked(tensor: Any, context: Any) -> Iterator[tuple[sympy.Symbol, bool]]:
    """The symbols of an input that PyTorch may never fix, and whether each was given a range."""
    for name, inner in getattr(context, "inner_contexts", {}).items():
        yield from _marked(getattr(tensor, name), inner)
    for axis, constraint in enumerate(getattr(context, "constraint_sizes", ())):
        if constraint is not None and not constraint.warn_only:
            yield from ((x, hasattr(constraint, "vr")) for x in _symbols_in(tensor.shape[axis]))


def evaluated(size: Any, values: Values) -> Any:
    """An integer or a `Size`, if `values` decide it, and else `size` itself."""
    if not isinstance(size, torch.SymInt) or size.node.is_nested_int():
        return size
    known = _converted(size.node.expr, values)
    return size if known is None else known


def bytes_at(tensors: Sequence[torch.Tensor], values: Values) -> int:
    """If `values` vary, the most that each may take. One of 100 - t rows is largest at t = 0."""
    counts = (bound(likely_size(evaluated(x.numel(), values), LIKELY_SIZE)) for x in tensors)
    return sum(count * x.element_size() for count, x in zip(counts, tensors))


def _converted(expression: Any, values: Values) -> int | None:
    symbols = expression.free_symbols
    if not symbols <= values.keys():
        return None
    if not any(varies(values[symbol]) for symbol in symbols):
        known = sympy.sympify(expression.xreplace({x: values[x] for x in symbols}))
        return int(known) if known.is_Integer else None
    if expression.is_Symbol:
        return values[expression]
    if (name := type(expression).__name__) in _ROUNDINGS:
        return _rounded(name, expression.args[0], values)
    function = _ARITHMETIC.get(name)
    operands = [_converted(each, values) for each in expression.args] if function else []
    if function is None or None in operands:
        return None
    try:
        return reduce(function, operands)  # pyright: ignore[reportArgumentType]
    except (TypeError, VaryingSizeError):  # such as a power that varies
        return None


def _rounded(rounding: str, number: Any, values: Values) -> int | None:
    """`math.ceil(t / 4)` or `int(t * 0.5)` in integers, where the float is sure to round alike."""
    factor, rest = number.as_coeff_Mul()
    times, parts = float(factor).as_integer_ratio()
    kind, operands = type(rest).__name__, [_converted(each, values) for each in rest.args]
    match operands:
        case [size] if kind == "ToFloat" and size is not None and parts <= _FINEST_FACTOR:
            dividend, divisor = size * times, parts
        case [size, int(divisor)] if kind == "IntTrueDiv" and size is not None and factor == 1:
            dividend = size
        case _:
            return None
    if divisor <= 0 or (rounding == "TruncToInt" and lowest(dividend) < 0):
        return None
    return -(-dividend // divisor) if rounding == "CeilToInt" else dividend // divisor


def varying_symbols(node: Node, values: Values) -> set[sympy.Symbol]:
    """Those of the node and of its operands, as PyTorch traced them, that `values` let vary."""
    traced = (x.meta.get("traced_val", fake(x)) for x in (node, *node.all_input_nodes))
    symbols = (symbol for x in tree_leaves(list(traced)) for symbol in _symbols_in(x))
    return {symbol for symbol in symbols if varies(values.get(symbol))}


def specialized(graph: Graph, values: Values) -> Graph:
    """A copy of `graph` in which all that follows from `values` is an integer or a `Size`."""
    mode, copy = FakeTensorMode(), Graph()

    def fixed(like: torch.Tensor) -> torch.Tensor:
        integers = [evaluated(each, values) for each in _integers(like)]
        if not is_symbolic(like) or like.layout != torch.strided or any(map(is_symbolic, integers)):
            return like
        shape, strides = integers[: like.dim()], integers[like.dim() :]
        if any(map(varies, integers)):
            # Of a difference of two sizes, only PyTorch's guards know that it is not negative.
            shape, strides = (tuple(maximum(n, 0) for n in each) for each in (shape, strides))
            return bounded(shape, strides, like.dtype, like.device)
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
            elif _is_beyond_sizes(made[node], values):
                raise NeedsFixedSizes(node, varying_symbols(node, values))
    return copy


def _is_beyond_sizes(node: Node, values: Values) -> bool:
    """Whether a shape, or a number that a rule must know, is no polynomial in the dims."""
    unknown = [x for x in tensors_of(node) if is_symbolic(x) and x.layout == torch.strided]
    unknown += map(fake, numbers_to_know(node))
    symbols = [set(_symbols_in(x)) for x in unknown]
    return any(
        own <= values.keys() and any(varies(values[symbol]) for symbol in own) for own in symbols
    )


def _constant(node: Node, made: Mapping[Node, Any], values: Values) -> Any:
    """The value of a node that is a number, or None if it is known only when the graph runs."""
    if not is_symbolic(number := evaluated(fake(node), values)):
        return number
    if node.op != "call_function" or any(isinstance(made[x], Node) for x in node.all_input_nodes):
        return None
    function: Any = node.target
    args, options = map_arg((node.args, node.kwargs), made.__getitem__)
    return None if any(map(varies, tree_leaves((args, options)))) else function(*args, **options)
