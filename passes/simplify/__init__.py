"""Canonicalization of `ten`: peephole rewrites, constant folding, CSE and dead-code elimination.

They keep every result's bits, but for the sign of a zero or NaN and the order of a scatter's sum.
"""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..editing import function_bodies
from . import algebra, movement  # noqa: F401
from .sweep import simplify

__all__ = ["Simplify", "simplify"]


class Simplify(ModulePass):
    """Folds constants and identities, composes movement ops, and removes repeated and dead ops."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for block in function_bodies(op):
            simplify(block)
