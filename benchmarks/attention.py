"""Attention with a tanh cap and a sliding window, in plain code, beside causal attention."""

import argparse
import time

import numpy as np

import backlit as bl


def causal(q, k, v):
    return bl.nn.attention(q, k, v, causal=True)


def windowed(fill, window):
    def attend(q, k, v):
        positions = bl.arange(q.shape[-2])
        gap = positions[:, None] - positions
        scores = 30 * bl.tanh(q @ k.mT / q.shape[-1] ** 0.5 / 30)
        return bl.nn.softmax(bl.where((gap >= 0) & (gap < window), scores, fill)) @ v

    return attend


def with_gradient(attend):
    return bl.grad(lambda *qkv: bl.sum(attend(*qkv) ** 2), (0, 1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"length": 4096, "window": 256, "heads": 4, "runs": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    arrays = np.random.default_rng(0).standard_normal((3, options.heads, options.length, 64))
    qkv = [bl.device_put(x.astype(np.float32), "cpu") for x in arrays]
    programs = {"causal": causal}
    programs |= {f"window, fill {x:g}": windowed(x, options.window) for x in (-np.inf, -1e9)}
    for title, wrap in (("forward", lambda attend: attend), ("gradient", with_gradient)):
        steps = {n: bl.jit(wrap(x), target="cpu").compile(*qkv) for n, x in programs.items()}
        best = dict.fromkeys(steps, np.inf)
        for _ in range(options.runs):
            for name, step in steps.items():
                start = clock()
                step(*qkv)
                best[name] = min(best[name], clock() - start)
        for name, seconds in best.items():
            share, mib = seconds / best["causal"], steps[name].stats.arena_bytes / 2**20
            print(f"{title:9}{name:21}{seconds * 1e3:8.1f} ms{share:6.2f} of causal{mib:7.1f} MiB")


if __name__ == "__main__":
    main()
