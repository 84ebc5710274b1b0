"""The `set-target` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.diagnostics import CompileError
from ..dialects.target import DEFAULTS, target_of


@dataclass(frozen=True)
class SetTarget(ModulePass):
    """Gives a module without a `host.target` the default one of a `kind`: cpu or cuda.

    The default CPU has AVX2 and one thread, so that the output is the same on every machine.
    """

    name = "set-target"
    kind: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.kind not in DEFAULTS:
            hint = f"use {' or '.join(DEFAULTS)}"
            raise CompileError(None, f"'{self.kind}' is no kind of target", hint=hint)
        if (target := target_of(op)) is None:
            DEFAULTS[self.kind].attach(op)
        elif target.kind != self.kind:
            problem = f"the module is for {target.kind}, not {self.kind}"
            raise CompileError(op, problem, hint="start from IR that has no 'host.target'")
