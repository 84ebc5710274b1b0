"""The long run of random programs: `python -m fuzzing --help`, with tests/ on the path."""

import argparse
import json
import multiprocessing
import os
import platform
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from backlit.dialects import ten

from . import cases

SECONDS = 600  # after which a trial counts as a hang
TRIALS_A_MACHINE = 10


def machine(number):
    """The environment of a worker. The vector width and the thread count take turns."""
    widths = (
        ["", "", " -march=haswell", " -march=x86-64"] if platform.machine() == "x86_64" else [""]
    )
    compiler = os.environ.get("CC", "cc") + widths[number % len(widths)]
    return {"CC": compiler, "OMP_NUM_THREADS": str([2, 1, 3, 64, 7][number % 5])}


def serve(pipe, environment):
    os.environ.update(environment)
    while True:
        trial, targets, counted = pipe.recv()
        coverage = Counter() if counted else None
        pipe.send((cases.faults(trial, targets, coverage), coverage))


class Worker:
    """A process that runs trials, so that a crash or a hang is one more fault."""

    def __init__(self, environment):
        self.environment, self.process = environment, None

    def faults(self, trial, targets, coverage=None):
        if self.process is None:
            context = multiprocessing.get_context("fork")
            self.pipe, other = context.Pipe()
            self.process = context.Process(
                target=serve, args=(other, self.environment), daemon=True
            )
            self.process.start()
            other.close()
        self.pipe.send((trial, targets, coverage is not None))
        try:
            if self.pipe.poll(SECONDS):
                found, reached = self.pipe.recv()
                if coverage is not None:
                    coverage.update(reached)
                return found
            fault = "hang"
        except EOFError:
            self.process.join()
            fault = f"crash: exit status {self.process.exitcode}"
        self.stop()
        if len(targets) == 1:
            return {targets[0]: fault}
        return {t: fault for target in targets for t, fault in self.faults(trial, [target]).items()}

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
        self.process = None


def report(state):
    coverage = state["coverage"]
    missed = sorted(op.name for op in ten.Ten.operations if op.name not in coverage)
    schedules = ", ".join(f"{name} {n}" for name, n in sorted(coverage.items()) if " " in name)
    print(f"{state['programs']} programs, {len(state['failed'])} failed trials;", end=" ")
    print(f"the last {state['streak']} in a row agree; the next seed is {state['next']}")
    print(f"schedules reached: {schedules}\nops not reached: {', '.join(missed) or 'none'}")


def main():
    parser = argparse.ArgumentParser(prog="fuzzing", description="Runs random programs.")
    parser.add_argument("--programs", type=int, default=5000, help="how many to run")
    parser.add_argument(
        "--seed", type=int, help="the first; by default, where the last run stopped"
    )
    parser.add_argument("--targets", default="numpy,cpu,cuda-sim")
    parser.add_argument("--together", type=int, default=4, help="programs to a compile")
    parser.add_argument(
        "--shrinks", type=int, default=80, help="the most tries to shrink a failure"
    )
    parser.add_argument(
        "--folder", type=Path, default=Path("build/fuzz"), help="state and failures"
    )
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.folder / "state.json"
    state = {"next": 1, "programs": 0, "streak": 0, "failed": [], "coverage": {}}
    state |= json.loads(path.read_text()) if path.exists() else {}
    state["coverage"] = Counter(state["coverage"])
    first, known = options.seed or state["next"], len(state["failed"])
    worker, symptoms = Worker({}), set()
    for start in range(first, first + options.programs, options.together):
        environment = machine(start // (options.together * TRIALS_A_MACHINE))
        if environment != worker.environment:
            worker.stop()
            worker = Worker(environment)
        trial = cases.trial_of(range(start, start + options.together))
        found = worker.faults(trial, options.targets.split(","), state["coverage"])
        state["failed"] += [start] * bool(found)
        for target, fault in found.items():
            symptom = re.sub(r"\w*\d\w*|<.*", "", fault.splitlines()[0])[:120]
            if symptom in symptoms:
                continue
            if not fault.startswith(("wrong", "crash", "hang")):  # these have many causes
                symptoms.add(symptom)
            check = lambda each, t=target, worker=worker: worker.faults(each, [t]).get(t)
            small, fault = cases.shrink(trial, fault, check, options.shrinks)
            stem = options.folder / f"{small.cases[0].seed}-{target}"
            cases.save(small, target, f"{fault}\nwith {environment}", stem)
            print(f"{stem}.mlir (on {', '.join(found)}): {fault.splitlines()[0][:200]}", flush=True)
            break
        state["next"] = start + options.together
        state["programs"] += options.together
        state["streak"] = 0 if found else state["streak"] + options.together
        path.write_text(json.dumps(state))
    worker.stop()
    report(state)
    return len(state["failed"]) > known


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BACKLIT_CACHE_DIR"] = cache
        sys.exit(main())
