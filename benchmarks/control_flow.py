"""What control flow costs: an untaken branch, a step of a loop, and a cache that a loop updates."""

import argparse
import time

import numpy as np

import backlit as bl


def best_of(call, clock, runs=9):
    call()
    times = []
    for _ in range(runs):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def timed(fn, *args, clock, target):
    executable = bl.jit(fn, target=target).compile(*args)
    return best_of(lambda: np.asarray(bl.tree.leaves(executable(*args))[0]), clock)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def branch(run, put):
    """The other branch is a 2048 x 2048 x 2048 product."""
    x, w = put(normal(256, 2048)), put(normal(2048, 2048))
    small = lambda x, w: bl.tanh(x) + 1
    large = lambda x, w: x @ (w @ w)
    either = lambda p, x, w: bl.cond(p, large, small, x, w)
    gradient = lambda fn: bl.grad(lambda x, *rest: fn(x, *rest).sum())
    yield "the small branch alone", run(small, x, w)
    yield "cond, taking it", run(either, False, x, w)
    yield "cond, taking the product", run(either, True, x, w)
    yield "the gradient of the small branch alone", run(gradient(small), x, w)
    yield (
        "the gradient of cond, taking it",
        run(gradient(lambda x, w, p: either(p, x, w)), x, w, False),
    )


def steps(run, put):
    """100,000 steps of one tiny kernel."""
    x, step = put(normal(8)), lambda i, x: 0.5 * x + 1
    yield "fori_loop with fixed bounds", run(lambda x: bl.fori_loop(0, 100_000, step, x), x)
    yield "fori_loop with a traced bound", run(lambda x, n: bl.fori_loop(0, n, step, x), x, 100_000)


def cache(run, put):
    """1,000 steps that each write one row, in a branch. The cache's size should add one fill."""

    def fill(x, n, rows):
        def step(i, cache):
            write = lambda cache: cache.at[:, i].set(x + cache[:, i - 1])
            return bl.cond(i > 0, write, lambda cache: cache, cache)

        return bl.fori_loop(0, n, step, bl.zeros((12, rows, 64)))[:, n - 1]

    for rows in (1024, 4096):
        for n in (1, 1000):
            yield (
                f"{rows} rows, {n} steps",
                run(lambda x, n, rows=rows: fill(x, n, rows), put(normal(12, 64)), n),
            )


CASES = {each.__name__: each for each in (branch, steps, cache)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    run = lambda fn, *args: timed(fn, *args, clock=clock, target=options.target)
    for name in options.cases or CASES:
        print(f"{name}: {CASES[name].__doc__}")
        for label, seconds in CASES[name](run, lambda x: bl.device_put(x, options.target)):
            print(f"  {label:42}{seconds * 1e3:10.3f} ms", flush=True)


if __name__ == "__main__":
    main()
