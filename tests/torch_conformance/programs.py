"""Random small PyTorch programs with views, writes, buffers, unused results and tied weights.

A program is the text of a module's `forward`, and of a caller that runs it twice, writes to some
of what it holds, and takes the gradient of some results. Eager PyTorch accepts every program.
"""

import argparse
import contextlib
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .compare import compiler, difference
from .workers import each_in_a_process

WIDTH = 4

# {a} and {b} are tensors, {d} is an axis, {n} a small count and {c} a constant.
VIEWS = """
    {a}.transpose(0, -1); {a}[1:]; {a}[..., :{n}]; {a}[{n}]; {a}[..., ::2]; {a}.unsqueeze({d})
    {a}.view(-1); {a}.reshape(-1, 2); {a}.flatten(); {a}.diagonal(); {a}.expand(2, *{a}.shape)
    {a}.chunk(2, {d})[-1]; {a}.unbind({d})[0]; {a}.detach(); {a}.contiguous(); {a}[step % 2]
    {a}.unfold({d}, 2, 2); {a}.view_as({a}); {a}.as_strided((2, 2), (1, 2))
"""
RESULTS = """
    {a} + {b}; {a} * {b}; {a} - {c} * {b}; {a} / ({b}.abs() + 1); {a}.tanh(); {a}.sigmoid()
    ({a} * {c}).sin(); {a}.relu(); {a}.relu().sqrt(); {a}.clone(); {a}.sum({d}); {a}.softmax({d})
    {a}.mean({d}, keepdim=True); {a}.cumsum({d}); {a}.flip({d}); torch.cat([{a}, {b}], {d})
    torch.stack([{a}, {b}]); torch.where({a} > 0.3, {a}, {b}); {a} @ {b}; {a} * step; {a} + 1 / step
    self.first({a}); self.second({a}); F.linear({a}, self.first.weight.t()); self.norm({a})
    self.spectral({a}); self.first.weight[ids]; F.layer_norm({a}, {a}.shape[-1:]); {a}.round()
    {a} / (self.mean.abs() + 1).sqrt(); torch.special.erfcx({a}.tanh()); {a}.cummax({d}).values
    {a} ** 0; self.first({a}[None])
    F.scaled_dot_product_attention({a}, {b}, {b}); torch.zeros_like({a}); {a}.tanh().exp()
    checkpoint(lambda x, y: (x * y).tanh() + x, {a}, {b}, use_reentrant=False); {a} * len(x)
"""
WRITES = """
    {a}.add_({b}); {a}.mul_({c}); {a}.mul_({b}); {a}.copy_({b}); {a}.zero_(); {a}.relu_()
    {a}.tanh_(); {a}[0] = {c}; {a}[..., 1] += {b}[..., 0]; {a}.masked_fill_({b} > 0.3, {c})
    {a}.clamp_(-0.5, 0.5); {a}.add_(step); {a}.index_add_(0, ids[:1] * 0, {b}[:1])
    self.mean.lerp_({b}.detach().mean(0), 0.25); self.mean.mul_(0.5); self.count += 1
"""
VIEWS, RESULTS, WRITES = (
    [each.strip() for line in text.strip().splitlines() for each in line.split(";")]
    for text in (VIEWS, RESULTS, WRITES)
)
HELD = ["x", "y", "z", "self.mean", "self.scale", "self.first.bias"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))


@dataclass(frozen=True)
class Program:
    seed: int
    rows: tuple
    """Of the inputs, in each call."""
    layout: str
    hooks: bool
    """Whether saved tensors pass through hooks, which turns PyTorch's check for writes off."""
    lines: tuple = ()
    results: tuple = ("x * 2",)
    used: tuple = (0,)
    written: tuple = ()
    """What the caller writes between the forward and the backward pass."""
    settings: dict = field(default_factory=dict)

    @property
    def is_recorded(self):
        """Every fifth program runs without autograd, and so writes its inputs in place."""
        return self.seed % 5 != 4

    @property
    def source(self):
        lines = (*self.lines, f"return [{', '.join(self.results)}]")
        return "\n    ".join(["def forward(self, x, y, z, ids, step):", *lines])

    def __str__(self):
        return f"{self.source}\n{replace(self, lines=(), results=())!r}"

    def observe(self, compile=lambda function: function):
        names = {"__name__": __name__, "torch": torch, "F": F, "checkpoint": checkpoint}
        exec(self.source, names)
        torch.manual_seed(self.seed)
        model, forward = Model().double(), compile(names["forward"])
        seen, leaves, loss = {"result": [], "input": [], "aliasing": []}, [], 0
        for step, rows in enumerate(self.rows, 2):
            x, y, z = (torch.randn(rows, WIDTH, dtype=torch.float64) for _ in range(3))
            leaves += [x.requires_grad_(), y.requires_grad_()]
            inputs = [x, y * 1, eval(self.layout, {"z": z}), torch.randint(WIDTH, (rows,))]
            hooks = torch.autograd.graph.save_on_cpu() if self.hooks else contextlib.nullcontext()
            with hooks, torch.set_grad_enabled(self.is_recorded):
                results = forward(model, *inputs, step)
            for each in self.written:
                eval(each, {"results": results, "inputs": inputs, "model": model}).add_(1)
            loss += sum(results[at].sin().sum() for at in self.used)
            addresses = [x.untyped_storage().data_ptr() for x in (*inputs, *results) if x.numel()]
            seen["aliasing"] += map(addresses.index, addresses)
            seen["result"] += results
            seen["input"] += inputs
        if loss.requires_grad:
            loss.backward()
        gradients = [x.grad for x in (*leaves, *model.parameters())]
        return seen | {"state": [*model.parameters(), *model.buffers()], "gradient": gradients}


def _is_valid(program):
    """Hooks hide a write to a saved tensor from eager PyTorch, but the program is still wrong."""
    try:
        state = replace(program, hooks=False).observe()["state"]
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    return all(x.is_leaf for x in state)  # a buffer does not become part of autograd's graph


def generate(seed):
    rng = random.Random(seed)
    layouts = [
        "z",
        "z",
        "z.t().contiguous().t()",
        "z.repeat(1, 2)[:, ::2]",
        "z.repeat(2, 1)[len(z):]",
    ]
    rows = rng.choice([(4,), (4,), (4,), (3,), (4, 4), (4, 4), (3, 5)])
    program = Program(seed, rows, rng.choice(layouts), hooks=rng.random() < 0.3)
    names = list(HELD)

    def pick():
        return rng.choice(names[-3:] if names[len(HELD) :] and rng.random() < 0.6 else names)

    def attempt(**changes):
        nonlocal program
        is_valid = _is_valid(longer := replace(program, **changes))
        program = longer if is_valid else program
        return is_valid

    for _ in range(rng.randint(3, 14)):
        kind = rng.choices([VIEWS, RESULTS, WRITES], [3, 5, 3])[0]
        numbers = {
            "d": rng.choice([0, -1]),
            "n": rng.randint(1, 2),
            "c": rng.choice([-2, 0.5, 1.5]),
        }
        text = rng.choice(kind).format(a=pick(), b=pick(), **numbers)
        if kind is WRITES:
            text = f"with torch.no_grad(): {text}" if rng.random() < 0.3 else text
            attempt(lines=(*program.lines, text))
        else:  # for now, the loss uses every value
            name = f"v{len(names) - len(HELD)}"
            made, lines = (*names[len(HELD) :], name), (*program.lines, f"{name} = {text}")
            names += [name] * attempt(lines=lines, results=made, used=tuple(range(len(made))))
        if rng.random() < 0.02:
            attempt(lines=(*program.lines, "torch._dynamo.graph_break()"))
    results = rng.sample(program.results, min(len(program.results), rng.randint(1, 4)))
    results += [rng.choice(HELD)] * (rng.random() < 0.1)
    used = rng.sample(range(len(results)), rng.randint(1, len(results)))
    attempt(results=tuple(results), used=tuple(used))
    held = [
        "inputs[1]",
        "inputs[2]",
        "model.mean",
        *(f"results[{at}]" for at in range(len(results))),
    ]
    for each in rng.sample(held, rng.choice([0, 0, 1, 2])):
        attempt(written=(*program.written, each))
    settings = {"dynamic": rng.random() < 0.1 or None}
    return replace(
        program, settings=settings | {"memory_budget": "1MiB"} if rng.random() < 0.1 else settings
    )


def _failure(program, name, target, eager):
    try:
        observed = program.observe(compiler(name, target, [], **program.settings))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return difference(observed, eager)


def check(seed, target):
    """The verdict on a seed's program, and what went wrong."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = generate(seed)
        eager = program.observe()
        if (failure := _failure(program, "backlit", target, eager)) is None:
            return "agree", ""
        is_shared = _failure(program, "aot_eager", target, eager) is not None
    return "fail in aot_eager too" if is_shared else "differ", f"{program}\n{failure[:600]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=2)
    options, counts = parser.parse_args(), Counter()
    seeds = range(options.seed, options.seed + options.count)
    work = lambda seed: check(seed, options.target)
    for seed, result in each_in_a_process(work, seeds, options.jobs):
        verdict, text = result or ("differ", "the process died")
        counts[verdict] += 1
        if text:
            print(f"seed {seed}: {verdict}\n{text}\n", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return counts["differ"] > 0


if __name__ == "__main__":
    sys.exit(main())
