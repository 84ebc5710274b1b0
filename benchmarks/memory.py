"""Step time against working memory for the gradient of a deep GPT, in backlit and PyTorch."""

import argparse
from pathlib import Path

import charts
import workloads
from harness import Harness, check_agreement
from run import console, milliseconds, show


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budgets", nargs="*", default=["400MiB", "300MiB", "250MiB", "200MiB"])
    parser.add_argument("--sizes", default="standard", choices=workloads.SIZES.keys() - {"gpu"})
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()

    harness = Harness(options.sizes, seconds=0)  # five steps each
    runs = {
        ("PyTorch", "no checkpoints"): ("torch:eager", "deep", []),
        ("PyTorch", "every block checkpointed"): ("torch:eager", "deep, checkpoints", []),
        ("backlit", "no budget"): ("backlit:nn", "deep", []),
        **{("backlit", b): ("backlit:nn", "deep", ["--budget", b]) for b in options.budgets},
    }
    results = {}
    for label, (runner, name, flags) in runs.items():
        with console.status(", ".join(label)):
            results[label] = harness.run(runner, [name], ["--memory", *flags])[name]
    check_agreement("deep", results)
    rows = [
        [", ".join(label), f"{record['bytes'] / 2**20:.0f}", milliseconds(record["median"])]
        for label, record in results.items()
    ]
    show("Memory besides the arguments and results", ["deep", "MiB", "ms a step"], rows)
    if options.chart:
        charts.time_against_memory(options.chart, results)


if __name__ == "__main__":
    main()
