"""Runs an FX graph as compiled segments, with the ops that backlit lacks left to PyTorch.

Nodes are put in stages, each as early as its inputs allow: a segment, then PyTorch's nodes. A view
belongs to no stage. Each segment that reads it has its own copy, and PyTorch takes it from its
base, so that results alias one another as they do in eager mode.
"""

import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._guards import tracing
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ...runtime.targets import choose_target
from .composites import aten, ours
from .rules import Unsupported, element, rule_for
from .segment import Segment, Untranslatable, fake, is_view, likely_size

# What PyTorch does for us, with no work in it worth a warning.
_BOOKKEEPING = (ours.seed.default, aten._assert_async.msg, aten._assert_scalar.default)


@dataclass
class Settings:
    """What the forward and the backward graph of one function share."""

    target: str | None
    budget: int | None
    saved_bytes: int = field(default=0, init=False)
    has_warned: bool = field(default=False, init=False)

    def warn_once(self, lacking: Sequence[str]) -> None:
        """An op's gradient is often lacking too, and that is no news."""
        if lacking and not self.has_warned:
            self.has_warned = True
            message = f"backlit cannot compile {', '.join(lacking)}; that runs in PyTorch"
            warnings.warn(f"{message}, and the rest stays compiled", stacklevel=2)

    def target_for(self, nodes: Sequence[Node]) -> str:
        on_gpu = any(tensor.is_cuda for node in nodes for tensor in tensors_of(node))
        return choose_target(self.target or ("cuda" if on_gpu else "cpu"))


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(fake(node)) if isinstance(leaf, torch.Tensor)]


def obstacle(node: Node) -> str | None:
    """Why a call has to run in PyTorch, as far as its op and its types tell."""
    if node.target is operator.getitem:
        return obstacle(node.all_input_nodes[0])
    if rule_for(node.target) is None:
        return ""
    try:
        for each in (node, *node.all_input_nodes):
            if not tensors_of(each) or any(map(_is_symbolic, tensors_of(each))):
                return "with a size or a number that depends on data"
            for tensor in tensors_of(each):
                element(tensor.dtype)
                if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
                    return f"on {tensor.layout} tensors on {tensor.device}"
    except Unsupported as error:
        return str(error)
    return None


class Schedule:
    """The steps of a graph with static shapes. Each is a `Segment`, or a node that PyTorch runs."""

    def __init__(self, module: GraphModule, zeros: Collection[Node] = ()) -> None:
        self.module, self.zeros = module, set(zeros)
        self.nodes: list[Node] = list(module.graph.nodes)
        self.calls = [
            node
            for node in self.nodes
            if node.op == "call_function"
            and node.target is not aten._assert_tensor_metadata.default
        ]
        self.left = {node: why for node in self.calls if (why := obstacle(node)) is not None}
        while True:
            try:
                self.steps = self._plan()
                break
            except Untranslatable as error:
                parts = (user for user in error.node.users if user.target is operator.getitem)
                self.left |= dict.fromkeys([error.node, *parts], error.reason)
        self.segments = [step for step in self.steps if isinstance(step, Segment)]

    def _plan(self) -> list[Segment | Node]:
        views = {node for node in self.calls if is_view(node) and node not in self.left}
        stage: dict[Node, int] = dict.fromkeys(self.nodes, 0)  # odd for segments
        bases: dict[Node, Node] = {}
        for node in self.calls:
            earliest = max((stage[each] for each in node.all_input_nodes), default=0)
            if node in views:
                source = node.all_input_nodes[0]
                stage[node], bases[node] = earliest, bases.get(source, source)
            else:
                stage[node] = earliest + (earliest % 2 == (node in self.left))
        computed = [node for node in self.calls if node not in views]
        stage[self.nodes[-1]] = -1
        readers: dict[Node, set[int]] = {node: set() for node in self.nodes}
        for node in (*computed, self.nodes[-1]):
            for each in node.all_input_nodes:
                readers[bases.get(each, each)].add(stage[node])
        steps: list[Segment | Node] = []
        for number in sorted({stage[node] for node in computed}):
            members = [node for node in computed if stage[node] == number]
            if number % 2 == 0:
                steps += members
            elif outputs := [node for node in members if readers[node] - {number}]:
                steps.append(self._segment(members, outputs, views))
        return steps

    def _segment(self, members: list[Node], outputs: list[Node], views: set[Node]) -> Segment:
        inside = set(members)
        for node in reversed(self.calls):
            if node in inside:
                inside.update(each for each in node.all_input_nodes if each in views)
        nodes = [node for node in self.calls if node in inside]
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        inputs = [node for node in read if node not in self.zeros]
        return Segment(nodes, inputs, outputs, [node for node in read if node in self.zeros])

    def lacking(self) -> list[str]:
        """The ops that are left to PyTorch."""
        names = {
            f"{node.target} {why}".strip()
            for node, why in self.left.items()
            if tensors_of(node) and node.target not in (operator.getitem, *_BOOKKEEPING)
        }
        return sorted(names)

    def run(self, arguments: Sequence[Any]) -> Any:
        values = dict(zip((node for node in self.nodes if node.op == "placeholder"), arguments))

        def get(node: Node) -> Any:
            if node in self.zeros and values[node] is None:
                like = fake(node)
                options = {"dtype": like.dtype, "device": like.device}
                values[node] = torch.empty_strided(like.shape, like.stride(), **options).zero_()
            elif node.op == "get_attr":
                return operator.attrgetter(str(node.target))(self.module)
            elif node not in values:
                function: Any = node.target
                values[node] = function(*map_arg(node.args, get), **map_arg(node.kwargs, get))
            return values[node]

        try:
            for step in self.steps:
                if isinstance(step, Segment):
                    values.update(zip(step.outputs, step([get(node) for node in step.inputs])))
                else:
                    get(step)
            return map_arg(self.nodes[-1].args[0], get)
        finally:
            values.clear()  # `get` is in a cycle, which would hold them until a collection


class Graph:
    """What AOTAutograd calls. It compiles again for new sizes, and for other absent gradients."""

    def __init__(self, module: GraphModule, settings: Settings) -> None:
        self._boxed_call = True  # it takes its arguments as one list
        self.module, self.settings = module, settings
        placeholders = module.graph.find_nodes(op="placeholder")
        self.is_symbolic = any(_is_symbolic(fake(node)) for node in placeholders)
        self.schedules: dict[tuple[Any, ...], Schedule] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        describe: Callable[[Any], Any] = _layout if self.is_symbolic else lambda x: x is None
        key = tuple(map(describe, arguments))
        if key not in self.schedules:
            self.schedules[key] = self._compile(arguments)
        try:
            return self.schedules[key].run(arguments)
        finally:
            arguments.clear()

    def _compile(self, arguments: list[Any]) -> Schedule:
        module = specialized(self.module, arguments)
        pairs = zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
        schedule = Schedule(module, [node for node, x in pairs if x is None and tensors_of(node)])
        self.settings.warn_once(schedule.lacking())
        target, budget = self.settings.target_for(schedule.nodes), self.settings.budget
        for segment in schedule.segments:
            segment.compile(target, None if budget is None else budget - self.settings.saved_bytes)
        return schedule


def specialized(module: GraphModule, arguments: Sequence[Any] | None = None) -> GraphModule:
    """A graph with symbolic sizes, traced again with those of the arguments. Where an argument
    is absent and nothing else tells, a size is the one that the graph was first traced with."""
    likes = [fake(node) for node in module.graph.find_nodes(op="placeholder")]
    if not any(map(_is_symbolic, likes)):
        return module
    arguments = arguments or [None] * len(likes)
    sizes: dict[Any, int] = {}
    for like, argument in zip(likes, arguments, strict=True):
        is_tensor = isinstance(argument, torch.Tensor)
        pairs = zip(like.shape, argument.shape) if is_tensor else [(like, argument)]
        sizes |= {s.node.expr: n for s, n in pairs if isinstance(s, torch.SymInt) and n is not None}

    def size(n: Any) -> int:
        known = n.node.expr.subs(sizes) if isinstance(n, torch.SymInt) else None
        return int(known) if known is not None and known.is_number else likely_size(n, 1)

    def example(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return size(like) if isinstance(like, torch.SymInt) else like
        shape, strides = list(map(size, like.shape)), list(map(size, like.stride()))
        return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    with tracing(None), unset_fake_temporarily():
        examples = [example(like) if x is None else x for like, x in zip(likes, arguments)]
        return make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)


def _is_symbolic(value: Any) -> bool:
    sizes = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return any(isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) for size in sizes)


def _layout(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
