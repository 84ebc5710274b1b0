"""Spares a compile two costs of CPython: its cycle collector, and the growth of its stack."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_NEVER = 1 << 30
"""As a threshold of the collector."""


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """IR is many small objects that stay alive, which the collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For objects that live as long as the program, as modules and PyTorch's graphs do.

    Only the youngest generation is collected meanwhile, which is quick since it is in the cache.
    The survivors go straight to the oldest. On the usual way there they would be scanned again,
    and set off collections of the whole heap.
    """
    young, middle, old = gc.get_threshold()
    if middle == _NEVER or gc.get_freeze_count():  # an outer call steers it, or the program does
        yield
        return
    gc.collect(1)  # the program's own young cycles must not become old unseen
    gc.set_threshold(young, _NEVER, _NEVER)
    try:
        yield
        gc.freeze()
        gc.unfreeze()
    finally:
        gc.set_threshold(young, middle, old)


def on_roomy_stack(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls `function`.

    CPython keeps frames in chunks of 16 KiB, and unmaps a chunk as soon as it is empty. A loop
    whose calls cross into the next one pays two system calls and a page fault for each. This
    function's frame is made just over 256 KiB, so its chunk has as much again for the calls below.
    """
    return function(*args, **kwargs)


on_roomy_stack.__code__ = on_roomy_stack.__code__.replace(co_stacksize=1 << 15)
