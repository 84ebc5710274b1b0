"""Times workloads in one library, and prints a line of JSON for each.

python benchmarks/worker.py backlit:plain gpt rows
"""

import argparse
import importlib
import json
import statistics
import time
from functools import partial

import numpy as np
import workloads


def timed(library, step, calls=1):
    """The seconds of one call, Python included, and its result."""
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    library.wait(result)
    return (time.perf_counter() - start) / calls, result


def norms(library, result):
    return [float(np.linalg.norm(x.ravel())) for x in library.to_numpy(result)]


def first_calls(library, step):
    """The record of a workload but for its median, and the seconds of the third call."""
    first, _ = timed(library, step)
    timed(library, step)
    # The third result has been through two updates, and so checks gradients and optimizer too.
    latest, result = timed(library, step)
    return {"first": first, "norms": norms(library, result)}, latest


def sample(library, step, seconds, latest, least, queued=1):
    """The times of at least `least` calls, after a warm-up."""
    warm = time.perf_counter() + seconds / 4
    while time.perf_counter() + latest < warm:
        latest, _ = timed(library, step)
    times, end = [], time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
        times.append(timed(library, step, queued)[0])
    return times


def measure(library, step, seconds, queued):
    record, latest = first_calls(library, step)
    times = sample(library, step, seconds, latest, 5, queued)
    return record | {"median": statistics.median(times)}


def take_turns(library, build, seconds, turns):
    """Waits for a line of input before each turn, and prints the record so far after it."""
    input()
    step, times = build(), []
    record, latest = first_calls(library, step)
    print(json.dumps(record), flush=True)
    for _ in range(turns):
        input()
        timed(library, step)  # the others' turns have emptied the caches
        times += sample(library, step, seconds / turns, latest, 1)
        print(json.dumps(record | {"median": statistics.median(times)}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runner", help="backlit:nn|plain, torch:eager|compile or jax:nn|plain")
    parser.add_argument("names", nargs="+", metavar="workload")
    parser.add_argument("--sizes", default="standard", choices=workloads.SIZES)
    parser.add_argument("--device", default="cpu", help="cpu or cuda; for backlit, any target")
    parser.add_argument("--seconds", type=float, default=2, help="to time each workload for")
    parser.add_argument("--budget", help="backlit's memory budget")
    parser.add_argument("--memory", action="store_true", help="also give the working memory")
    parser.add_argument("--turns", type=int, help="time in so many parts, each when told to")
    options = parser.parse_args()

    package, variant = options.runner.split(":")
    library = importlib.import_module(f"on_{package}")
    budget = {"memory_budget": options.budget} if options.budget else {}
    for name in options.names:
        workload = workloads.find(name, options.sizes)
        build = partial(library.build, workload, variant, options.device, **budget)
        if options.turns:
            take_turns(library, build, options.seconds, options.turns)
            continue
        step = build()
        record = measure(library, step, options.seconds, 10 if options.device == "cuda" else 1)
        if options.memory:
            record["bytes"] = library.working_bytes(step)
        print(json.dumps({"name": name, **record}), flush=True)
        del step


if __name__ == "__main__":
    main()
