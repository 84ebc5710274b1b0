"""StableHLO, as JAX exports it.

text -> ops that are known by name alone (stablehlo)
     -> `ten`, by the pass `import-stablehlo` (import_pass, module, importer, rules)

Where shapes are dynamic, the arguments get bounded sizes (dynamic_axes), and the arithmetic on
shapes is evaluated to sizes (known).

`import backlit` registers the format, so the rest of this folder loads only when it is needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...dialects.foreign import Format
from .prefixes import PREFIXES, TYPE_PREFIXES

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp
    from xdsl.ir import Operation
    from xdsl.passes import ModulePass


class StableHlo(Format):
    prefixes, type_prefixes, pass_name = PREFIXES, TYPE_PREFIXES, "import-stablehlo"

    def op_class(self, name: str) -> type[Operation]:
        from .stablehlo import op_class

        return op_class(name)

    def attribute_class(self, name: str, is_type: bool) -> type[Any]:
        from .stablehlo import attribute_class

        return attribute_class(name, is_type)

    def callee_of(self, op: Operation) -> str | None:
        from .stablehlo import callee_of

        return callee_of(op)

    def declare_axes(self, function: FuncOp, dynamic_axes: Any) -> None:
        from .dynamic_axes import declare

        declare(function, dynamic_axes)

    def import_pass(self) -> type[ModulePass]:
        from .import_pass import ImportStablehlo

        return ImportStablehlo
