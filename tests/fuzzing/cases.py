"""Runs random programs on the targets, several to a compile, and shrinks those that fail."""

import random
import re
import traceback
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np

import backlit as bl
from backlit.dialects import host, kern
from backlit.dialects.parsing import verify
from backlit.runtime.read_plan import read_plan

from . import composites, control_flow, sparse  # noqa: F401 (they add to MOVES)
from .oracle import Oracle
from .primitives import MOVES
from .program import F32, F64, IS_REFERENCE, SIZES, Program, kind_of
from .sizes import Value, calls_of, fixed, random_dims
from .transforms import jvp_fault, vmap_fault

FIRST_VARYING = 1_000_001
"""The programs of this seed and of later ones have sizes that vary."""
TRANSFORMED = range(500_001, FIRST_VARYING)
"""The programs of these seeds are smooth, and are also checked as wholes under `vmap` and `jvp`."""


@dataclass(frozen=True)
class Case:
    """The program of a seed, or what shrinking has left of it."""

    seed: int
    outputs: tuple[int, ...]
    order: int
    """How many times it is differentiated."""
    cuts: frozenset[int] = frozenset()
    """The steps that have become inputs."""


@dataclass(frozen=True)
class Trial:
    """What is compiled at once."""

    cases: tuple[Case, ...]
    donate: bool = False
    budget: str | None = None
    """The kind of target, "cpu" or "cuda", on which it gets the least memory that it fits."""


@lru_cache(maxsize=16)
def program_of(seed):
    rng = random.Random(seed)
    size, (wild, smooth) = rng.choices(range(3), [5, 4, 1])[0], rng.choices(_MANNERS, [6, 2, 2])[0]
    steps, dims = round(5 * 9 ** rng.random()), []
    if seed >= FIRST_VARYING:  # shorter and smaller, since each runs at four sizes
        steps, (size,) = round(3 * 3.3 ** rng.random()), rng.choices(range(3), [11, 7, 2])
        dims = random_dims(rng, SIZES[size][0], seed - FIRST_VARYING)
    if seed in TRANSFORMED:
        steps, size, wild, smooth = round(3 * 6 ** rng.random()), min(size, 1), False, True
    program = Program(rng, size, wild, smooth, dims)
    favoured = {move: weight * rng.choice([0.2, 1, 1, 4]) for move, weight in MOVES.items()}
    with np.errstate(all="ignore"):
        program.grow(steps, favoured)
    return program


_MANNERS = [(False, False), (True, False), (False, True)]


def case_of(seed):
    program, rng = program_of(seed), random.Random(-seed)
    extra = [each for each in range(len(program.values)) if rng.random() < 0.05]
    orders = [0] if program.wild else [1, 1, 2] if program.smooth else [0, 0, 1, 1]
    return Case(seed, (*program.ends(), *extra), rng.choice(orders))


def trial_of(seeds):
    rng = random.Random(seeds[0])
    donate, (budget,) = rng.random() < 0.5, rng.choices([None, "cpu", "cuda"], [14, 1, 1])
    return Trial(tuple(map(case_of, seeds)), donate, budget)


def loss_of(results):
    """A sum of the float results, each element with its own weight."""
    total = 0.0
    for each in (bl.asarray(each) for each in results if kind_of(each) == "f"):
        wide = F64 if each.dtype == F64 else F32
        weights = bl.astype(bl.arange(each.size, dtype=bl.int32) * 7 & 15, wide) / 8 - 0.8
        total = total + bl.sum(bl.reshape(bl.astype(each, wide), (-1,)) * weights)
    return bl.asarray(total)


def with_gradients(function, floats):
    """The function that also gives the gradients of `loss_of`, for the arguments in `floats`."""

    def both(arguments):
        def loss(varied):
            given = dict(zip(floats, varied))
            results = function([given.get(n, each) for n, each in enumerate(arguments)])
            return loss_of(results), results

        gradients, results = bl.grad(loss, has_aux=True)([arguments[n] for n in floats])
        return [*results, *gradients]

    return both


def function_of(case, order=None):
    """The arguments of a case, and its function from a list of them to a list of results.

    The arguments are `Value`s. The last ones, which it ignores, tell the values of its dims.
    """
    program = program_of(case.seed)
    inputs, function = program.function(case.outputs, case.cuts)
    arguments = [program[each] for each in inputs]
    floats = [n for n, each in enumerate(arguments) if kind_of(each) == "f"]
    for _ in range((case.order if order is None else order) if floats else 0):
        function = with_gradients(function, floats)
    rulers = [Value((dim,), np.zeros(dim.max, np.int8)) for dim in program.dims]
    return arguments + rulers, lambda given: function(given[: len(arguments)])


def joined(trial):
    arguments, functions = zip(*map(function_of, trial.cases))
    return list(arguments), lambda groups: [f(each) for f, each in zip(functions, groups)]


def calls(trial):
    """For each call of a trial, the values of each case's dims."""
    dims = [program_of(case.seed).dims for case in trial.cases]
    each = [calls_of(random.Random(case.seed), own) for case, own in zip(trial.cases, dims)]
    return list(zip(*each))[: None if any(dims) else 1]


def arrays_of(groups, call):
    return [[x.at(values) for x in group] for group, values in zip(groups, call)]


def options_of(trial, groups, target):
    axes = {n: dict(enumerate(x.varying_axes for x in group)) for n, group in enumerate(groups)}
    varying = {"dynamic_axes": {0: axes}} if len(calls(trial)) > 1 else {}
    return {"target": target, "donate_argnums": (0,) if trial.donate else (), **varying}


def gradient_fault(case):
    (arguments, function), bounds = function_of(case, case.order - 1), program_of(case.seed).bounds
    with fixed(bounds), np.errstate(all="ignore"):
        arrays, seed = [x.array for x in arguments], case.seed
        return finite_difference_fault(arrays, function, seed) or (
            vmap_fault(arrays, function, seed) if seed in TRANSFORMED else None
        )


def finite_difference_fault(arguments, function, seed):
    """Compares the gradient with the slope along one direction, unless a kink is near."""
    floats = [n for n, each in enumerate(arguments) if kind_of(each) == "f"]
    if not floats:
        return None
    rng = np.random.default_rng(seed)
    direction = {n: rng.normal(size=arguments[n].shape) for n in floats}
    results = bl.jit(with_gradients(function, floats), target="numpy")(arguments)
    terms = [np.asarray(g) * direction[n] for n, g in zip(floats, results[-len(floats) :])]
    slope, size = sum(map(np.sum, terms)), sum(np.abs(each).sum() for each in terms)
    total = lambda xs: loss_of(function(xs))
    if seed in TRANSFORMED and (
        fault := jvp_fault(arguments, total, floats, direction, slope, size)
    ):
        return fault
    loss = bl.jit(total, target="numpy")
    moved = lambda h: [
        x + h * direction[n] if n in direction else x for n, x in enumerate(arguments)
    ]

    def differences(step):
        """Four slopes side by side, and what rounding may do to them."""
        at = [float(loss(list(map(np.asarray, moved(h * step))))) for h in range(-2, 3)]
        return np.diff(at) / step, 1e-5 * size + 1e-13 / step * (1 + abs(at[2]))

    def misses(slopes, rounding):
        return abs(slope - slopes.mean()) > rounding + 4 * np.ptp(slopes)

    slopes, rounding = differences(1e-6)
    if not misses(slopes, rounding):
        return None
    # A step over many teeth of a saw, such as `rem`, looks smooth. A finer one refutes it.
    for finer, rounding in map(differences, (1e-10, 1e-12)):
        if abs(np.median(finer) - slopes.mean()) > rounding and not misses(finer, rounding):
            return None
    return f"wrong gradient: the slope is {slope}, but differences give {slopes.mean()}"


def _read_verified_plan(module, *rest):
    """A plan that is not valid may still give the right numbers, by luck."""
    verify(next(op for op in module.ops if isinstance(op, host.ProgramOp)))
    return read_plan(module, *rest)


@mock.patch("backlit.runtime.read_plan.read_plan", _read_verified_plan)
def compiled(trial, target):
    groups, function = joined(trial)
    arguments, options = arrays_of(groups, calls(trial)[0]), options_of(trial, groups, target)
    if trial.budget and target.startswith(trial.budget):
        try:
            return bl.jit(function, memory_budget=1, **options).compile(arguments)
        except bl.BudgetError as error:
            options["memory_budget"] = error.minimum_bytes
    executable = bl.jit(function, **options).compile(arguments)
    assert executable.stats.arena_bytes <= options.get("memory_budget", np.inf), "over budget"
    return executable


@lru_cache(maxsize=64)
def oracle_of(case, sizes):
    """Of the static program in which the dims have these values, given as pairs."""
    values, (given, function) = dict(sizes), function_of(case)
    arguments, token = [x.at(values) for x in given], IS_REFERENCE.set(True)
    try:
        with fixed(values):
            reference = bl.jit(function, target="numpy").compile(arguments)
    finally:
        IS_REFERENCE.reset(token)
    return Oracle(reference, arguments)


def wrong_result(trial, target, coverage):
    executable, groups = compiled(trial, target), joined(trial)[0]
    for call in calls(trial):
        oracles = [oracle_of(c, tuple(values.items())) for c, values in zip(trial.cases, call)]
        arguments = arrays_of(groups, call)
        executable.fill_arena()
        results = executable(bl.device_put(arguments, target) if trial.donate else arguments)
        for case, values, oracle, own in zip(trial.cases, call, oracles, results):
            if fault := oracle.fault(own):
                return f"{fault}, in program {case.seed}" + f" at {values}" * bool(values)
    if coverage is not None and target != "numpy":
        coverage.update(op.name for oracle in oracles for op in oracle.function.walk())
        coverage.update(op.name for op in executable.module("grad").walk())
        if trial.cases[0].seed % 13 == 0 and not trial.budget:  # the passes run again
            coverage.update(f"{target} {each}" for each in strategies(executable))
    return None


def described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    fault = f"{type(error).__name__} in {place.name}: {str(error)[:600]}\n"
    return fault + "".join(traceback.format_tb(error.__traceback__)[-6:])


def faults(trial, targets, coverage=None):
    """What goes wrong, by target. The target `numpy` is checked by finite differences."""
    found = {}
    for target in targets:
        fault = None
        try:
            if target == "numpy":
                smooth = (c for c in trial.cases if c.order and program_of(c.seed).smooth)
                fault = next(filter(None, map(gradient_fault, smooth)), None)
            if target != "numpy" or len(calls(trial)) > 1:
                fault = fault or wrong_result(trial, target, coverage)
        except Exception as error:
            fault = described(error)
        if fault:
            found[target] = fault
    return found


def strategies(executable):
    nests = (op for op in executable.module("kern").walk() if isinstance(op, kern.NestOp))
    return [op.schedule.data.strategy for op in nests if op.schedule]


def smaller(trial):
    """Trials that are a little simpler, the boldest first."""
    if trial.budget:
        yield replace(trial, budget=None)
    if len(trial.cases) > 1:
        yield from (replace(trial, cases=(case,)) for case in trial.cases)
    if trial.donate:
        yield replace(trial, donate=False)
    for n, case in enumerate(trial.cases):
        for other in [None] * (len(trial.cases) > 2) + list(_smaller_cases(case)):
            cases = (*trial.cases[:n], *([other] if other else []), *trial.cases[n + 1 :])
            yield replace(trial, cases=cases)


def _smaller_cases(case):
    program, outputs = program_of(case.seed), case.outputs
    if case.order:
        yield replace(case, order=case.order - 1)
    if len(outputs) > 1:
        half = len(outputs) // 2
        yield from (replace(case, outputs=part) for part in (outputs[:half], outputs[half:]))
        yield from (replace(case, outputs=outputs[:n] + outputs[n + 1 :]) for n in range(2 * half))
    steps = program.slice(outputs, case.cuts)[1]
    numbers = [program.steps.index(step) for step in steps]
    if len(outputs) == 1 and steps:
        yield from (replace(case, outputs=(each,)) for each in steps[-1].operands)
    if len(numbers) > 3:
        yield replace(case, cuts=case.cuts | set(numbers[: len(numbers) // 2]))
    yield from (replace(case, cuts=case.cuts | {number}) for number in numbers[::-1])


def kind_of_fault(fault):
    return re.match(r"[^:]*", fault).group()


def shrink(trial, fault, check, most=80):
    """The smallest trial found in which `check` gives a fault of the same kind, and that fault."""
    tried = set()
    while len(tried) < most:
        for candidate in (each for each in smaller(trial) if each not in tried):
            tried.add(candidate)
            if (found := check(candidate)) and kind_of_fault(found) == kind_of_fault(fault):
                trial, fault = candidate, found
                break
            if len(tried) >= most:
                break
        else:
            break
    return trial, fault


def save(trial, target, fault, stem: Path):
    """Writes a trial as IR and inputs, for `backlit-run --check`."""
    groups, function = joined(trial)
    is_at_fault = lambda call: any(f" at {values}" in fault for values in call)
    arguments = arrays_of(groups, max(calls(trial), key=is_at_fault))
    options = options_of(trial, groups, "numpy")
    notes = [f"{target}: {fault}", str(trial)]
    try:
        text = bl.jit(function, **options).compile(arguments).ir("grad")
    except Exception:  # the fault is in tracing or in autodiff
        steps = (program_of(c.seed).slice(c.outputs, c.cuts)[1] for c in trial.cases)
        notes, text = [*notes, str([[step.name for step in each] for each in steps])], ""
    comments = "".join(f"// {line}\n" for note in notes for line in note.splitlines())
    stem.with_suffix(".mlir").write_text(comments + text + "\n")
    leaves = bl.tree.leaves(arguments)
    bl.save(stem.with_suffix(".safetensors"), {f"arg{n}": x for n, x in enumerate(leaves)})
