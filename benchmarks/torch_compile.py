"""Times a training step of unmodified `transformers` models: eager, Inductor, and backlit.

A step is the forward and the backward pass, with dropout on, and with random weights of the
public checkpoints' shapes. Its activation memory is the growth of the process's peak resident
memory, less the gradients. Each figure comes from a process of its own.
"""

import argparse
import ctypes
import gc
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness import KEEP_PAGES, THREADS, fair_environment
from run import show

MODELS = ("distilgpt2", "resnet18")
# Tensors go back to the system as soon as they are freed, so resident memory is what is live.
EXACT_PAGES = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def build(name):
    """The model, and its loss as a function of nothing."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "distilgpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        model.loss_type = "ForCausalLM"
        tokens = torch.randint(50257, (4, 256))
        return model, lambda: model(tokens, labels=tokens, use_cache=False).loss
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return model, lambda: torch.nn.functional.cross_entropy(model(images).logits, labels)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def activation_bytes(model, step):
    from backlit.runtime.cpu import memory
    from backlit.runtime.targets import open_device

    model.zero_grad()
    gc.collect()
    device = open_device("cpu")  # what backlit keeps for reuse must count too
    device._recycler.trim()
    while device.arenas.idle:
        memory.release(*device.arenas.idle.pop())
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before = resident("VmRSS")
    step()
    return resident("VmHWM") - before - sum(p.grad.nbytes for p in model.parameters())


def work(name, backend, budget, steps):
    import torch

    model, loss = build(name)
    if backend == "backlit":
        from backlit.interop.torch import backend as ours

        loss = torch.compile(loss, backend=ours, options={"memory_budget": budget})
    elif backend == "inductor":
        loss = torch.compile(loss)

    def step():
        model.zero_grad()
        start = time.perf_counter()
        (value := loss()).backward()
        return time.perf_counter() - start, value.item()

    first, value = step()
    if not steps:
        return {"loss": value, "bytes": activation_bytes(model, step)}
    step()
    return {
        "loss": value,
        "first": first,
        "median": statistics.median(step()[0] for _ in range(steps)),
    }


def in_process(settings, *arguments):
    command = [sys.executable, __file__, "--work", json.dumps(arguments)]
    done = subprocess.run(command, env=fair_environment(settings), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, help="by default, both")
    parser.add_argument("--budget", default="320MiB", help="for distilgpt2 (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=5, help="to time (default: %(default)s)")
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return print(json.dumps(work(*options.work)))
    for name in [options.model] if options.model else MODELS:
        runs = [("eager", None), ("inductor", None), ("backlit", None)]
        runs += [("backlit", options.budget)] * (name == "distilgpt2")
        rows, eager = [], None
        for backend, budget in runs:
            # A peer runs with and without page faults, and its better time counts.
            settings = [{}] if backend == "backlit" else [{}, KEEP_PAGES]
            timings = [in_process(each, name, backend, budget, options.steps) for each in settings]
            record = in_process(EXACT_PAGES, name, backend, budget, 0)
            record["median"] = min(each["median"] for each in timings)
            eager = eager or record
            if abs(record["loss"] / eager["loss"] - 1) > 0.01:  # the dropout masks differ
                sys.exit(f"{backend} gives the loss {record['loss']}, and eager {eager['loss']}")
            speed = f"{1e3 * record['median']:.0f}", f"{eager['median'] / record['median']:.2f}"
            size = f"{record['bytes'] / 2**20:.0f}", f"{record['bytes'] / eager['bytes']:.0%}"
            rows.append([f"{backend} {budget or ''}", *speed, *size, f"{timings[0]['first']:.1f}"])
        header = ["", "ms a step", "times eager", "activation MiB", "of eager", "first call, s"]
        show(f"{name}, {THREADS} threads", header, rows)


if __name__ == "__main__":
    main()
