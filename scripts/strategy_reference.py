"""Writes docs/strategies.md from the strategies' dataclasses, and from what `schedule` picks."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

import backlit as bl
from backlit.dialects import kern
from backlit.dialects.target import HOPPER, Target
from backlit.passes.stages import lower
from backlit.passes.targets.fields import fields_of
from backlit.passes.targets.registry import backend_for
from backlit.passes.targets.strategy import Strategy

ROOT = Path(__file__).parents[1]
TARGETS = {"CPU": Target("cpu", threads=8), "CUDA": HOPPER}
TYPES = {"f32": np.float32, "bf16": bl.bfloat16, "i32": np.int32}
INTRODUCTION = """# Strategies

<!-- Written by scripts/strategy_reference.py. Edit the docstrings, not this page. -->

The `schedule` pass gives each `kern.nest` a strategy and values for its fields. To try others,
print the IR after that pass, edit it, and run it. Every field must be given, unless its meaning
says otherwise. A yes or no is 1 or 0.
The lowering checks the fields against each other and against the nest, and says what is
wrong. A field may change the order of a sum, and so its rounding. Schedules may change between
releases.

A target offers a nest to its strategies in the order of this page, and the first that takes it gets
it. The examples are for AVX2 with 8 threads, and for an H100. You can also
[add a strategy](adding-a-strategy.md).

| word | meaning |
|---|---|
| lanes | The elements of a vector. |
| task, block | What a CPU's thread, or a GPU's multiprocessor, takes at a time. |
| pass | One walk along a row. A reduction that needs another's result needs a further pass. |
| share | A part of a split reduction (`per` in the IR). A second launch adds the shares in order. |
| team | The threads of a block that work on one row. |
| epilogue | The elementwise work that is fused after a matmul. |"""


def strategies_of(target: Target) -> list[type[Strategy]]:
    backend = backend_for(target.kind)
    return [*backend.strategies, *backend.foreach]


def field_meanings(strategy: type[Strategy]) -> dict[str, str]:
    """The docstring under each field. Python keeps none of them, so they come from the source."""
    found = {}
    for owner in reversed(strategy.__mro__):
        if "__dataclass_fields__" in vars(owner):
            (definition,) = ast.parse(inspect.getsource(owner)).body
            for field, text in pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                    found[field.target.id] = " ".join(text.value.value.split())
    return found


def example_nest(strategy: type[Strategy], target: Target) -> kern.NestOp:
    """A nest of the strategy's example for which `schedule` picks it."""
    arrays, varying = [], {}
    if switch := getattr(strategy, "selected_by", None):
        target = target.with_fields({switch: 1})

    def argument(match: re.Match[str]) -> str:
        shape = ast.literal_eval(match[2].replace("<=", ""))
        if match[2].startswith("[<="):  # the first axis varies
            varying[len(arrays)] = {0: bl.Dim("t", max=shape[0])}
        arrays.append(np.zeros(shape, TYPES[match[1]]))
        return f"arguments[{len(arrays) - 1}]"

    expression = re.sub(rf"\b({'|'.join(TYPES)})(\[[\d, <=]+\])", argument, strategy.example)
    function = eval(f"lambda *arguments: {expression}", {"bl": bl})
    module = (
        bl.jit(function, target="numpy", dynamic_axes=varying or None)
        .compile(*arrays)
        .module("grad")
        .clone()
    )
    target.attach(module)
    lower(module, target.kind, "kern")
    for op in module.walk():
        if isinstance(op, kern.NestOp) and op.schedule.data.strategy == strategy.name:
            return op
    raise ValueError(f"'{strategy.name}' is not chosen for its example, {strategy.example}")


def _section(title: str, strategy: type[Strategy], target: Target) -> Iterator[str]:
    source = Path(inspect.getfile(strategy)).resolve().relative_to(ROOT.resolve())
    chosen = " ".join(inspect.getdoc(strategy.choose).split("\n\nGives")[0].split())
    meanings, nest = field_meanings(strategy), example_nest(strategy, target)
    yield f"### `{strategy.name}` on {title}"
    yield inspect.getdoc(strategy)
    yield f"**Chosen:** {chosen}"
    yield f"**Source:** `{strategy.__name__}` in [`{source}`](../{source})"
    rows = (f"| `{x.name}` | {x.allowed} | {meanings[x.name]} |" for x in fields_of(strategy))
    yield "\n".join(["| field | values | meaning |", "|---|---|---|", *rows])
    axes = ", ".join(f"{axis.name}: {axis.extent}" for axis in nest.axes.data)
    yield f"```text\n// {strategy.example}\nkern.nest ({axes}) schedule {nest.schedule.data}\n```"


def page() -> str:
    parts = [INTRODUCTION]
    for title, target in TARGETS.items():
        parts.append(f"## {title}")
        for strategy in strategies_of(target):
            parts += _section(title, strategy, target)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "strategies.md").write_text(page())
