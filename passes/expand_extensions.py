"""The pass `expand-extensions`."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.extension import ExtensionOp
from ..dialects.ten import Builder
from .editing import replace


@dataclass(frozen=True)
class ExpandExtensions(ModulePass):
    """Replaces each op of another package by the `ten` ops that it stands for."""

    name = "expand-extensions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in [inner for inner in op.walk() if isinstance(inner, ExtensionOp)]:
            replace(each, each.expanded(Builder(each), each.operands))
