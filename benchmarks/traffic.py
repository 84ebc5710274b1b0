"""Counts the bytes that the workloads move on a GPU. It needs no GPU, and times nothing.

The plan counts each operand of each launch once. The simulator counts the 32-byte sectors that
warps ask for, with no cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import on_backlit
import workloads
from against import check_out
from run import show

RELEASE = "38fcd32"
COOPERATIVE = "sm=90,cooperative_foreach=1"
SIMULATED = {
    "rows": workloads.find("rows"),
    "rows, odd": workloads.find("rows", "odd"),
    "lamb": replace(workloads.find("lamb"), layers=1),
    "lamb, odd": replace(workloads.find("lamb", "odd"), layers=1),
}
"""Further layers of `lamb` would repeat the first, and the simulator runs on one core."""


def simulated_bytes(workload, variant):
    step = on_backlit.build(workload, variant, "cuda-sim")
    kernels = step.function.compile(*step.arguments).profile(*step.arguments)
    return 32 * sum(x.counters[f"sectors_{way}"] for x in kernels for way in ("read", "written"))


def planned(tree, name, sm):
    """The record of `planned.py`, with the backlit that is in the folder `tree`."""
    command = [sys.executable, Path(__file__).with_name("planned.py"), name, "nn", f"--sm={sm}"]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output(command, env=environment))


def simulated_row(name, workload):
    nn, plain = (simulated_bytes(workload, variant) for variant in ("nn", "plain"))
    megabytes = (f"{count / 1e6:.1f}" for count in (workload.traffic, nn, plain))
    return [name, *megabytes, f"{plain / nn:.3f}"]


def show_simulated():
    rows = [simulated_row(name, workload) for name, workload in SIMULATED.items()]
    with mock.patch.dict(os.environ, BACKLIT_CUDA_TARGET=COOPERATIVE):
        rows.append(simulated_row(f"lamb, {COOPERATIVE}", SIMULATED["lamb"]))
    show("By the simulator", ["MB a step", "the least", "bl.nn", "plain", "plain / nn"], rows)


def show_planned(commit, names):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        trees = check_out(commit, Path(folder))
        for name in names:
            for sm in (80, 90):
                old, new = (planned(tree, name, sm) for tree in trees)
                row = [f"{name}, sm_{sm}", *(f"{x['bytes'] / 1e6:,.0f}" for x in (old, new))]
                row += [f"{new['bytes'] / old['bytes'] - 1:+.1%}"]
                rows.append(row + [f"{x['arena'] / 1e6:,.0f}" for x in (old, new)])
    header = ["MB a step", commit, "now", "change", f"arena, {commit}", "now"]
    show("By the plan, at the sizes for a GPU", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    known = workloads.SIZES["gpu"]
    parser.add_argument("names", nargs="*", default=["gpt2"], help="to plan; by default gpt2")
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--only", choices=("plan", "simulator"))
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(known)}")
    if options.only != "simulator":
        show_planned(options.against, options.names)
    if options.only != "plan":
        show_simulated()


if __name__ == "__main__":
    main()
