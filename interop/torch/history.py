"""What the back end remembers between graphs, to say why it compiles and to warn only once."""

import sys
import traceback
import warnings
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext
from torch.fx import GraphModule

_WARN_AT_COMPILES = 8
_TORCH = Path(torch.__file__).parent


class Function:
    """A function that Dynamo traces, perhaps many times."""

    def __init__(self, name: str) -> None:
        self.name, self.compiles, self._has_fixed_sizes = name, 0, False

    def warn_of_fixed_sizes(self, cause: str) -> None:
        if not self._has_fixed_sizes:
            self._has_fixed_sizes = True
            warnings.warn(
                f"{cause} needs fixed sizes, so {self.name} compiles again for each new size; "
                "pad inputs to a few fixed shapes",
                RuntimeWarning,
                stacklevel=2,
            )

    def count_compile(self, reason: str) -> None:
        self.compiles += 1
        if self.compiles == _WARN_AT_COMPILES:
            warnings.warn(
                f"{self.name} has been compiled {self.compiles} times, most recently because "
                f"{reason}; pad inputs to a few fixed shapes, and pass numbers that change as "
                "tensors",
                RuntimeWarning,
                stacklevel=2,
            )


_functions: dict[int | None, Function] = {}  # by Dynamo's number for each
_warned_of_breaks: dict[int, Mapping[str, Any]] = {}


def forget() -> None:
    _functions.clear()
    _warned_of_breaks.clear()


def traced_function(module: GraphModule) -> tuple[Function, bool]:
    """The function that `module` was traced from, and whether it had been traced before."""
    codes, trace = TracingContext.get_traced_code(), CompileContext.current_compile_id()
    if not codes or trace is None:  # the back end was called by hand
        return Function(type(module).__name__), False
    # PyTorch and decorators wrap a layer in a function whose name would tell nothing.
    named = codes[0]
    if named.co_name == "wrapper" or named.co_filename.endswith("external_utils.py"):
        layers = (x for x in reversed(codes) if x.co_name == "forward")  # the outermost is last
        named = next(layers, codes[min(1, len(codes) - 1)])
    if _is_split_by_ddp(module):  # its parts come one after another, and each is a first compile
        return Function(named.co_qualname), bool(trace.frame_compile_id)
    if not trace.frame_compile_id or trace.frame_id not in _functions:
        _functions[trace.frame_id] = Function(named.co_qualname)
    function = _functions[trace.frame_id]
    return function, function.compiles > 0


def warn_of_breaks(module: GraphModule, options: Mapping[str, Any]) -> None:
    """Warns if `module` is one of several graphs. `options` stands for one `torch.compile`."""
    if id(options) in _warned_of_breaks or not (_is_split_by_ddp(module) or _is_called_by_user()):
        return
    _warned_of_breaks[id(options)] = options  # keeps the id in use
    remedy = "compile with fullgraph=True to find the breaks"
    if _is_split_by_ddp(module):
        remedy = "torch._dynamo.config.optimize_ddp = False keeps the graph whole"
    warnings.warn(
        "graph breaks cut this function into several graphs, and memory_budget holds for each "
        f"graph apart, not for their sum; {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


def _is_split_by_ddp(module: GraphModule) -> bool:
    reason = getattr(module, "compile_subgraph_reason", None)
    return reason is not None and reason.reason.startswith("DDPOptimizer")


def _is_called_by_user() -> bool:
    """Whether the user's code runs between `torch.compile`'s wrapper and the traced function.

    It does only after a graph break: without one, the wrapper calls the traced function itself.
    """
    stack = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = list(takewhile(lambda code: code.co_name != "compile_wrapper", stack))
    files = [Path(code.co_filename) for code in reversed(inside)]
    callers = takewhile(lambda file: file.name != "convert_frame.py", files)
    is_traced = any(file.name == "convert_frame.py" for file in files)
    return is_traced and any(not file.is_relative_to(_TORCH) for file in callers)
