"""A forward or a backward graph, compiled once for each set of sizes and of absent gradients."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.fx import GraphModule, Interpreter, Node

from ...runtime.targets import choose_target
from .absent import is_gradient, without_absent
from .control_flow import with_bodies
from .history import Function
from .nodes import fake, likely_size
from .sizes import Sizes, Values, evaluated, is_symbolic, specialized
from .steps import Steps, main_gpu
from .tensors import default_target


@dataclass
class Settings:
    """What the forward and the backward graph of one trace share."""

    target: str | None
    budget: int | None
    function: Function
    is_retraced: bool
    saved: Sequence[torch.Tensor] = field(default=(), init=False)
    """The fakes of the saved tensors that the budget counts."""
    hooked: frozenset[int] = field(default=frozenset(), init=False)
    """The positions of the arguments that have come with hooks on their gradients."""
    has_warned: bool = field(default=False, init=False)

    def warn_once(self, lacking: Sequence[str]) -> None:
        """An op's gradient is often lacking too, and that is no news."""
        if lacking and not self.has_warned:
            self.has_warned = True
            message = f"backlit cannot compile {', '.join(lacking)}; that runs in PyTorch"
            warnings.warn(f"{message}, and the rest stays compiled", stacklevel=2)

    def working_budget(self, sizes: Values) -> int | None:
        """What the saved tensors leave of the budget."""
        if self.budget is None:
            return None
        counts = (likely_size(evaluated(x.numel(), sizes), 4096) for x in self.saved)
        return max(self.budget - sum(n * x.element_size() for n, x in zip(counts, self.saved)), 0)

    def target_for(self, nodes: Iterable[Node]) -> str:
        gpu = main_gpu(nodes)
        if gpu is not None and self.target in (None, "cuda"):
            return choose_target(default_target(gpu))
        return choose_target(self.target or "cpu")


class Graph:
    """What AOTAutograd calls."""

    def __init__(self, module: GraphModule, settings: Settings, direction: str) -> None:
        self._boxed_call = True  # it takes its arguments as one list
        self.module, self.settings, self.direction = module, settings, direction
        self.sizes = Sizes(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self.is_symbolic = any(is_symbolic(fake(node)) for node in inputs)
        self.gradients = [position for position, node in enumerate(inputs) if is_gradient(node)]
        self.compiled: dict[tuple[Any, ...], Steps] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        sizes = self.sizes.of(arguments)
        absent = tuple(position for position in self.gradients if arguments[position] is None)
        key = tuple(sizes.values()), absent, self.settings.hooked if absent else None
        try:
            given = (arguments[position] for position in self.gradients if position not in absent)
            if any(map(is_legacy_batchedtensor, given)):  # as from `is_grads_batched`
                return Interpreter(self.module, graph=self._graph(sizes, absent)).run(*arguments)
            if key not in self.compiled:
                graph, reason = self._graph(sizes, absent), self._reason(key[0])
                self.compiled[key] = self._compile(graph, sizes, reason)
            return self.compiled[key].run(arguments)
        finally:
            arguments.clear()

    def _graph(self, sizes: Values, absent: Sequence[int]) -> torch.fx.Graph:
        prepare = lambda graph: specialized(graph, sizes) if self.is_symbolic else graph
        graph = with_bodies(prepare(self.module.graph), self.module, prepare)
        return without_absent(graph, absent, self.settings.hooked) if absent else graph

    def _reason(self, sizes: tuple[int, ...]) -> str:
        if any(sizes == known for known, *_ in self.compiled):
            return "the loss uses other results than before"
        if self.compiled:
            before = next(reversed(self.compiled))[0]
            changes = {f"from {old} to {new}": 0 for old, new in zip(before, sizes) if old != new}
            return f"a size changed {', and one '.join(changes)}"
        if self.settings.is_retraced:
            return "PyTorch traced it again (TORCH_LOGS=recompiles says why)"
        return "first call"

    def _compile(self, graph: torch.fx.Graph, sizes: Values, reason: str) -> Steps:
        settings, steps = self.settings, Steps(graph, self.module)
        settings.warn_once(steps.lacking())
        if self.direction == "forward":
            settings.function.count_compile(reason)
        target = settings.target_for(graph.nodes)
        budget = settings.working_budget(sizes)
        for number, segment in enumerate(steps.segments, 1):
            part = f", part {number} of {len(steps.segments)}" * (len(steps.segments) > 1)
            name = f"{settings.function.name} ({self.direction}{part})"
            segment.compile(target, budget, name, reason)
        return steps
