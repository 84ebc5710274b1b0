"""The `set-target` pass."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.diagnostics import CompileError
from ..dialects.target import DEFAULTS, OWN_FIELDS, Target, target_of
from .levels import is_scheduled, level_of


@dataclass(frozen=True)
class SetTarget(ModulePass):
    """Sets the module's `host.target`. Each option that is given overrides that field of it.

    A module that has no target, or one of another `kind` (cpu or cuda), starts from the default of
    the kind. The default CPU has AVX2 and one thread, so that the output is the same on every
    machine. The kind is fixed once the module is fused, and the other fields once it is scheduled.

    [The cost model](cost-model.md) describes the fields. `slow_l3=1` is short for a
    `cache_bandwidth` that equals the `memory_bandwidth`, and `slow_l3=0` for the default one.
    """

    name = "set-target"
    kind: str | None = None
    vector_bytes: int | None = None
    registers: int | None = None
    threads: int | None = None
    sm: int | None = None
    vector_units: int | None = None
    fma: int | None = None
    l2_bytes: int | None = None
    l3_bytes: int | None = None
    cache_bandwidth: int | None = None
    memory_bandwidth: int | None = None
    slow_l3: int | None = None
    bf16_pairs: int | None = None
    shared_limit: int | None = None
    tma_products: int | None = None
    tma_attention: int | None = None
    cooperative_foreach: int | None = None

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
        other = "cpu" if kind == "cuda" else "cuda"
        for name in OWN_FIELDS[other]:
            if given.get(name, default := getattr(DEFAULTS[kind], name, 0)) != default:
                problem = f"a target of the kind {kind} has no {name}"
                raise CompileError(None, problem, hint=f"leave it out, or give kind={other}")
        start = stated if stated and stated.kind == kind else DEFAULTS[kind]
        try:
            return start.with_fields({name: int(value) for name, value in given.items()})
        except ValueError as error:
            raise CompileError(None, str(error), hint="change the options of set-target") from None
