"""Keeps the translations that the search under a budget made, for the graphs' first calls.

AOTAutograd copies the graphs in between, and may rewrite them, as for `saved_tensors_hooks`. So a
translation is found by all that it was made from, and not by the graph's identity.
"""

from typing import Any

from torch.fx import GraphModule

from ...dialects.sizes import key_of
from .bounds import Bounds
from .nodes import fake
from .steps import Steps


class Translated:
    def __init__(self) -> None:
        self._kept: list[tuple[list[Any], list[Any], Steps]] = []

    def keep(self, module: GraphModule, steps: Steps) -> None:
        fakes = [*map(fake, module.graph.nodes)]  # held, so that no other object gets their ids
        self._kept.append((_outline(module, steps.bounds), fakes, steps))

    def take(self, module: GraphModule, bounds: Bounds) -> Steps | None:
        outline = _outline(module, bounds) if self._kept else None
        found = (at for at, (each, *_) in enumerate(self._kept) if each == outline)
        return None if (at := next(found, None)) is None else self._kept.pop(at)[-1]


def _outline(module: GraphModule, bounds: Bounds) -> list[Any]:
    nodes = (
        (x.name, x.op, x.target, str(x.args), str(x.kwargs), id(fake(x)))
        for x in module.graph.nodes
    )
    return [{symbol: key_of(n) for symbol, n in bounds.sizes.items()}, *nodes]
