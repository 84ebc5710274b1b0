"""What `mpiexec` tells a process, and how one rank's failure ends them all.

It is imported with the package, so that a rank that fails before its first exchange leaves no
other waiting for it. It must stay quick to import.
"""

from __future__ import annotations

import functools
import os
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


def ranks_on_this_machine() -> int:
    return _number("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1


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
