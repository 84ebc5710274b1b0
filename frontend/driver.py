"""The compile driver: from a module to an `Executable`, by way of the cache."""

from __future__ import annotations

import functools
import gc
import json
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from ..dialects import ten
from ..dialects.budget import parse_size, set_budget
from ..dialects.diagnostics import BudgetError, CompileError, Error
from ..dialects.foreign import format_of
from ..dialects.lean import all_ops, copy_of, discard
from ..dialects.parsing import SourceText, parse, verify
from ..dialects.sizes import bound
from ..dialects.target import Target, target_of
from ..dialects.ten.collectives import RANKS
from ..dialects.ten.shares import ShareOp
from ..passes.flops import Flops, count_flops
from ..passes.levels import LAST_LEVEL, LEVELS, is_scheduled, level_of
from ..passes.stages import lower, pipeline
from ..runtime import cache, progress
from ..runtime.device import Binary, Build, Device
from ..runtime.executable import Convention, Executable, Stats
from ..runtime.module_key import module_key
from ..runtime.plan import Copy, Kernel, Launch, Plan, Send, Spec, spec_of
from ..runtime.programs import Compiled, Interpreted
from ..runtime.sizes import Signature
from ..runtime.targets import choose_target, open_device
from ..runtime.world import world
from .constants import LargeConstants
from .cpython import long_lived, on_roomy_stack, without_collection
from .inlining import Inlinable

_LOGGER = logging.getLogger("backlit")
_built_ahead: dict[str, float] = {}
"""The seconds that `shortfall` spent on each program that is not yet asked for, by its key."""


def compile(
    source: str | os.PathLike[str] | ModuleOp,
    *,
    entry: str = "main",
    target: str | None = None,
    memory_budget: int | str | None = None,
    dynamic_axes: Mapping[int, Mapping[int, int]] | str | None = None,
) -> Executable:
    """Compiles IR: text (ours, from any stage, or StableHLO), a `Path`, or an xDSL module.

    The executable returns one array, or a tuple of several. An argument with the attribute
    `ten.replaced_by` is donated. `dynamic_axes` bounds the dynamic shapes of StableHLO: as for
    `jit`, or by the names that `jax.export` was given, as in "b <= 8; t <= 128".
    """
    started = time.perf_counter()
    budget = None if memory_budget is None else parse_size(memory_budget)
    target = choose_target(target)
    module = _read(source)
    entry, donated = _select_entry(module, entry, dynamic_axes)
    name = f"@{entry}" + (f" of {os.fspath(source)}" if isinstance(source, os.PathLike) else "")
    return compile_module(
        module, target, budget, Convention(donated), started, name=name, reason="given as IR"
    )


def _read(source: object) -> ModuleOp:
    if isinstance(source, ModuleOp):
        verify(source)
        return source.clone()
    if isinstance(source, os.PathLike):
        return parse(SourceText.read(source))
    if not isinstance(source, str):
        raise TypeError(
            f"compile takes IR text, a Path or an xDSL module, not a {type(source).__name__}; "
            "for a Python function, use jit"
        )
    if source.endswith(".mlir") and "\n" not in source:
        raise Error(f"a string is taken as IR text; to read the file, pass Path({source!r})")
    return parse(source)


def _select_entry(module: ModuleOp, entry: str, dynamic_axes: Any) -> tuple[str, frozenset[int]]:
    """Leaves `entry` as the only public function, and gives its name and donated arguments."""
    from ..dialects.host import ArgumentOp, ProgramOp

    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, FuncOp | ProgramOp)}
    public = [op for op in functions.values() if isinstance(op, ProgramOp)]
    public = public or ten.public_functions(module)
    chosen = functions.get(entry) or (public[0] if entry == "main" and len(public) == 1 else None)
    if chosen is None or not chosen.body.blocks:
        known = ", ".join(f"@{name}" for name, op in functions.items() if op.body.blocks)
        hint = f"choose the entry from {known}" if known else "write one as func.func @main"
        raise CompileError(module, f"there is no function @{entry} to compile", hint=hint)
    entry, is_lowered = chosen.sym_name.data, level_of(module) != "grad"
    for op in functions.values():
        if op is chosen:
            op.properties.pop("sym_visibility", None)
        elif is_lowered:  # no calls are left
            module.body.block.erase_op(op)
        else:
            op.properties["sym_visibility"] = StringAttr("private")
    if dynamic_axes:
        _declare_axes(module, chosen, dynamic_axes)
    if isinstance(chosen, FuncOp):
        lower(module, None, to="grad")  # StableHLO has its own way to mark donations
        _check_dims(module, chosen)
        return entry, ten.donated_arguments(chosen)
    owners = (op.donated.owner for op in chosen.outputs if op.donated)
    return entry, frozenset(op.position.data for op in owners if isinstance(op, ArgumentOp))


def _declare_axes(module: ModuleOp, entry: Operation, dynamic_axes: Any) -> None:
    foreign = next(filter(None, (format_of(op.name) for op in all_ops(module))), None)
    if foreign is None or not isinstance(entry, FuncOp):
        hint = "in backlit's IR, declare `#t = #ten.dim<1 to 128>` and write tensor<{t}xf32>"
        raise CompileError(entry, "dynamic_axes is for StableHLO, and this is none", hint=hint)
    foreign.declare_axes(entry, dynamic_axes)


def _check_dims(module: ModuleOp, entry: FuncOp) -> None:
    """The arguments must tell every dim, be it one that only an op inside uses."""
    from ..dialects.specialize import dims_of

    used = Spec(tuple(dims_of(module)), np.dtype(bool))
    try:
        Signature([spec_of(argument.type) for argument in entry.args], [used])
    except Error as error:
        raise CompileError(entry, str(error)) from None


def compile_module(
    module: ModuleOp,
    target: str,
    budget: int | None,
    convention: Convention,
    started: float,
    check_nans: bool = False,
    *,
    name: str = "a program",
    reason: str = "first call",
) -> Executable:
    """Compiles a module that has one public function. The executable takes the module over.

    `name` and `reason` are for the log, which gets one INFO record unless the program is cached.
    """
    device, is_cached, source = open_device(target), False, LargeConstants(module)
    _attach_ranks(module)
    if target == "numpy":
        if level_of(module) != "grad":
            raise Error(f"the target 'numpy' runs ten, but this IR is at {level_of(module)}")
        kind, lowered = None, module.clone()
        lower(lowered, kind)
        function = ten.public_functions(lowered)[0]
        program, flops = Interpreted(function), count_flops(function.body.block)
        figures = 0, 0, 0
        copies = donated = sent = 0
    else:
        kind, key = _prepare(module, device, budget)
        entry = cache.get(key)
        is_cached = entry is not None and key not in _built_ahead
        started -= _built_ahead.pop(key, 0)
        if entry is None:
            with progress.showing(name, started):
                cache.put(key, entry := on_roomy_stack(_build, module, device, kind))
        plan, binary, flops = _unpack(entry, source)
        program = Compiled(device, plan, binary)
        figures = len(plan.kernels), plan.most(Launch), plan.arena_bytes
        copies = plan.most(Copy)
        donated = sum(plan.results[at].nbytes for at in plan.aliases)
        sends = (step.nbytes * times for step, times in plan.weighted() if isinstance(step, Send))
        sent = bound(sum(sends)) * (plan.ranks - 1)
    arguments, results = (sum(x.nbytes for x in xs) for xs in (program.arguments, program.results))
    nbytes = arguments, results, donated, sent
    stats = Stats(*figures, *flops, time.perf_counter() - started, copies, *nbytes)
    if is_cached:
        _LOGGER.debug("found %s for %s in the cache: %s", name, target, reason)
    else:
        _LOGGER.info(
            "compiled %s for %s in %.3f s: %s", name, target, stats.compile_seconds, reason
        )
    module_at = lambda level: _module_at(source.whole_module(), kind, level)
    return Inlinable(target, program, stats, module_at, convention, check_nans)


def shortfall(module: ModuleOp, target: str, budget: int, *, will_run: bool) -> int:
    """0 if a module's working memory can fit the budget, and else a budget that it does fit.

    The search is most of a compile. So the answer goes to the cache, and if the module fits and
    `will_run`, so does the program.
    """
    device = open_device(target)
    _attach_ranks(module)
    kind, key = _prepare(module, device, budget)

    def search() -> dict[str, bytes]:
        try:
            if not will_run:
                with without_collection():
                    on_roomy_stack(lower, module, kind, to="host", on_pass=progress.stage)
            elif cache.get(key) is None:
                started = time.perf_counter()
                cache.put(key, on_roomy_stack(_build, module, device, kind))
                _built_ahead[key] = time.perf_counter() - started
        except BudgetError as error:
            return {"bytes": b"%d" % error.minimum_bytes}
        return {"bytes": b"0"}

    return int(cache.get_or_build(cache.key_of("shortfall", key), search)["bytes"])


def _prepare(module: ModuleOp, device: Device, budget: int | None) -> tuple[str, str]:
    """Completes a module for a device, and gives the kind of target and the key in the cache."""
    machine = _attach_settings(module, device, budget)
    return machine.kind, module_key(module, device.name, device.fingerprint(), repr(machine))


def _attach_settings(module: ModuleOp, device: Device, budget: int | None) -> Target:
    """Puts the target and the budget into the module, and gives the machine at hand.

    A target that the IR states stays if the IR is scheduled for it. The simulator can be any GPU,
    so there it stays too. Anywhere else it only tells where the IR was printed.
    """
    target, level, stated = device.target(), level_of(module), target_of(module)
    stated_kind = next((kind for kind, last in LAST_LEVEL.items() if last == level), None)
    if level != "grad" and (stated_kind or (stated or target).kind) != target.kind:
        raise CompileError(
            module,
            f"this IR is already scheduled for another kind of target than '{device.name}'",
            hint="choose the target that it was made for, or start from the level ten",
        )
    is_simulated = device.name == "cuda-sim"
    if stated and stated.kind == target.kind and (is_simulated or is_scheduled(module)):
        if target.is_cuda and not is_simulated and (misfit := stated.misfit_on(target)):
            problem = f"this IR is already scheduled {misfit}"
            raise CompileError(module, problem, hint="start from the level ten")
    else:
        target.attach(module)
    if budget is not None:
        set_budget(module, budget)
    return target


def _attach_ranks(module: ModuleOp) -> None:
    """Only a program that exchanges anything asks for the world, which a launcher may not have."""
    if ops := [op for op in all_ops(module) if isinstance(op, ten.AllReduceOp | ShareOp)]:
        # Shares may be for a job that is only being planned. A call then checks the number.
        ranks = next((op.ranks.data for op in ops if isinstance(op, ShareOp)), world().size)
        if ranks == 1 < world().size:
            problem = f"these shares were made for one rank, but the job has {world().size}"
            raise CompileError(
                ops[0], problem, hint="make them with bl.shard or bl.load in the job"
            )
        module.attributes[RANKS] = IntegerAttr(ranks, i64)
    elif module.attributes.get(RANKS) == IntegerAttr(1, i64) and (ranks := world().size) > 1:
        raise CompileError(
            module,
            f"this IR was made for one rank and has lost its all_reduce, but the job has {ranks}",
            hint="start from the level grad, which fits any number of ranks",
        )


@without_collection()
def _build(source: ModuleOp, device: Device, kind: str) -> dict[str, bytes]:
    """Runs the passes and the back end's compiler. The result is a cache entry."""
    with device.building() as build:
        _import_passes(kind)
        plan, flops = _lower(module := copy_of(source, {}), kind, build)
        summary: dict[str, Any] = {"plan": plan.to_json(), "flops": flops}
        discard([module])  # while the back end's compiler runs
        gc.collect(0)
        progress.stage("the C compiler" if kind == "cpu" else "the CUDA compiler")
        binary = build.finish()
    summary["source"] = binary.source
    files = {f"binary/{name}": data for name, data in binary.files.items()}
    return {"summary": json.dumps(summary).encode(), "constants": bytes(plan.constants), **files}


@functools.cache
def _import_passes(kind: str) -> None:
    """Their modules are more objects than a small program's IR, and no garbage."""
    with long_lived():
        pipeline(kind)


def _lower(module: ModuleOp, kind: str, build: Build) -> tuple[Plan, Flops]:
    from ..runtime.read_plan import kernel_work, read_plan

    flops, work, placed = None, dict[str, Kernel](), LargeConstants(module).offsets()

    def leaving(level: str) -> None:
        nonlocal flops
        if level == "ten":
            flops = count_flops(ten.public_functions(module)[0].body.block)
        elif level == "host":
            work.update(kernel_work(module))

    lower(module, kind, leaving=leaving, on_kernel=build.add, on_pass=progress.stage)
    build.start(module)
    plan = read_plan(module, work, placed)
    if flops is None:  # the IR was given with its kernels made
        flops = Flops(sum(plan.kernels[k].flops * n for k, n in plan.launch_counts().items()))
    return plan, flops


def _unpack(entry: dict[str, bytes], large: LargeConstants) -> tuple[Plan, Binary, Flops]:
    summary: dict[str, Any] = json.loads(entry["summary"])
    files = {name.removeprefix("binary/"): data for name, data in entry.items() if "/" in name}
    plan = Plan.from_json(summary["plan"], large.moved_before(entry["constants"]))
    return plan, Binary(summary["source"], files), Flops(*summary["flops"])


def _module_at(module: ModuleOp, kind: str | None, level: str) -> ModuleOp:
    levels = [*LEVELS[:4], LAST_LEVEL[kind]] if kind else LEVELS[:2]
    levels = levels[levels.index(level_of(module)) :]
    if level not in levels:
        other = " for another target, or from earlier IR" if level in LEVELS else ""
        why = f"{level!r} is a level only of programs compiled{other}" if other else "no such level"
        raise Error(f"{why}; the levels of this one are {', '.join(levels)}")
    lower(module, kind, to=level)
    return module
