"""Chooses the cut of the joint graph, and keeps that choice in the compile cache.

Under a budget the price of a saved byte rises until the saved tensors fit, together with either
pass's working memory.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...dialects.budget import format_size
from ...dialects.diagnostics import BudgetError
from ...dialects.sizes import key_of
from ...dialects.target import Target
from ...frontend.driver import shortfall
from ...runtime import cache, progress
from ...runtime.module_key import compiler_stamp
from ...runtime.targets import open_device
from .bounds import Bounds
from .cut import Cut
from .graph import Settings, prepared
from .nodes import tensors_of
from .sizes import NeedsFixedSizes, Sizes, bytes_at
from .steps import Steps
from .translated import Translated

_PRICES = [2 ** (step / 3) for step in range(40)]
"""Of a saved byte under a budget, from its true cost up to where nearly nothing is saved."""
_ALWAYS_PLANNED = range(7, len(_PRICES), 8)
"""The prices that are never skipped, so that one is sure to fit the budget that a refusal names."""

Graphs = tuple[GraphModule, GraphModule]


def partition(
    joint: GraphModule,
    inputs: Any,
    *,
    num_fwd_outputs: int,
    settings: Settings,
    constant: Collection[int],
    **_: Any,
) -> Graphs:
    progress.stage("choosing what to save")
    joint.graph.eliminate_dead_code()
    target = settings.target_for(joint.graph.nodes)
    machine = Target() if target == "numpy" else open_device(target).target()
    cut = Cut(joint, num_fwd_outputs, constant, machine)
    key = cache.key_of(compiler_stamp("interop"), torch.__version__, target, cut.describe())
    if settings.budget is None:
        return cut.split(_by_way_of_cache(key, cut, lambda: cut.saved(1)))
    sizes = Sizes(joint.graph)
    values = sizes.traced()
    candidates = settings.limits_to_try(sizes, values, target)
    while True:
        limits = {x: n for x, n in candidates[0].items() if x not in settings.fixed}
        bounds = Bounds(sizes, values, limits)
        search = _Search(cut, target, bounds, settings.budget)
        try:
            saved = _by_way_of_cache(search.key(key), cut, search.cheapest)
        except NeedsFixedSizes as error:
            settings.fix(error.symbols or bounds.dims, str(error.node.target))
        except BudgetError:
            if not (candidates := candidates[1:]):
                raise
        else:
            sizes.guard(limits)  # what is saved depends on them
            settings.limits, settings.saved = limits, search.counted(saved)
            settings.translated = search.translated
            return search.split(tuple(saved))


def _by_way_of_cache(key: str, cut: Cut, choose: Callable[[], Sequence[Node]]) -> list[Node]:
    entry = lambda: {"saved": json.dumps([node.name for node in choose()]).encode()}
    names = set(json.loads(cache.get_or_build(key, entry)["saved"]))
    return [node for node in cut.nodes if node.name in names]


class _Search:
    """For the cheapest cut that fits a budget at all sizes within the bounds."""

    def __init__(self, cut: Cut, target: str, bounds: Bounds, budget: int) -> None:
        self.cut, self.target, self.bounds, self.budget = cut, target, bounds, budget
        self._saved = lru_cache(maxsize=None)(lambda step: tuple(cut.saved(_PRICES[step])))
        self.split = lru_cache(maxsize=1)(cut.split)
        self.translated = Translated()
        """Of the cut that fits."""

    def key(self, graph: str) -> str:
        sizes = sorted(f"{x}={key_of(n)}" for x, n in self.bounds.sizes.items())
        compiler = "" if self.target == "numpy" else open_device(self.target).fingerprint()
        return cache.key_of(graph, str(self.budget), compiler, *sizes)

    def counted(self, saved: Sequence[Node]) -> list[torch.Tensor]:
        return [x for node in self.cut.counted(saved) for x in tensors_of(node)]

    def cheapest(self) -> Sequence[Node]:
        step, working, tried = -1, 0, set[Sequence[Node]]()
        while (step := self._next_step(step + 1, working)) < len(_PRICES):
            if (saved := self._saved(step)) not in tried:
                tried.add(saved)
                if not (working := self._shortfall(saved, self.budget - self._bytes(step))):
                    return saved
        least = math.inf
        for step in reversed(_ALWAYS_PLANNED):
            if (size := self._bytes(step)) < least:
                least = min(least, size + self._shortfall(self._saved(step), 0))
        raise BudgetError(
            None,
            f"the saved tensors and the working memory do not fit in {format_size(self.budget)}",
            minimum_bytes=int(least),
            hint=f"a memory_budget of {int(least)} bytes ({format_size(int(least))}) does",
        )

    def _next_step(self, first: int, working: int) -> int:
        """Planning is slow, so it skips the prices that leave less than an earlier one needed."""
        fits = lambda step, room: self._bytes(step) + room <= self.budget
        if first < len(_PRICES) and fits(first, working):
            return first
        steps = range(len(_PRICES))
        found = bisect_left(steps, True, min(first, len(steps)), key=lambda x: fits(x, working))
        return next((x for x in _ALWAYS_PLANNED if first <= x < found and fits(x, 0)), found)

    def _bytes(self, step: int) -> int:
        return bytes_at(self.counted(self._saved(step)), self.bounds.sizes)

    def _shortfall(self, saved: tuple[Node, ...], budget: int) -> int:
        """0 if both passes' working memory fits the budget, and else a budget that it does fit."""
        if self.target == "numpy":
            return 0
        needed, bounds, translated = 0, self.bounds, Translated()
        for x in reversed(self.split(saved)):  # the backward pass is the likelier not to fit
            translated.keep(x, steps := Steps(prepared(x, bounds.sizes), x, bounds))
            for segment in steps.segments:
                short = shortfall(segment.module, self.target, budget, will_run=not needed)
                needed = max(needed, short)
        if not needed:
            self.translated = translated
        return needed
