"""The pass `import-stablehlo`. Its rules load only for a module that has StableHLO in it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from .prefixes import PREFIXES


@dataclass(frozen=True)
class ImportStablehlo(ModulePass):
    """Translates StableHLO and CHLO into `ten`, and inlines the functions that hold them.

    All ops and types that have no translation are named, with their lines, in one error.
    """

    name = "import-stablehlo"
    dynamic_axes: str = ""
    """Bounds for dynamic shapes, as in "b <= 8; 2 <= t <= 128; 0: b, t + 1"."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(each.name.startswith(PREFIXES) for each in op.walk()):
            from .module import import_module

            import_module(op, self.dynamic_axes)
