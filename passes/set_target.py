"""The `set-target` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.diagnostics import CompileError
from ..dialects.target import DEFAULTS, Target, target_of
from .levels import is_scheduled, level_of


@dataclass(frozen=True)
class SetTarget(ModulePass):
    """Sets the module's `host.target`. Each option that is given overrides that field of it.

    A module that has no target, or one of another `kind` (cpu or cuda), starts from the default of
    the kind. The default CPU has AVX2 and one thread, so that the output is the same on every
    machine. The kind is fixed once the module is fused, and the other fields once it is scheduled.
    """

    name = "set-target"
    kind: str | None = None
    vector_bytes: int | None = None
    registers: int | None = None
    threads: int | None = None
    sm: int | None = None
    slow_l3: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        stated = target_of(op)
        target = self._target(stated)
        if stated is not None and target != stated:
            hint = "start from IR at the level grad or ten"
            if target.kind != stated.kind and level_of(op) != "grad":
                problem = f"the module is already fused for {stated.kind}, not {target.kind}"
                raise CompileError(op, problem, hint=hint)
            if is_scheduled(op):
                problem = "the module is already scheduled, so its target cannot change"
                raise CompileError(op, problem, hint=hint)
        target.attach(op)

    def _target(self, stated: Target | None) -> Target:
        given = {name: value for name, value in vars(self).items() if value is not None}
        kind = given.pop("kind", stated.kind if stated else "cpu")
        if kind not in DEFAULTS:
            hint = f"use {' or '.join(DEFAULTS)}"
            raise CompileError(None, f"'{kind}' is no kind of target", hint=hint)
        foreign, its_kind = ("slow_l3", "cpu") if kind == "cuda" else ("sm", "cuda")
        if given.get(foreign, default := getattr(DEFAULTS[kind], foreign)) != default:
            problem = f"a target of the kind {kind} has no {foreign}"
            raise CompileError(None, problem, hint=f"leave it out, or give kind={its_kind}")
        start = stated if stated and stated.kind == kind else DEFAULTS[kind]
        target = replace(start, **{name: int(value) for name, value in given.items()})
        if fault := target.fault():
            raise CompileError(None, fault, hint="change the options of set-target")
        return target
