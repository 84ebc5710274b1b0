"""A forward or a backward graph, compiled for bounds on its sizes, and its absent gradients."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.fx import GraphModule, Interpreter, Node

from ...dialects.diagnostics import BudgetError, CompileError, describe
from ...frontend.cpython import long_lived, on_roomy_stack
from ...runtime import progress
from ...runtime.targets import choose_target
from .absent import is_gradient, without_absent
from .bounds import Bounds, describe_change, limits_to_try
from .control_flow import with_bodies
from .history import Function
from .nodes import fake, source_line
from .sizes import NeedsFixedSizes, Sizes, Values, bytes_at, is_symbolic, specialized
from .steps import Steps, main_gpu
from .tensors import default_target
from .translated import Translated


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
    limits: Values | None = field(default=None, init=False)
    """The bounds for which the saved tensors were chosen under a budget."""
    fixed: set[sympy.Symbol] = field(default_factory=set[sympy.Symbol], init=False)
    """The sizes that some op needs to be fixed."""
    translated: Translated = field(default_factory=Translated, init=False)

    def fix(self, symbols: Iterable[sympy.Symbol], cause: str) -> None:
        self.fixed.update(symbols)
        self.function.warn_of_fixed_sizes(cause)

    def limits_to_try(self, sizes: Sizes, values: Values, target: str) -> list[Values]:
        if self.limits is not None:
            return [{symbol: n for symbol, n in self.limits.items() if symbol in values}]
        kind = "cuda" if target.startswith("cuda") else "cpu"
        return [*limits_to_try(sizes, values, self.fixed, kind, self.budget is not None)]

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
        return max(self.budget - bytes_at(self.saved, {**(self.limits or {}), **sizes}), 0)

    def target_for(self, nodes: Iterable[Node]) -> str:
        gpu = main_gpu(nodes)
        if gpu is not None and self.target in (None, "cuda"):
            return choose_target(default_target(gpu))
        return choose_target(self.target or "cpu")


def prepared(module: GraphModule, sizes: Values) -> torch.fx.Graph:
    """The graph that `Steps` takes: for these sizes, and with the bodies of its control flow."""
    inputs = module.graph.find_nodes(op="placeholder")
    has_symbols = any(is_symbolic(fake(node)) for node in inputs)
    prepare = lambda graph: specialized(graph, sizes) if has_symbols else graph
    return with_bodies(prepare(module.graph), module, prepare)


class Graph:
    """What AOTAutograd calls."""

    def __init__(self, module: GraphModule, settings: Settings, direction: str) -> None:
        self._boxed_call = True  # it takes its arguments as one list
        self.module, self.settings, self.direction = module, settings, direction
        self.sizes = Sizes(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self.gradients = [position for position, node in enumerate(inputs) if is_gradient(node)]
        self.compiled: dict[Hashable, list[tuple[Bounds, Steps]]] = {}
        """By the gradients that are absent. The newest comes first."""

    def __call__(self, arguments: list[Any]) -> Any:
        values = self.sizes.of(arguments)
        absent = tuple(position for position in self.gradients if arguments[position] is None)
        known = self.compiled.setdefault((absent, self.settings.hooked if absent else None), [])
        try:
            given = (arguments[position] for position in self.gradients if position not in absent)
            if any(map(is_legacy_batchedtensor, given)):  # as from `is_grads_batched`
                return Interpreter(self.module, graph=self._graph(values, absent)).run(*arguments)
            for bounds, steps in known:
                if (dims := bounds.fit(values)) is not None:
                    return steps.run(arguments, dims)
            name = f"{self.settings.function.name} ({self.direction})"
            with progress.showing(name), long_lived():
                reason = self._reason(known, values)
                bounds, steps = on_roomy_stack(self._compile, values, absent, reason)
            known.insert(0, (bounds, steps))
            return steps.run(arguments, bounds.fit(values) or {})
        finally:
            arguments.clear()

    def _graph(self, sizes: Values, absent: Sequence[int]) -> torch.fx.Graph:
        graph = prepared(self.module, sizes)
        return without_absent(graph, absent, self.settings.hooked) if absent else graph

    def _reason(self, known: Sequence[tuple[Bounds, Steps]], values: Values) -> str:
        if known:
            return describe_change(known[0][0], values)
        if any(self.compiled.values()):
            return "the loss uses other results than before"
        if self.settings.is_retraced:
            return "PyTorch traced it again (TORCH_LOGS=recompiles says why)"
        return "first call"

    def _compile(self, values: Values, absent: Sequence[int], reason: str) -> tuple[Bounds, Steps]:
        """Lets as many sizes vary as the ops allow, with as much room as the budget does."""
        settings = self.settings
        target = settings.target_for(self.module.graph.nodes)
        if self.direction == "forward":
            settings.function.count_compile(reason)
        candidates = settings.limits_to_try(self.sizes, values, target)
        while True:
            limits = {x: n for x, n in candidates[0].items() if x not in settings.fixed}
            bounds = Bounds(self.sizes, values, limits)
            try:
                progress.stage("translating PyTorch's graph")
                steps = None if absent else settings.translated.take(self.module, bounds)
                steps = steps or Steps(self._graph(bounds.sizes, absent), self.module, bounds)
                self._compile_segments(steps, target, reason)
                settings.warn_once(steps.lacking())
                return bounds, steps
            except NeedsFixedSizes as error:
                place = " at {}:{}".format(*line) if (line := source_line(error.node)) else ""
                settings.fix(error.symbols or bounds.dims, f"{error.node.target}{place}")
            except BudgetError:
                if not (candidates := candidates[1:]):
                    raise
            except CompileError as error:
                if not bounds.dims:
                    raise
                settings.fix(bounds.dims, f"the op at {describe(error.position)}")

    def _compile_segments(self, steps: Steps, target: str, reason: str) -> None:
        budget = self.settings.working_budget(steps.bounds.sizes)
        for number, segment in enumerate(steps.segments, 1):
            part = f", part {number} of {len(steps.segments)}" * (len(steps.segments) > 1)
            name = f"{self.settings.function.name} ({self.direction}{part})"
            segment.compile(target, budget, name, reason)
