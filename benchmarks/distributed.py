"""Times a data-parallel `gpt` step beside PyTorch's DistributedDataParallel on gloo.

    python benchmarks/distributed.py --ranks 2
    python benchmarks/distributed.py --ranks 4 --sharding

Each rank has one thread and an equal part of the batch. The wire is float32. With --sharding, a GPT
of 105M weights and 256 tokens a rank is trained whole and sharded, beside PyTorch's FSDP. The
growth is that of rank 0's peak resident memory, from just before the weights are made.
"""

import argparse
import dataclasses
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import workloads
from harness import KEEP_PAGES

RUNNERS = ("backlit:nn", "backlit:plain", "torch:eager", "torch:compile")
SHARDING_RUNNERS = ("backlit:nn", "backlit:sharded", "backlit:budget", "torch:fsdp")
BUDGET_SHARE = 0.7
"""The budget of the runner `backlit:budget`, as a share of the bytes of the weights."""


class LeafByLeaf(workloads.Random):
    """Passes each weight through `place` as soon as it is made, so that no rank holds them all."""

    def __init__(self, place):
        self.whole, self.place, self.nbytes = workloads.Random(), place, 0
        self.generator = self.whole.generator

    def placed(self, weight):
        self.nbytes += weight.nbytes
        return self.place(weight)

    def normal(self, *shape, scale=1.0):
        return self.placed(self.whole.normal(*shape, scale=scale))

    def norm(self, width):
        return tuple(map(self.placed, self.whole.norm(width)))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def backlit_step(workload, variant, rank, size, folder):
    from on_backlit import Layers
    from plain import PlainLayers

    import backlit as bl

    nn = (PlainLayers if variant == "plain" else Layers)(bl, bl.scan, bl.checkpoint)
    optimizer = bl.optim.AdamW(**workloads.ADAMW)
    is_sharded = variant in ("sharded", "budget")
    random = LeafByLeaf(bl.shard if is_sharded else lambda x: bl.device_put(x, "cpu"))
    bl.world()
    before = peak_bytes()
    params, inputs = workload.data(random)
    inputs = bl.device_put([x[rank::size] for x in inputs], "cpu")
    own, held = share(workload, size), [params, optimizer.init(params)]
    budget = int(BUDGET_SHARE * random.nbytes) if variant == "budget" else None
    same = lambda tree: tree
    gather, mean = (bl.unshard, same) if is_sharded else (same, bl.all_reduce)

    @bl.jit(target="cpu", donate_argnums=(0, 1), memory_budget=budget)
    def train(params, state, inputs):
        value, grads = bl.value_and_grad(lambda p: own.loss(nn, gather(p), *inputs))(params)
        return *optimizer.update(params, mean(grads), state), value

    def step():
        *held[:], value = train(*held, inputs)
        return float(value)

    return step, before


def torch_step(workload, variant, rank, size, folder):
    import on_torch
    import optree
    import torch

    store = f"file://{folder}/store-{os.getppid()}"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    before = peak_bytes()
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

    if variant == "fsdp":
        model = fully_sharded(own, nn, params, size)
        del params, leaves[:]
    else:
        model = torch.compile(Model()) if variant == "compile" else Model()
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = on_torch.adamw(model.parameters())

    def step():
        optimizer.zero_grad()
        value = model(*inputs)
        value.backward()
        optimizer.step()
        return value.item()

    return step, before


def fully_sharded(workload, nn, params, size):
    """FSDP2, with a unit for each block. It keeps the gathered weights, which is its fastest."""
    import optree
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Unit(torch.nn.Module):
        def __init__(self, tree, fn, inner=()):
            super().__init__()
            leaves, self.structure = optree.tree_flatten(tree)
            self.leaves, self.inner = torch.nn.ParameterList(leaves), torch.nn.ModuleList(inner)
            self.fn = fn
            fully_shard(self, mesh=mesh, reshard_after_forward=False)

        def forward(self, *inputs):
            return self.fn(self.structure.unflatten(list(self.leaves)), *inputs)

    class OfUnits(workloads.Gpt):
        def block(self, nn, unit, x):
            return unit(x)

    mesh, outer = init_device_mesh("cpu", (size,)), OfUnits(**dataclasses.asdict(workload))
    blocks = [Unit(p, lambda p, x: workload.block(nn, p, x)) for p in params.pop("blocks")]
    return Unit(params, lambda p, *inputs: outer.loss(nn, p | {"blocks": blocks}, *inputs), blocks)


def share(workload, size):
    if workload.batch % size:
        sys.exit(f"a batch of {workload.batch} cannot be split among {size} ranks")
    return dataclasses.replace(workload, batch=workload.batch // size)


def run_rank(options):
    library, variant = options.rank_of.split(":")
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    build = backlit_step if library == "backlit" else torch_step
    workload = workloads.find("gpt", options.sizes)
    if options.sharding:
        workload = workloads.Gpt(options.ranks, 256, options.width, 16, 8, 4096, trains=True)
    step, before = build(workload, variant, rank, options.ranks, options.folder)
    loss, times = [step() for _ in range(3)][-1], []  # the third has been through two exchanges
    for _ in range(options.steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        growth = peak_bytes() - before
        print(json.dumps({"loss": loss, "median": statistics.median(times), "growth": growth}))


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
    parser.add_argument("--runners", nargs="+", choices=sorted({*RUNNERS, *SHARDING_RUNNERS}))
    parser.add_argument("--sharding", action="store_true", help="compare sharded training")
    parser.add_argument("--width", type=int, default=1024, help="of the GPT of --sharding")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        return run_rank(options)

    losses = []
    print(f"{'':16}{'ms a step':>10}{'growth, MiB':>13}{'third loss':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for runner in options.runners or (SHARDING_RUNNERS if options.sharding else RUNNERS):
            tries = [{}] if runner.startswith("backlit") else [{}, KEEP_PAGES]
            records = (launch(runner, options, folder, settings) for settings in tries)
            best = min(records, key=lambda record: record["median"])
            figures = f"{best['median'] * 1e3:10.1f}{best['growth'] >> 20:13}{best['loss']:12.5f}"
            print(f"{runner:16}{figures}", flush=True)
            losses.append(best["loss"])
    if max(losses) - min(losses) > 1e-3:
        sys.exit("the losses differ, so the times are not of the same work")


if __name__ == "__main__":
    main()
