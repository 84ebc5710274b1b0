"""Times a data-parallel `gpt` step beside PyTorch's DistributedDataParallel on gloo.

    python benchmarks/distributed.py --ranks 2

Each rank has one thread and an equal part of the batch. The wire is float32.
"""

import argparse
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import workloads
from harness import KEEP_PAGES

RUNNERS = ("backlit:nn", "backlit:plain", "torch:eager", "torch:compile")


def backlit_step(workload, variant, rank, size, folder):
    from on_backlit import Layers
    from plain import PlainLayers

    import backlit as bl

    nn = (PlainLayers if variant == "plain" else Layers)(bl, bl.scan, bl.checkpoint)
    optimizer = bl.optim.AdamW(**workloads.ADAMW)
    params, inputs = workload.data()
    inputs = bl.device_put([x[rank::size] for x in inputs], "cpu")
    own, held = share(workload, size), bl.device_put([params, optimizer.init(params)], "cpu")

    @bl.jit(target="cpu", donate_argnums=(0, 1))
    def train(params, state, inputs):
        value, grads = bl.value_and_grad(lambda p: own.loss(nn, p, *inputs))(params)
        return *optimizer.update(params, bl.all_reduce(grads), state), value

    def step():
        *held[:], value = train(*held, inputs)
        return float(value)

    return step


def torch_step(workload, variant, rank, size, folder):
    import on_torch
    import optree
    import torch

    store = f"file://{folder}/store-{os.getppid()}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    params, inputs = on_torch.to_tensors(workload.data(), "cpu")
    inputs = [x[rank::size].contiguous() for x in inputs]
    leaves, structure = optree.tree_flatten(params)
    own, nn = share(workload, size), on_torch.Layers()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.leaves = torch.nn.ParameterList(leaves)

        def forward(self, *inputs):
            return own.loss(nn, structure.unflatten(list(self.leaves)), *inputs)

    model = Model()
    if variant == "compile":
        model = torch.compile(model)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = on_torch.adamw(model.parameters())

    def step():
        optimizer.zero_grad()
        value = model(*inputs)
        value.backward()
        optimizer.step()
        return value.item()

    return step


def share(workload, size):
    if workload.batch % size:
        sys.exit(f"a batch of {workload.batch} cannot be split among {size} ranks")
    return dataclasses.replace(workload, batch=workload.batch // size)


def run_rank(options):
    library, variant = options.rank_of.split(":")
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    build = backlit_step if library == "backlit" else torch_step
    step = build(workloads.find("gpt", options.sizes), variant, rank, options.ranks, options.folder)
    loss, times = [step() for _ in range(3)][-1], []  # the third has been through two exchanges
    for _ in range(options.steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(json.dumps({"loss": loss, "median": statistics.median(times)}))


def launch(runner, options, folder, settings):
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or "mpiexec"
    command = [mpiexec, "-n", str(options.ranks), sys.executable, __file__, *sys.argv[1:]]
    command += ["--rank-of", runner, "--folder", folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | settings
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{runner} failed:\n{done.stderr[-3000:]}")
    return next(json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15, help="to take the median of")
    parser.add_argument("--sizes", default="standard", choices=workloads.SIZES)
    parser.add_argument("--runners", nargs="+", default=RUNNERS, choices=RUNNERS)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        return run_rank(options)

    losses = []
    print(f"{'':14}{'ms a step':>10}{'third loss':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for runner in options.runners:
            tries = [{}] if runner.startswith("backlit") else [{}, KEEP_PAGES]
            records = (launch(runner, options, folder, settings) for settings in tries)
            best = min(records, key=lambda record: record["median"])
            print(f"{runner:14}{best['median'] * 1e3:10.1f}{best['loss']:12.5f}", flush=True)
            losses.append(best["loss"])
    if max(losses) - min(losses) > 1e-3:
        sys.exit("the losses differ, so the times are not of the same work")


if __name__ == "__main__":
    main()
