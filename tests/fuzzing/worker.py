"""Runs trials in a process of their own, so that a crash or a hang is one more fault."""

import gc
import multiprocessing
import os
import platform
from collections import Counter
from importlib import import_module

from backlit.passes.pipelines import PASSES

from . import cases

SECONDS = 600  # after which a trial counts as a hang
GROWING = "growing"  # stands for the target, if a step fails while its program is generated

# Workers are forked from a server that has imported this file, and with it the whole compiler.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])
for _load in PASSES.values():
    _load()
for _name in ("passes.remat.search", "codegen.c", "codegen.cuda", "nn"):
    import_module(f"backlit.{_name}")


def machine(number):
    """The environment of a worker. The vector width and the thread count take turns."""
    widths = (
        ["", "", " -march=haswell", " -march=x86-64"] if platform.machine() == "x86_64" else [""]
    )
    compiler = os.environ.get("CC", "cc") + widths[number % len(widths)]
    return {"CC": compiler, "OMP_NUM_THREADS": str([2, 1, 3, 64, 7][number % 5])}


def _serve(pipe, environment):
    os.environ.update(environment)
    gc.freeze()
    gc.disable()  # one collection a trial takes a tenth of the time of the automatic ones
    while True:
        work, targets = pipe.recv()
        coverage = Counter() if isinstance(work, range) else None
        try:
            trial = cases.trial_of(work) if isinstance(work, range) else work
        except Exception as error:
            pipe.send(({GROWING: cases.described(error)}, coverage))
            continue
        pipe.send((cases.faults(trial, targets, coverage), coverage))
        gc.collect()


class Worker:
    def __init__(self, environment):
        self.environment, self.process, self.coverage = environment, None, Counter()

    def faults(self, work, targets):
        """`cases.faults` of a trial, or of a range of seeds, which also adds to `coverage`."""
        if self.process is None:
            self.pipe, other = _CONTEXT.Pipe()
            self.process = _CONTEXT.Process(
                target=_serve, args=(other, self.environment), daemon=True
            )
            self.process.start()
            other.close()
        self.pipe.send((work, targets))
        try:
            if self.pipe.poll(SECONDS):
                found, reached = self.pipe.recv()
                self.coverage.update(reached)
                return found
            fault = "hang"
        except EOFError:
            self.process.join()
            fault = f"crash: exit status {self.process.exitcode}"
        self.stop()
        if len(targets) == 1:
            return {targets[0]: fault}
        alone = {t: each for target in targets for t, each in self.faults(work, [target]).items()}
        return alone or {targets[-1]: f"{fault}, which did not happen again"}

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
        self.process = None
