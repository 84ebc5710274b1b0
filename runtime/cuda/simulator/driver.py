"""The driver of the simulated GPU, which does all work as soon as it is queued."""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from ....dialects.sizes import evaluated
from ...collectives import Exchanges
from ...plan import FIRST_ARGUMENT_SLOT, Plan
from ..driver import Bytes, Conditional, Driver, Event, KernelLaunch
from . import machine
from .conditionals import Condition, run_graph


class _Finished:
    def record(self) -> None:
        pass

    def is_done(self) -> bool:
        return True

    def wait(self) -> None:
        pass


def _run(launch: KernelLaunch, counts: np.ndarray[Any, Any] | None = None) -> None:
    function, *shape, arguments, is_cooperative = launch
    function.launch(*shape, arguments, counts, is_cooperative)


class SimulatedDriver(Driver):
    multiprocessors = 132  # so that kernels are scheduled as for an H100
    capability = 80  # but with the instructions that every GPU from Ampere on has

    def __init__(self) -> None:
        self._core = machine.core()
        self._lock = lock = threading.RLock()
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def current(self) -> AbstractContextManager[object]:
        return self._lock

    def fingerprint(self) -> str:
        return f"{machine.fingerprint()} sm_{self.capability}"

    def compile(self, source: str) -> bytes:
        return machine.build(source)

    def load(self, image: bytes, source: str, shared_bytes: dict[str, int]) -> dict[str, Any]:
        module = machine.Module(image, source)
        return {name: machine.Function(module, name) for name in shared_bytes}

    def reserve(self, nbytes: int) -> int:
        address = self._core.sim_allocate(nbytes) if nbytes < 1 << 63 else None
        if address is None:
            raise MemoryError("the host has no more")
        return address

    def release(self, address: int) -> None:
        self._core.sim_free(address)

    def pinned(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def upload(self, address: int, data: Bytes) -> None:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def download(self, address: int, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, address, data.nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def event(self) -> Event:
        return _Finished()

    def order(self, first: int, then: int) -> None:
        pass

    def wait_for_all_streams(self) -> None:
        pass

    def graph(self, nodes: Sequence[KernelLaunch | Conditional]) -> Callable[[], None]:
        conditions: list[Condition] = []

        def action_of(node: KernelLaunch | Conditional) -> Callable[[], None]:
            if isinstance(node, KernelLaunch):
                return partial(_run, node)
            conditions.append(condition := Condition())
            node.handle = condition.handle
            return partial(condition.run, [*map(action_of, node.body)], node.repeats)

        return partial(run_graph, [*map(action_of, nodes)], conditions)

    def describe_call(self, plan: Plan, slots: Sequence[int]) -> None:
        """So that an access past the real end of an argument or a result is a fault."""
        specs, addresses = (*plan.arguments, *plan.results), slots[FIRST_ARGUMENT_SLOT:]
        dims = plan.dims
        places = addresses[len(plan.arguments) - len(dims) :]
        values = {x.name: ctypes.c_int64.from_address(at).value for x, at in zip(dims, places)}
        sizes = (evaluated(math.prod(shape), values) * dtype.itemsize for shape, dtype in specs)
        words = np.array([*zip(addresses, sizes)] if dims else [], np.uint64)
        self._core.sim_set_operands(words.ctypes.data, len(words))

    def exchanges(self, plan: Plan) -> Exchanges:
        return Exchanges(plan)

    def measure(self, launch: KernelLaunch) -> dict[str, float]:
        """Gives no time, since simulated time says nothing about a GPU's."""
        counts = launch.function.new_counts()
        _run(launch, counts)
        return dict(zip(machine.COUNTERS, map(float, counts.sum(axis=0))))
