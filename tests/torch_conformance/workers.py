"""Runs jobs in child processes, so that a crash or a hang is a finding like any other."""

import gc
import logging
import multiprocessing
import signal
from multiprocessing.connection import wait

import torch

SECONDS = 1800
GROUP = 16
"""Jobs that share a process, and so PyTorch's caches."""


def each_in_a_process(function, jobs, at_once):
    """Yields each job with its result, which is None if the job killed its process."""
    torch.set_num_threads(1)
    torch._logging.set_logs(all=logging.CRITICAL)
    # Children inherit what the first compile imports, and need not search it for garbage.
    x = torch.ones(2, requires_grad=True)
    torch.compile(torch.sin, backend="backlit", options={"target": "numpy"})(x).sum().backward()
    gc.freeze()
    context, running = multiprocessing.get_context("fork"), {}
    waiting = [list(jobs[start : start + GROUP]) for start in range(0, len(jobs), GROUP)]

    def work(group, pipe):
        for job in group:
            signal.alarm(SECONDS)
            pipe.send(function(job))

    while waiting or running:
        while waiting and len(running) < at_once:
            (reader, writer), group = context.Pipe(False), waiting.pop(0)
            process = context.Process(target=work, args=(group, writer))
            process.start()
            writer.close()
            running[reader] = group, process
        for reader in wait(list(running)):
            group, process = running[reader]
            try:
                result = reader.recv()
            except EOFError:
                result = None
            yield group.pop(0), result
            if result is None or not group:
                process.join()
                del running[reader]
                waiting += [group] if group else []
