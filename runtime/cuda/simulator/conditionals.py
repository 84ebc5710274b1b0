"""Conditional graph nodes, by the rules of the CUDA driver's documentation."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from .machine import KernelFault

Actions = Sequence[Callable[[], None]]


class Condition:
    """What a conditional handle stands for. A kernel sets it with `cudaGraphSetConditional`."""

    def __init__(self, default: int | None = None) -> None:
        self._default = default
        self._words = (ctypes.c_uint32 * 2)()  # its value, and whether it has one
        self.handle = ctypes.addressof(self._words)

    def reset(self) -> None:
        """At the start of each launch of its graph, it has its default, or else is undefined."""
        self._words[:] = [self._default or 0, self._default is not None]

    def run(self, body: Actions, repeats: bool) -> None:
        """An IF node, or a WHILE node, which reads the condition again after its body."""
        if not self._words[1]:
            raise KernelFault("a conditional node ran before any kernel had set its condition")
        while self._words[0]:
            for action in body:
                action()
            if not repeats:
                break


def run_graph(actions: Actions, conditions: Sequence[Condition]) -> None:
    for condition in conditions:
        condition.reset()
    for action in actions:
        action()
