"""What a budget costs in flops, in step time and in compile time, and how real memory follows it.

vocabulary  a small GPT whose logits are nearly all of its memory
updates     twelve wide layers whose gradients are, with SGD, AdamW and LAMB
ladder      `deep` at 15 budgets
refusals    how long each of those takes to refuse 1 MiB, and a budget just below its least
"""

import argparse
import gc
import os
import tempfile
import time
from pathlib import Path

import functional
import numpy as np
import on_backlit
import workloads
from lengths import medians
from run import milliseconds, show
from torch_compile import resident

import backlit as bl
from backlit.runtime.cpu import memory
from backlit.runtime.targets import open_device

MIB = 1 << 20
LARGE_VOCABULARY = workloads.Gpt(4, 512, 128, 4, 2, 50257)
LADDER = 700, 600, 500, 400, 330, 270, 220, 180, 150, 120, 105, 90, 75, 60, 50
HEADER = ["arena, MiB", "times the flops", "ms a step", "times the time"]


def stats_of(step):
    return step.function.compile(*step.arguments).stats


def compared(steps, runs):
    """The cells of `HEADER` for each step, beside the first. All must give its results."""
    results = [on_backlit.to_numpy((step(), step.arguments[0])) for step in steps]
    for leaves in results[1:]:
        for x, expected in zip(leaves, results[0], strict=True):
            assert np.linalg.norm(x - expected) <= 1e-4 * np.linalg.norm(expected) + 1e-7
    seconds, stats = medians(steps, runs), list(map(stats_of, steps))
    return [
        [
            *(f"{each.arena_bytes / MIB:.1f}", f"{each.flops / stats[0].flops:.2f}"),
            *(milliseconds(own), f"{own / seconds[0]:.2f}"),
        ]
        for each, own in zip(stats, seconds)
    ]


def vocabulary(options):
    rows, budgets = [], (None, "48MiB")
    for variant in ("nn", "plain"):
        steps = [on_backlit.build(LARGE_VOCABULARY, variant, "cpu", each) for each in budgets]
        cells = compared(steps, options.runs)
        rows += [[f"{variant}, {each or 'no budget'}", *row] for each, row in zip(budgets, cells)]
    show("2 layers of width 128, vocabulary 50,257, 4 x 512 tokens", ["", *HEADER], rows)


def wide_layers(optimizer, budget):
    def loss(weights, x):
        for w in weights:
            x = bl.tanh(x @ w)
        return bl.mean(x * x)

    def train(weights, state, x):
        value, grads = bl.value_and_grad(loss)(weights, x)
        return *optimizer.update(weights, grads, state), value

    random = workloads.Random()
    weights = bl.device_put([random.linear(2048, 2048)[0] for _ in range(12)], "cpu")
    function = bl.jit(train, target="cpu", donate_argnums=(0, 1), memory_budget=budget)
    return functional.Step(function, (weights, optimizer.init(weights), random.normal(64, 2048)), 2)


def updates(options):
    rows, budgets = [], (None, "40MiB")
    for name in ("SGD", "AdamW", "LAMB"):
        steps = [wide_layers(getattr(bl.optim, name)(1e-3), each) for each in budgets]
        cells = compared(steps, options.runs)
        rows += [[f"{name}, {each or 'no budget'}", *row] for each, row in zip(budgets, cells)]
    show("12 layers of 2048 x 2048, batch 64", ["", *HEADER], rows)


def resident_growth(step):
    """By how much a call raises the process's peak, beside its results, with no memory kept."""
    device = open_device("cpu")
    gc.collect()
    device._recycler.trim()
    while device.arenas.idle:
        memory.release(*device.arenas.idle.pop())
    memory._libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before, results = resident("VmRSS"), step()
    return resident("VmHWM") - before - sum(x.nbytes for x in bl.tree.leaves(results))


def ladder(options):
    budgets = [None, *(each * MIB for each in LADDER)]
    steps = [on_backlit.build(workloads.find("deep"), "nn", "cpu", each) for each in budgets]
    rows = [
        [f"{budget // MIB} MiB" if budget else "none", *row, f"{resident_growth(step) / MIB:.0f}"]
        for budget, step, row in zip(budgets, steps, compared(steps, options.runs))
    ]
    show("deep", ["budget", *HEADER, "resident, MiB"], rows)


def refusals(options):
    def seconds(step):
        start = time.perf_counter()
        try:
            outcome = stats_of(step).arena_bytes
        except bl.BudgetError as error:
            outcome = error.minimum_bytes
        return time.perf_counter() - start, outcome

    builders = {
        "vocabulary": lambda budget: on_backlit.build(LARGE_VOCABULARY, "nn", "cpu", budget),
        "updates": lambda budget: wide_layers(bl.optim.AdamW(1e-3), budget),
        "deep": lambda budget: on_backlit.build(workloads.find("deep"), "nn", "cpu", budget),
    }
    rows = []
    for name, build in builders.items():
        with tempfile.TemporaryDirectory() as os.environ["BACKLIT_CACHE_DIR"]:
            (plain, _), (far, least) = (seconds(build(budget)) for budget in (None, MIB))
            near, _ = seconds(build(int(0.9 * least)))
        rows.append([name, *(f"{x:.1f}" for x in (least / MIB, plain, far, near))])
    header = ["", "least, MiB", "compile, s", "refusing 1 MiB", "refusing 0.9 of the least"]
    show("From an empty cache", header, rows)


JOBS = {job.__name__: job for job in (vocabulary, updates, ladder, refusals)}


def main():
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all")
    parser.add_argument("--runs", type=int, default=3, help="default: %(default)s")
    options = parser.parse_args()
    if unknown := [job for job in options.jobs if job not in JOBS]:
        parser.error(f"there is no job {unknown[0]}")
    for job in filter((options.jobs or JOBS).__contains__, JOBS):
        JOBS[job](options)


if __name__ == "__main__":
    main()
