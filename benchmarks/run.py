"""Times each workload in backlit, PyTorch, torch.compile and JAX, beside the machine's limits."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

import charts
import machine
import workloads
from harness import THREADS, Harness, check_agreement
from rich import box
from rich.console import Console
from rich.table import Table

PEERS = {"torch:eager": "PyTorch", "torch:compile": "torch.compile", "jax:plain": "JAX"}
OURS = {"backlit:nn": "backlit, nn", "backlit:plain": "backlit, plain"}
MULTIPLIERS = ["torch:eager", "jax:plain", "backlit:nn"]

console = Console(width=None if sys.stdout.isatty() else 160)


def show(title, header, rows):
    table = Table(title=title, box=box.MARKDOWN, title_justify="left")
    for position, name in enumerate(header):
        table.add_column(name, justify="right" if position else "left")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def milliseconds(seconds):
    return f"{1e3 * seconds:.{0 if seconds > 0.1 else 1 if seconds > 0.01 else 2}f}"


def best_peer(records):
    return min(record["median"] for runner, record in records.items() if runner in PEERS)


def time_workload(harness, name, workload, in_turns):
    runners = [*PEERS, *OURS] + ["jax:nn"] * isinstance(workload, workloads.Gpt)
    with console.status(name):
        if in_turns:
            records = dict(harness.in_turns(runners, [name]))[name]
        else:
            records = {runner: harness.run(runner, [name])[name] for runner in runners}
    check_agreement(name, records, workload.tolerance)
    if "jax:nn" in records:
        both = records.pop("jax:nn"), records["jax:plain"]
        records["jax:plain"] = min(both, key=lambda record: record["median"])
    return records


def show_steps(results, limits, harness):
    rows = []
    for name, records in results.items():
        floor = limits.floor(workloads.find(name, harness.sizes))
        best, ours = best_peer(records), [records[runner]["median"] for runner in OURS]
        row = [name, *(milliseconds(records[runner]["median"]) for runner in PEERS | OURS)]
        row += [" / ".join(f"{best / time:.2f}" for time in ours), milliseconds(floor)]
        row += [" / ".join(f"{floor / time:.0%}" for time in ours)]
        rows.append(row)
    header = ["ms a step", *(PEERS | OURS).values(), "times the best peer", "floor", "of the limit"]
    show(str(limits), header, rows)


def show_first_calls(results):
    firsts = [(runner, "first") for runner in ("torch:compile", "jax:plain", *OURS)]
    rows = [
        [name, *(f"{records[r][key]:.2f}" for r, key in [*firsts, ("backlit:nn", "warm_first")])]
        for name, records in results.items()
    ]
    header = ["seconds", "torch.compile", "JAX", *OURS.values(), "backlit, warm cache"]
    show("The first call, with an empty cache", header, rows)


def time_products(harness):
    """torch.compile calls the same library as PyTorch for a lone product, so it is left out."""
    with console.status("matrix products"):
        for name, records in harness.in_turns(MULTIPLIERS, [*workloads.SQUARES, *workloads.SWEEP]):
            check_agreement(name, records)
            yield name, records


def show_products(results, limits):
    rows = []
    for name, records in results.items():
        p = workloads.find(name)
        rates = [p.flops / records[runner]["median"] for runner in MULTIPLIERS]
        shape = " x ".join(map(str, (*p.batch, p.m, p.n, p.k))) + f" {p.layout}"
        ratios = f"{rates[-1] / max(rates[:-1]):.2f}", f"{rates[-1] / limits.flops:.0%}"
        rows.append([name, shape, *(f"{rate / 1e9:.0f}" for rate in rates), *ratios])
    header = ["GFLOP/s", "m x n x k", "PyTorch", "JAX", "backlit", "times the best peer", "of peak"]
    show(str(limits), header, rows)


def measure_gpu():
    import torch

    import backlit as bl

    try:
        bl.device_put(0.0, "cuda")
    except bl.Error as failure:
        sys.exit(f"The GPU benchmarks need a GPU: {failure}")
    if not torch.cuda.is_available():
        sys.exit(
            "The GPU benchmarks need the CUDA builds of PyTorch and JAX: pip install 'jax[cuda13]'"
        )
    return machine.gpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help="by default, all")
    parser.add_argument("--sizes", default="standard", choices=workloads.SIZES)
    parser.add_argument("--matmul", action="store_true", help="time matrix products instead")
    parser.add_argument(
        "--turns", action="store_true", help="let the libraries take short turns (needs 16 GB)"
    )
    parser.add_argument("--seconds", type=float, help="to time each workload for")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every measurement")
    options = parser.parse_args()
    known = workloads.SIZES[options.sizes]
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(known)}")
    for package in ("torch", "jax", *(["matplotlib"] if options.chart else [])):
        if importlib.util.find_spec(package) is None:
            sys.exit(f"The benchmarks need {package}: pip install -e '.[dev,bench]'")

    device = "cuda" if options.sizes == "gpu" else "cpu"
    limits = measure_gpu() if device == "cuda" else machine.cpu(THREADS)
    seconds = options.seconds or (0.3 if options.matmul else 0.5 if device == "cuda" else 2)
    harness = Harness(options.sizes, device, seconds)
    if options.matmul:
        timings = time_products(harness)
    else:
        names = options.names or [name for name in known if device == "cpu" or name != "lnlstm"]
        timings = (
            (each, time_workload(harness, each, known[each], options.turns)) for each in names
        )
    results = {}
    for name, records in timings:
        results[name] = records
        if device == "cpu":  # other work on the machine may have held the earlier measurements down
            limits = machine.Machine(*map(max, limits, machine.cpu(THREADS)))
    if options.matmul:
        show_products(results, limits)
    else:
        show_steps(results, limits, harness)
        if not options.turns:
            show_first_calls(results)
        if options.chart:
            charts.speeds(options.chart, results, PEERS, OURS, limits.name)
    if options.json:
        options.json.write_text(json.dumps({"machine": limits._asdict(), "results": results}))


if __name__ == "__main__":
    main()
