"""Other compilers' IR, such as StableHLO, which is parsed and then translated into `ten`.

The parser and the pipelines know such a format only by this interface. The formats themselves are
in `interop`, and the root of the package lists them in `FORMATS`. It does so on `import backlit`,
so this module must not import xDSL.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xdsl.dialects.func import FuncOp
    from xdsl.ir import Operation
    from xdsl.passes import ModulePass


class Format(ABC):
    prefixes: tuple[str, ...]
    """How the names of its ops and attributes begin, as in "stablehlo."."""
    type_prefixes: tuple[str, ...]
    """How the names of its types begin."""
    pass_name: str
    """The name of `import_pass`, which every pipeline runs first."""

    @abstractmethod
    def op_class(self, name: str) -> type[Operation]: ...

    @abstractmethod
    def attribute_class(self, name: str, is_type: bool) -> type[Any]: ...

    @abstractmethod
    def callee_of(self, op: Operation) -> str | None:
        """The name of the function that one of its ops calls, if it is a call."""

    @abstractmethod
    def declare_axes(self, function: FuncOp, dynamic_axes: Any) -> None:
        """Gives bounded sizes to the axes of arguments that the function leaves open."""

    @abstractmethod
    def import_pass(self) -> type[ModulePass]:
        """The pass that translates all of the format's ops in a module."""


FORMATS: list[Format] = []


def format_of(name: str, is_type: bool = False) -> Format | None:
    """The format that an op, an attribute or a type belongs to; None if it is not foreign."""
    for each in FORMATS:
        if name.startswith(each.type_prefixes if is_type else each.prefixes):
            return each
    return None
