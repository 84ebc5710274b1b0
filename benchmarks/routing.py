"""Sorts, searches and grouped matmuls beside eager PyTorch."""

import argparse
import time

import torch

import backlit as bl


def top_k(rows, length, k):
    return lambda x: bl.top_k(x, k), lambda x: x.topk(k), torch.randn(rows, length)


def sort(x):
    both = lambda x: (bl.sort(x), bl.argsort(x))
    return both, lambda x: x.sort(stable=True), x


def isin(count, entries, most):
    return bl.isin, torch.isin, torch.randint(most, (count,)), torch.randint(most, (entries,))


def searchsorted(count, entries):
    return bl.searchsorted, torch.searchsorted, torch.randn(entries).sort()[0], torch.randn(count)


def experts(m, k, n, groups, skew=0.0):
    """A product and both gradients, with the weights transposed as in `transformers`."""
    chances = torch.arange(1.0, groups + 1) ** -skew
    sizes = torch.multinomial(chances, m, replacement=True).bincount(minlength=groups)

    def ours(x, w, dy, sizes):
        y, pull_back = bl.vjp(lambda x, w: bl.ragged_dot(x, w.mT, sizes), x, w)
        return y, *pull_back(dy)

    def theirs(x, w, dy, sizes):
        ends = sizes.cumsum(0, dtype=torch.int32)
        return [torch._grouped_mm(*pair, ends) for pair in ((x, w.mT), (dy, w), (dy.T, x))]

    return ours, theirs, torch.randn(m, k), torch.randn(groups, n, k), torch.randn(m, n), sizes


def dense(m, k, n):
    """The same arithmetic as `experts`, with one matrix."""
    products = lambda x, w, dy: (x @ w.T, dy @ w, dy.T @ x)
    return products, products, torch.randn(m, k), torch.randn(n, k), torch.randn(m, n)


def decoding(m, k, n, groups):
    sizes = torch.randperm(groups).lt(m).long()
    ours = lambda x, w, sizes: bl.ragged_dot(x, w.mT, sizes)
    theirs = lambda x, w, sizes: torch._grouped_mm(x, w.mT, sizes.cumsum(0, dtype=torch.int32))
    return ours, theirs, torch.randn(m, k), torch.randn(groups, n, k), sizes


CASES = {
    "top 50 of 8 x 50,257": lambda: top_k(8, 50257, 50),
    "top 2 of 4,096 x 8": lambda: top_k(4096, 8, 2),
    "top 8 of 4,096 x 128": lambda: top_k(4096, 128, 8),
    "top 2,000 of 100,000": lambda: top_k(1, 100_000, 2000),
    "sort of a million": lambda: sort(torch.randn(1_000_000)),
    "sort of a million int64": lambda: sort(torch.randint(1 << 62, (1_000_000,))),
    "sort of 1,000 x 100": lambda: sort(torch.randn(1000, 100)),
    "sort of 16,384 expert ids": lambda: sort(torch.randint(64, (16384,))),
    "isin, 100,000 in 20,000": lambda: isin(100_000, 20_000, 1_000_000),
    "isin, 100,000 in 20,000 dense": lambda: isin(100_000, 20_000, 50_000),
    "isin, 100,000 in 100": lambda: isin(100_000, 100, 50_000),
    "searchsorted, 100,000 in 20,000": lambda: searchsorted(100_000, 20_000),
    "searchsorted, 100,000 in 128": lambda: searchsorted(100_000, 128),
    "dense, 2,048 x 384 x 1,024": lambda: dense(2048, 384, 1024),
    "8 experts, 2,048 x 384 x 1,024": lambda: experts(2048, 384, 1024, 8),
    "8 skewed experts, the same": lambda: experts(2048, 384, 1024, 8, skew=2),
    "64 experts, the same": lambda: experts(2048, 384, 1024, 64),
    "decoding, 4 of 16 experts": lambda: decoding(4, 1024, 1024, 16),
}


def first_of(results):
    return results[0] if isinstance(results, tuple | list) else results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases that have one of these")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{'least ms':34}{'backlit':>9}{'PyTorch':>9}{'speed':>7}")
    for name, case in CASES.items():
        if options.words and not any(word in name for word in options.words):
            continue
        torch.manual_seed(0)
        ours, theirs, *tensors = case()
        arrays = [bl.device_put(x.numpy(), "cpu") for x in tensors]
        calls = [(bl.jit(ours, target="cpu").compile(*arrays), arrays), (theirs, tensors)]
        found, expected = (first_of(function(*arguments)) for function, arguments in calls)
        torch.testing.assert_close(torch.from_dlpack(found), expected, rtol=1e-4, atol=1e-3)
        best = [float("inf")] * 2
        for _ in range(options.runs):
            for at, (function, arguments) in enumerate(calls):
                start = clock()
                function(*arguments)
                best[at] = min(best[at], clock() - start)
        print(
            f"{name:34}{best[0] * 1e3:9.2f}{best[1] * 1e3:9.2f}{best[1] / best[0]:7.2f}", flush=True
        )


if __name__ == "__main__":
    main()
