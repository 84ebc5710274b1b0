"""What a launcher tells a process, and how one rank's failure ends them all.

It is imported with the package, so that a rank that fails before its first exchange leaves no
other waiting for it. It must stay quick to import.
"""

from __future__ import annotations

import functools
import os
import re
import signal
import sys
import time
from types import TracebackType


def _number(*variables: str) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched_rank() -> int | None:
    return _number("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


def launched_size() -> int | None:
    return _number("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


def other_launcher() -> tuple[str, int] | None:
    """A launcher other than `mpiexec` that has started several processes, and their number."""
    # accelerate, DeepSpeed and Lightning set the same variables as torchrun.
    has_rank = _number("RANK", "LOCAL_RANK") is not None
    sizes = {"torchrun, or a launcher like it,": _number("WORLD_SIZE") if has_rank else None}
    if launched_size() is None:  # otherwise these have only started mpiexec, or speak MPI too
        sizes |= {
            "srun": _slurm_tasks(),
            "horovodrun": _number("HOROVOD_SIZE"),
            "jsrun": _number("JSM_NAMESPACE_SIZE"),
        }
    return next(((name, size) for name, size in sizes.items() if size and size > 1), None)


def _slurm_tasks() -> int | None:
    """The tasks of `srun`. A batch script has SLURM_NTASKS too, but is one process, in no step."""
    is_in_step = _number("SLURM_PROCID") or "SLURM_STEP_ID" in os.environ
    return _number("SLURM_STEP_NUM_TASKS", *(["SLURM_NTASKS"] if is_in_step else []))


def _slurm_tasks_on_this_machine() -> int:
    """Slurm lists the tasks of each node, with "2(x3),1" for 2, 2, 2 and 1."""
    if (tasks := _slurm_tasks() or 1) == 1:
        return 1
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    node = _number("SLURM_NODEID") or 0
    for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or ""):
        if (node := node - int(nodes or 1)) < 0:
            return int(count)
    return -(-tasks // (_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1))


def ranks_on_this_machine() -> int:
    """Under any launcher. Where one has started another, the one with more processes counts."""
    of_mpi = _number("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "JSM_NAMESPACE_LOCAL_SIZE")
    of_others = _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "HOROVOD_LOCAL_SIZE")
    return max(of_mpi or _slurm_tasks_on_this_machine(), of_others or 1)


def rank_on_this_machine() -> int:
    return _number("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID") or 0


def watch_if_launched() -> None:
    if (launched_size() or 1) > 1:
        end_job_on_uncaught_errors()


@functools.cache
def end_job_on_uncaught_errors() -> None:
    outer, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        outer(kind, error, trace)
        if os.getpid() == process:
            end_job()

    sys.excepthook = hook


def end_job() -> None:
    """Ends this process and every other rank."""
    rank = launched_rank()
    print(f"backlit: {'a rank' if rank is None else f'rank {rank}'} failed", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # lets mpiexec pass on what was printed
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.COMM_WORLD.Abort(1)
        os._exit(1)  # some libraries return from the abort
    os.kill(os.getpid(), signal.SIGKILL)  # before MPI starts, mpiexec notices only a signal
