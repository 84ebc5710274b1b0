"""A sweep for cliffs: single layers and short chains through `torch.compile`, beside eager PyTorch.

`ops_cases.py` draws the shapes, layouts and types. Several processes compile at once, and then
time their cases one after another. A time is the least of a few calls, and with "grad" it includes
the backward pass. Both libraries' results come from PyTorch's allocator, which keeps its pages.
"""

import argparse
import json
import logging
import multiprocessing
import os
import re
import statistics
import sys
import time
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import KEEP_PAGES, THREADS, fair_environment

NOTICEABLE = 0.2e-3
"""Seconds. Below it, the fixed cost of a compiled call decides."""
CLIFF = 1.5
"""Times eager's time."""
WARM_UP = 0.005
"""Seconds, in which the other library's idle threads stop spinning too."""


def _call(function, *args):
    return function(*args)


def compiled(function):
    """Through a code object of its own, so that Dynamo keeps each case's guards apart."""
    import torch

    fresh = types.FunctionType(_call.__code__.replace(), globals())
    fast = torch.compile(fresh, backend="backlit", dynamic=False)
    return lambda *args: fast(function, *args)


def stepper(case, function, args):
    """A function that gives the results, and with `case.has_gradients` the gradients too."""
    import torch
    from torch.utils._pytree import tree_leaves

    inputs, seeds = [x for x in args if x.requires_grad], []

    def step():
        results = tree_leaves(function(*args))
        if not case.has_gradients:
            return results
        outputs = [y for y in results if y.requires_grad]
        if not seeds:
            torch.manual_seed(0)
            seeds.extend(torch.empty_like(y).copy_(torch.randn(y.shape)) for y in outputs)
        return [*results, *torch.autograd.grad(outputs, inputs, seeds)]

    return step


def distance(ours, theirs):
    """The largest relative distance between two results, in the Euclidean norm."""
    pairs = ((x.detach().float(), y.detach().float()) for x, y in zip(ours, theirs, strict=True))
    return max(float((x - y).norm() / y.norm().clamp(min=1e-6)) for x, y in pairs)


def prepare(case):
    """Compiles a case. Gives its function, and what is known of it so far."""
    function, args, label = case.make()
    fast, record = compiled(function), {"name": case.name, "label": label, "note": ""}
    record["has_gradients"] = case.has_gradients
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = stepper(case, fast, args)()
    except Exception as error:
        return None, record | {"note": f"fails: {' '.join(str(error).split())[:200]}"}
    if any("backlit cannot" in str(each.message) for each in caught):
        record["note"] = "falls back"
    if case.is_determined:
        record["distance"] = distance(ours, stepper(case, function, args)())
        if not record["distance"] < case.tolerance and args[0].is_floating_point():
            # Some of eager's kernels add in 16 bits.
            wide = [x.float() if x.is_floating_point() else x for x in args]
            record["distance"] = distance(ours, stepper(case, function, wide)())
        if not record["distance"] < case.tolerance:
            record["note"] = f"differs by {record['distance']:.1e}"
    return (function, fast), record


def least_time(step, seconds, clock):
    started = clock()
    while step() and clock() - started < WARM_UP:
        pass
    times, started = [], clock()
    while len(times) < 2 or clock() - started < seconds:
        before = clock()
        step()
        times.append(clock() - before)
    return min(times)


def work(share, options, compiling, timing):
    """The records of every `options.jobs`th case."""
    try:
        import torch
        from ops_cases import cases

        torch._logging.set_logs(all=logging.CRITICAL)
        chosen = [x for x in cases(options.seed) if re.search(options.pattern, x.name)]
        prepared = [(case, *prepare(case)) for case in chosen[share :: options.jobs]]
    finally:
        compiling.wait()
    clock = time.process_time if options.cpu_time else time.perf_counter
    with timing:
        for case, functions, record in prepared:
            args = case.make()[1]
            for library, function in zip(("eager", "backlit"), functions or ()):
                record[library] = least_time(stepper(case, function, args), options.seconds, clock)
            if options.verbose:
                print(line(record), file=sys.stderr, flush=True)
    return [record for *_, record in prepared]


def slowdown(record):
    return record["backlit"] / record["eager"] if "eager" in record else float("inf")


def line(record):
    eager, ours = (record.get(key, float("nan")) * 1e3 for key in ("eager", "backlit"))
    text = f"{record['name']:24} {record['label']} {record['note']}"
    return f"{slowdown(record):7.2f} {ours:9.2f} {eager:9.2f}  {text.rstrip()}"


def summarize(records, shown):
    records = sorted(records, key=slowdown, reverse=True)
    print("  times   backlit     eager  (ms)")
    for number, record in enumerate(records):
        if number < shown or record["note"]:
            print(line(record))
    empty = [x for x in records if "eager" in x and x["name"].startswith("call.")]
    timed = [x for x in records if "eager" in x and x not in empty]
    cliffs = [x for x in timed if x["backlit"] > NOTICEABLE and slowdown(x) > CLIFF]
    mean = statistics.geometric_mean(1 / slowdown(x) for x in timed) if timed else 0
    print(
        f"{len(records) - len(empty)} cases, at {mean:.2f} times eager's speed (geometric mean). "
        f"{len(cliffs)} take over {NOTICEABLE * 1e3} ms and over {CLIFF} times eager's time, and "
        f"{sum(bool(x['note']) for x in records)} fail, differ or fall back."
    )
    if fixed := {x["has_gradients"]: x["backlit"] for x in empty}:
        work = lambda x: x["backlit"] - fixed.get(x["has_gradients"], 0)
        left = sum(work(x) > max(NOTICEABLE, CLIFF * x["eager"]) for x in cliffs)
        costs = " and ".join(f"{fixed[key] * 1e3:.2f}" for key in sorted(fixed))
        print(f"Less the {costs} ms of an empty call, forward and with gradients, {left} do.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="of the cases' names, such as 'norm' or 'cliff'")
    add("--seed", type=int, default=0, help="another one draws other cases")
    add("--jobs", type=int, default=THREADS, help="processes that compile at once")
    add("--seconds", type=float, default=0.015, help="to time each case for, in each library")
    add("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    add("--show", type=int, default=40, help="how many of the worst to print")
    add("--verbose", action="store_true", help="print each case as soon as it is timed")
    add("--json", type=Path, metavar="FILE", help="for all the records")
    options = parser.parse_args()
    environment = fair_environment(
        KEEP_PAGES | ({"OMP_NUM_THREADS": "1"} if options.cpu_time else {})
    )
    os.environ.clear()
    os.environ.update(environment)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(options.jobs, context) as pool:
        turns = manager.Barrier(options.jobs), manager.Lock()
        shares = [pool.submit(work, share, options, *turns) for share in range(options.jobs)]
        records = [record for share in shares for record in share.result()]
    if not records:
        sys.exit(f"no case matches {options.pattern!r}; ops_cases.py has their names")
    if options.json:
        options.json.write_text(json.dumps(records, indent=1))
    summarize(records, options.show)


if __name__ == "__main__":
    main()
