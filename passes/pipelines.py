"""The passes by name. Each is imported on first use."""

from collections.abc import Callable
from importlib import import_module

from xdsl.passes import ModulePass


def _lazy(module: str, name: str) -> Callable[[], type[ModulePass]]:
    return lambda: getattr(import_module(module, __package__), name)


PASSES: dict[str, Callable[[], type[ModulePass]]] = {
    "import-stablehlo": _lazy(".import_stablehlo", "ImportStablehlo"),
    "plan-memory": _lazy(".plan_memory", "PlanMemory"),
    "autodiff": _lazy(".autodiff", "Autodiff"),
    "simplify": _lazy(".simplify", "Simplify"),
}
