"""One library's process for `models.py`. It answers each line of input with a line of JSON.

A model's name builds, compiles and checks it. A number times it for that many seconds. "kernels"
profiles it.
"""

import json
import math
import sys
import time
import warnings
from collections import defaultdict
from unittest import mock

import models_zoo
import torch
from torch.utils.flop_counter import FlopCounterMode

AGREES = 1e-3
"""The error of a gradient, relative to its norm, below which it needs no closer look."""
WORSE = 10
"""Past that, it may be this many times as far from the f64 gradient as eager's is."""
PROFILED_STEPS = 3


def gradients(model, loss):
    model.zero_grad()
    loss().backward()
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]


def error_of(found, expected):
    """The worst of any parameter. One whose gradient is all rounding counts against the others."""
    norms = [float(x.norm()) for x in expected]
    least = 1e-2 * math.hypot(*norms) / math.sqrt(len(norms))
    errors = [(a - b).norm() / max(n, least) for a, b, n in zip(found, expected, norms)]
    return float(torch.stack(errors).max())


def exact_gradients(name):
    model, loss = models_zoo.build(name)
    widened = lambda x: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
    model.register_forward_pre_hook(
        lambda _, args, options: (args, {key: widened(x) for key, x in options.items()}),
        with_kwargs=True,
    )
    return gradients(model.double(), loss)


def attention_flops(q, k, v, dropout=0.0, is_causal=False, **_):
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1]) // (2 if is_causal else 1)


def attention_backward_flops(grad, q, k, v, out, logsumexp, dropout, is_causal, **_):
    return 2 * attention_flops(q, k, v, dropout, is_causal)


def convolution_backward_flops(grad, x, weight, *options, **_):
    """PyTorch's own count ignores groups."""
    transposed, wanted = options[4], options[7]
    return 2 * math.prod(x if transposed else grad) * math.prod(weight[1:]) * sum(wanted[:2])


def grouped_flops(a, b, *_, **__):
    return 2 * math.prod(a) * b[-1]


def flops_of(model, loss):
    """Of the matrix products, convolutions and attention in one eager step."""
    aten = torch.ops.aten
    counts = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention_flops,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward_flops,
        aten.convolution_backward: convolution_backward_flops,
        aten._grouped_mm: grouped_flops,
    }
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        gradients(model, loss)
    return counter.get_total_flops()


class Run:
    """One model in one library."""

    def __init__(self, name, library, clock):
        torch.compiler.reset()
        self.name, self.library, self.clock = name, library, clock
        self.model, self.loss = models_zoo.build(name)

    def step(self):
        self.model.zero_grad()
        start = self.clock()
        self.loss().backward()
        return self.clock() - start

    def prepare(self):
        if self.library == "eager":
            return {"first": self.step(), "flops": flops_of(self.model, self.loss)}
        expected, backend = gradients(self.model, self.loss), self.library
        if backend == "backlit":
            from backlit.interop.torch import backend
        self.loss = torch.compile(self.loss, backend=backend)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start = time.perf_counter()  # compilers run in other processes, so not the CPU time
            found = gradients(self.model, self.loss)
            first = time.perf_counter() - start
        error, allowed = error_of(found, expected), AGREES
        if not error <= allowed:  # batch norm and ReLU magnify rounding, eager's too
            exact = exact_gradients(self.name)
            error, allowed = error_of(found, exact), max(AGREES, WORSE * error_of(expected, exact))
        messages = {str(each.message) for each in caught}
        fallbacks = sorted(x for x in messages if x.startswith("backlit") and "in PyTorch" in x)
        return {"first": first, "error": error, "agrees": error <= allowed, "fallbacks": fallbacks}

    def times(self, seconds):
        self.step()  # the others' turns have emptied the caches
        times = [self.step()]
        while sum(times) < seconds:
            times.append(self.step())
        return {"times": times}

    def kernels(self):
        """Each kernel's least time in a few steps, slowest first."""
        from backlit.runtime.cpu.executor import CpuExecutor
        from backlit.runtime.profile import spell_lines

        run, steps, calls = CpuExecutor.run, [], defaultdict(int)

        def profiled(executor, operands, seconds=None):
            if seconds is not None:
                return run(executor, operands, seconds)
            calls[executor] += 1
            for name, figures in executor.profile(operands).items():
                steps[-1][executor, name] += figures["seconds"]

        with mock.patch.object(CpuExecutor, "run", profiled):
            for _ in range(PROFILED_STEPS):
                steps.append(defaultdict(float))
                self.step()
        rows = []
        for executor, count in calls.items():
            for name, launches in executor._plan.launch_counts().items():
                kernel = executor._plan.kernels[name]
                launches *= count // PROFILED_STEPS
                row = {"name": name, "launches": launches, "source": spell_lines(kernel.locations)}
                row |= {"flops": kernel.flops * launches, "bytes": kernel.nbytes * launches}
                rows.append(row | {"seconds": min(step[executor, name] for step in steps)})
        return {"kernels": sorted(rows, key=lambda row: -row["seconds"])}


def main(library, clock):
    for line in sys.stdin:
        match request := json.loads(line):
            case "kernels":
                answer = run.kernels()  # noqa: F821
            case str():
                run = Run(request, library, getattr(time, clock))
                answer = run.prepare()
            case _:
                answer = run.times(request)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
