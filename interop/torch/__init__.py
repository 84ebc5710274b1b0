"""`torch.compile(model, backend="backlit")`.

Dynamo's graph -> AOTAutograd's joint graph of core ATen ops and a few of ours (decompositions)
               -> a forward and a backward graph, by our choice of what to save (partition, cut)
               -> each for bounds on its sizes, and its absent gradients (graph, bounds, absent)
               -> compiled segments, and single ops left to PyTorch (steps, segment, updates, rules)
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ...dialects.budget import parse_size
from ...dialects.diagnostics import Error

if torch.__version__ < (2, 9):  # pyright: ignore[reportOperatorIssue]
    raise Error(f"backlit needs PyTorch 2.9 or later, but this is {torch.__version__}; upgrade it")

from torch._C._autograd import _get_sequence_nr
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from ...frontend.cpython import long_lived, on_roomy_stack
from ...runtime import progress
from . import history
from .absent import pass_absent_gradients_as_none, with_hooks
from .calls import can_update_in_place, needs_writes_in_graph, replace_calls
from .decompositions import DECOMPOSITIONS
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
    options = options or {}
    if unknown := [name for name in options if name not in ("memory_budget", "target")]:
        raise Error(f"backlit takes the options memory_budget and target, not {', '.join(unknown)}")
    constant: set[int] = set()
    if (budget := options.get("memory_budget")) is not None:
        # To compute again from a weight must not cost a copy of it.
        constant = {at for at, x in enumerate(example_inputs) if isinstance(x, torch.nn.Parameter)}
        budget = parse_size(budget)
        history.warn_of_breaks(module, options)
    settings = Settings(options.get("target"), budget, *history.traced_function(module))
    replace_calls(module)
    trace = aot_autograd(
        fw_compiler=lambda graph, _: Graph(graph, settings, "forward"),
        bw_compiler=lambda graph, _: Graph(graph, settings, "backward"),
        partition_fn=partial(partition, settings=settings, constant=constant),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=needs_writes_in_graph(module) or can_update_in_place(module),
    )
    # No graph's Python source is ever run, so PyTorch need not write and compile it.
    with progress.showing(settings.function.name), long_lived(), _use_lazy_graph_module(True):
        progress.stage("tracing in PyTorch")
        compiled = on_roomy_stack(trace, module, example_inputs)

    def run(*args: Any) -> Any:
        first_number = _get_sequence_nr()
        results = compiled(*args)
        if _get_sequence_nr() != first_number:
            pass_absent_gradients_as_none([*results, *args], first_number)
            settings.hooked |= with_hooks(args)
        return results

    return torch._dynamo.disable(run)


backend.reset = history.forget  # pyright: ignore[reportFunctionMemberAccess]
