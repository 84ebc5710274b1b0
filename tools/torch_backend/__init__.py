"""`torch.compile(model, backend="backlit")`.

Dynamo's graph -> AOTAutograd's joint graph of core ATen ops, with attention whole (composites)
               -> a forward and a backward graph, by our choice of what to save (partition)
               -> compiled segments, and single ops left to PyTorch (graph, rules)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from ...dialects.budget import parse_size
from ...dialects.diagnostics import Error
from .composites import DECOMPOSITIONS, keep_attention_whole
from .graph import Graph, Settings
from .partition import partition


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The options are `memory_budget` and `target`. Inductor's modes change nothing here."""
    options = dict(options or {})
    budget, target = options.pop("memory_budget", None), options.pop("target", None)
    if options:
        raise Error(f"backlit takes the options memory_budget and target, not {', '.join(options)}")
    settings = Settings(target, None if budget is None else parse_size(budget))
    if budget is not None:  # what is saved depends on the sizes, so each gets a guard
        for size in example_inputs:
            if isinstance(size, torch.SymInt):
                int(size)
    keep_attention_whole(module)
    compiler = lambda graph, _: Graph(graph, settings)
    compiled = aot_autograd(
        fw_compiler=compiler,
        partition_fn=partial(partition, settings=settings),
        decompositions=DECOMPOSITIONS,
    )(module, example_inputs)

    def run(*args: Any) -> Any:
        results = compiled(*args)
        _leave_unused_gradients_out(args, results)
        return results

    return run


def _leave_unused_gradients_out(args: Sequence[Any], results: Sequence[Any]) -> None:
    """For a result that the loss ignores, such as the logits, autograd would fill a tensor with
    zeros. Asked not to, it passes None, and the backward graph is compiled without that input."""
    older = [getattr(each, "grad_fn", None) for each in args]
    for result in results:
        node = getattr(result, "grad_fn", None)
        if type(node).__name__ == "CompiledFunctionBackward" and node not in older:
            node.set_materialize_grads(False)  # pyright: ignore[reportOptionalMemberAccess]
