"""Times the workloads in this checkout and in another commit, which take short turns."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

from harness import TURNS, Harness, check_agreement, turn
from run import OURS, milliseconds, show

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ("mlp", "gpt", "lstm", "gru", "rows", "lamb")


def check_out(commit, folder):
    """Two folders for `PYTHONPATH`: one with the commit as `backlit`, one with this checkout."""
    old, new = folder / "old", folder / "new"
    (old / "backlit").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=PIPE)
    if archive.returncode:
        sys.exit(f"git knows no commit {commit}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=old / "backlit", check=True)
    new.mkdir()
    (new / "backlit").symlink_to(ROOT)
    # Neither should spend its first call on compiling Python.
    subprocess.run([sys.executable, "-m", "compileall", "-q", "-x", r"/\.", old, ROOT], check=True)
    return old, new


def compare(harness, runner, name, trees):
    """A record for each tree. Each starts with an empty compile cache."""
    with ExitStack() as stack:
        workers = []
        for tree in trees:
            cache, path = stack.enter_context(tempfile.TemporaryDirectory()), {"PYTHONPATH": tree}
            process = harness.start(runner, [name, f"--turns={TURNS}"], cache, path, stdin=PIPE)
            workers.append(stack.enter_context(process))
            stack.callback(process.kill)
        for _ in range(1 + TURNS):
            records = [turn(runner, process) for process in workers]
    check_agreement(name, dict(zip(trees, records)))
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=WORKLOADS, metavar="workload")
    parser.add_argument("--rounds", type=int, default=2, help="of which the median counts")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        trees = check_out(options.commit, Path(folder))
        for name in options.names:
            for runner in OURS:
                steps = ((1, -1)[number % 2] for number in range(options.rounds))  # who goes first
                rounds = [compare(Harness(), runner, name, trees[::by])[::by] for by in steps]
                row = [f"{name}, {runner.partition(':')[2]}"]
                for key in ("median", "first"):
                    old, new = (statistics.median(x[key] for x in side) for side in zip(*rounds))
                    row += [milliseconds(old), milliseconds(new), f"{new / old:.2f}"]
                rows.append(row)
    header = ["ms", "a step, then", "now", "ratio", "first call, then", "now", "ratio"]
    show(f"Against {options.commit}", header, rows)


if __name__ == "__main__":
    main()
