"""Where a call's time goes, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .operands import Leaf
from .programs import Compiled

_MOST_RUNS, _ENOUGH_SECONDS = 25, 0.5


@dataclass(frozen=True)
class KernelProfile:
    """One kernel, with each figure summed over its launches in a call."""

    name: str
    launches: int
    tasks: int  # of one launch; blocks on a GPU
    seconds: float
    flops: int
    nbytes: int  # of its operands
    locations: tuple[str, ...]
    counters: dict[str, float]  # what else the target measures, such as the simulator's sectors

    @property
    def gflops(self) -> float:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0

    @property
    def gbytes(self) -> float:
        """GB/s."""
        return self.nbytes / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class Profile:
    """The kernels of one call, slowest first. Printing it gives a table."""

    kernels: tuple[KernelProfile, ...]
    other_seconds: dict[str, float]  # of copies and exchanges
    is_below_bounds: bool = (
        False  # then flops and bytes are 0, since they are counted at the bounds
    )

    def __iter__(self) -> Iterator[KernelProfile]:
        return iter(self.kernels)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels) + sum(self.other_seconds.values())

    def __str__(self) -> str:
        counters = sorted({name for kernel in self.kernels for name in kernel.counters})
        rows = [["kernel", "launches", "ms", "%", "GFLOP/s", "GB/s", *counters, "source"]]
        for kernel in self.kernels:
            share = 100 * kernel.seconds / (self.seconds or 1)
            rows.append(
                [
                    *(kernel.name, str(kernel.launches), f"{kernel.seconds * 1e3:.3f}"),
                    *(f"{share:.1f}", f"{kernel.gflops:.1f}" if kernel.flops else "-"),
                    f"{kernel.gbytes:.1f}" if kernel.nbytes else "-",
                    *(f"{kernel.counters.get(name, 0):.0f}" for name in counters),
                    spell_lines(kernel.locations),
                ]
            )
        launches = sum(kernel.launches for kernel in self.kernels)
        sums = [(name, "", seconds) for name, seconds in self.other_seconds.items()]
        for name, count, seconds in (*sums, ("total", str(launches), self.seconds)):
            rows.append([name, count, f"{seconds * 1e3:.3f}", *[""] * (len(rows[0]) - 3)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        note = "\nno rates: work is counted at the bounds of the sizes, and this call is below them"
        table = "\n".join(
            "  ".join(
                [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), source]
            ).rstrip()
            for name, *figures, source in rows
        )
        return table + note * self.is_below_bounds


def spell_lines(locations: Sequence[str]) -> str:
    """Each file's line numbers in ascending order, as in `model.py:3,7,10 loss.py:12`."""
    files: dict[str, set[int]] = {}
    for location in locations:
        path, line, _ = location.rsplit(":", 2)
        files.setdefault(path.rpartition("/")[2], set()).add(int(line))
    return " ".join(f"{file}:{','.join(map(str, sorted(at)))}" for file, at in files.items())


def measure(program: Compiled, leaves: Sequence[Leaf]) -> Profile:
    """Runs the program several times, and takes each kernel's median."""
    plan, start = program.plan, time.perf_counter()
    runs = [program.profile(leaves)]
    # Ranks must all make the same number of calls, so they cannot go by their clocks.
    while len(runs) < (3 if plan.exchanged else _MOST_RUNS):
        if not plan.exchanged and len(runs) > 1 and time.perf_counter() - start > _ENOUGH_SECONDS:
            break
        runs.append(program.profile(leaves))
    values = program.signature.at(leaves).values
    is_below = any(values[dim.name] < dim.max for dim in program.signature.dims)
    kernels: list[KernelProfile] = []
    for name in plan.kernels:
        measured = [run.get(name, {}) for run in runs[1:]]  # the first one warms up
        counters = {key: statistics.median(run[key] for run in measured) for key in measured[0]}
        kernel, seconds = plan.kernels[name], counters.pop("seconds", 0.0)
        launches = int(counters.pop("launches", 0))
        work = (0, 0) if is_below else (kernel.flops * launches, kernel.nbytes * launches)
        kernels.append(
            KernelProfile(name, launches, kernel.tasks, seconds, *work, kernel.locations, counters)
        )
    other = {
        name: statistics.median(run[name]["seconds"] for run in runs[1:])
        for name in runs[0]
        if name not in plan.kernels and runs[0][name].get("seconds")
    }
    return Profile(tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)), other, is_below)
