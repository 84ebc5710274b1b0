"""`jit`: traces and compiles a function once for each signature, and keeps the executables."""

from __future__ import annotations

import functools
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np
import optree
from xdsl.dialects.builtin import ModuleOp

from ...dialects import ten
from ...dialects.budget import parse_size
from ...dialects.diagnostics import BudgetError, CompileError
from ...runtime.array import Array
from ...runtime.executable import Convention, Executable
from ...runtime.operands import NUMBER_TYPES, Leaf, as_leaf
from ...runtime.plan import Spec
from ...runtime.programs import INTACT
from ...runtime.sizes import Signature
from ...runtime.sparse import is_sparse, with_matrices
from ...runtime.sparse_arguments import Layout, Matrices, SparseConvention, detach_patterns
from ...runtime.targets import choose_target, open_device
from .. import tracing
from ..abstract import ShapeDtypeStruct, placeholder
from ..cpython import on_roomy_stack, without_collection
from ..driver import compile_module
from ..locations import location
from .dynamic_axes import Axes, DynamicAxes, by_argument
from .kinds import kind_of_keys
from .narrowing import RangeCheck
from .signature import Parameters, Statics, TreeConvention, describe_change, match_donations

P = ParamSpec("P")
R = TypeVar("R")

_WARN_AT_COMPILES = 8
_MOST_KEPT = 256

# The static arguments, the structure of the others, each leaf's shape and type, and the kind of
# the structure's dict keys.
Key = tuple[Statics, optree.PyTreeSpec, tuple[Any, ...], Hashable]


class Jitted(Generic[P, R]):
    """A function that is traced and compiled on the first use of each signature."""

    def __init__(
        self,
        fn: Callable[P, R],
        target: str | None,
        budget: int | None,
        parameters: Parameters,
        check_nans: bool,
        dynamic_axes: Mapping[int | str, Axes] | None = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn: Callable[..., R] = fn
        self._parameters = parameters
        self._dynamic = DynamicAxes(parameters, dynamic_axes) if dynamic_axes else None
        self._target, self._budget, self._check_nans = target, budget, check_nans
        options = {"target": target, "memory_budget": budget, "check_nans": check_nans or None}
        self._named = {name: value for name, value in options.items() if value is not None}
        self._executables: dict[Key, Executable] = {}
        self._compiles = 0
        self._is_leaf: Callable[[Any], bool] | None = None  # once it has met a sparse matrix
        self._bounds: dict[Key, tuple[int, ...]] = {}

    def __repr__(self) -> str:
        return f"jit({self._fn!r})"

    def __get__(self: Any, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method: Any = functools.partial(self, instance)
        method.compile = functools.partial(self.compile, instance)
        return method

    def __reduce__(self) -> Any:
        """A decorated function goes by its name. Any other is jitted again, with no executables."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        options = self._target, self._budget, self._parameters, self._check_nans
        return Jitted, (self._fn, *options, self._dynamic and self._dynamic.arguments)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.is_tracing():
            if self._named:
                tracing.current_trace().root.runners.append(tracing.Runner(self._named, self._run))
            args, kwargs = with_matrices((args, kwargs))
            return self._fn(*args, **kwargs)
        executable, leaves = self._look_up(args, kwargs)
        return executable.run(leaves)

    def compile(self, /, *args: P.args, **kwargs: P.kwargs) -> Executable:
        """The executable for arguments like these. It is not run, and nothing is donated.

        A `ShapeDtypeStruct` may stand for any array.
        """
        executable, leaves = self._look_up(args, kwargs, is_planning=True)
        executable.program.signature.at(leaves, executable.convention.name)
        return executable

    def _run(self, module: ModuleOp, arguments: Sequence[Any]) -> list[Array]:
        """Runs a computation that this function is part of, such as its gradient outside `jit`."""
        target, started = choose_target(self._target), time.perf_counter()
        executable = compile_module(
            module,
            target,
            self._budget,
            Convention(),
            started,
            self._check_nans,
            name=_name_of(self._fn),
            reason="called under grad, vjp or scan outside jit",
        )
        results = executable.run(arguments)
        return list(results) if isinstance(results, tuple) else [results]

    def _look_up(
        self, args: Any, kwargs: Any, is_planning: bool = False
    ) -> tuple[Executable, list[Leaf]]:
        dynamic, statics = self._parameters.split(args, kwargs)
        leaves, structure = optree.tree_flatten(dynamic, self._is_leaf)
        if is_planning:
            leaves = [placeholder(leaf) for leaf in leaves]
        kinds = _kinds(leaves)
        if self._dynamic is not None:
            kinds = self._dynamic.declared(structure, kinds)
        # A key that is found has only leaves that need no conversion.
        if (executable := self._executables.get((statics, structure, kinds, ()))) is not None:
            return executable, leaves
        # Only a tree whose dict keys are not all strings pays for a look at them.
        keys = kind_of_keys(structure)
        if keys and (executable := self._executables.get((statics, structure, kinds, keys))):
            return executable, leaves
        try:
            self._target = choose_target(self._target)
            if self._is_leaf is None and _has_sparse(dynamic):
                self._is_leaf = is_sparse
                return self._look_up(args, kwargs, is_planning)
            if self._is_leaf and any(map(is_sparse, leaves)):
                return self._look_up_sparse(statics, structure, keys, self._target, leaves)
            leaves = self._convert(leaves, structure, self._target)
            kinds = _kinds(leaves)
            if self._dynamic is not None:
                kinds = self._dynamic.declared(structure, kinds)
            key = statics, structure, kinds, keys
            return self._executables.get(key) or self._compile(key, self._target, leaves), leaves
        except Exception as failure:
            if self._parameters.donated:
                failure.add_note(INTACT)
            raise

    def _look_up_sparse(
        self,
        statics: Statics,
        structure: optree.PyTreeSpec,
        keys: Hashable,
        target: str,
        values: list[Any],
    ) -> tuple[Executable, list[Leaf]]:
        matrices = Matrices(values, functools.partial(self._parameters.leaf_name, structure))
        leaves = self._convert(matrices.leaves, structure, target)
        real = declared = matrices.as_arrays(_kinds(leaves))
        if self._dynamic is not None:
            self._dynamic.check(structure, declared := self._dynamic.declared(structure, real))
        whole = lambda layout: leaves + matrices.trailing(layout, open_device(target))
        options: list[tuple[Key, Key, Layout]] = []
        for kinds, layout in matrices.readings(real, declared):
            family = statics, structure, kinds, (keys, layout)
            layout = layout._replace(bounds=matrices.bounds(layout, self._bounds.get(family)))
            key = statics, structure, kinds, (keys, layout)
            if executable := self._executables.get(key):
                return executable, whole(layout)
            options.append((family, key, layout))
        while True:
            family, key, layout = options.pop(0)
            try:
                executable = self._compile(key, target, whole(layout), layout)
            except Exception as failure:
                if isinstance(failure, BudgetError) or not options:
                    raise
            else:
                self._bounds[family] = layout.bounds
                return executable, whole(layout)

    def _convert(self, values: list[Any], structure: optree.PyTreeSpec, target: str) -> list[Leaf]:
        device, leaves = open_device(target), list[Leaf]()
        try:
            for value in values:
                leaves.append(as_leaf(value, device))
        except TypeError as failure:
            name = self._parameters.leaf_name(structure, len(leaves))
            hint = "pass trees of arrays and numbers, and list any other argument in static_argnums"
            if isinstance(values[len(leaves)], ShapeDtypeStruct):
                hint = "it has no elements to run on: pass it to .compile"
            raise ArgumentError(location(), f"argument {name}: {failure}", hint=hint) from None
        return leaves

    @without_collection()
    def _compile(
        self, key: Key, target: str, leaves: Sequence[Leaf], layout: Layout | None = None
    ) -> Executable:
        started = time.perf_counter()
        statics, structure, kinds, _ = key

        traces: list[tracing.Trace] = []
        is_sparse_call = layout is not None
        layout = layout or Layout((), ())

        def on_leaves(*leaves: Any) -> Any:
            nonlocal is_sparse_call
            traces.append(tracing.current_trace())
            own, patterns = layout.traced(leaves)
            call: Any = structure.unflatten(own)
            fixed = {at: value for at, _, value in statics}
            args: Any = [fixed.get(at, value) for at, value in enumerate(call[0])]
            kwargs: Any = {name: fixed.get(name, value) for name, value in call[1].items()}
            result = self._fn(*args, **kwargs)
            is_sparse_call |= _has_sparse(result)
            return detach_patterns(result, patterns, len(own)) if is_sparse_call else result

        specs = [
            tracing.Spec((), NUMBER_TYPES[kind], weak=True)
            if isinstance(kind, type)
            else tracing.Spec(*kind)
            for kind in layout.kinds(kinds)
        ]
        signature = Signature([Spec(each.shape, each.dtype) for each in specs if self._dynamic], [])
        if self._dynamic is not None:
            if not is_sparse_call:
                self._dynamic.check(structure, kinds)
            name = lambda at: self._parameters.leaf_name(structure, layout.owner(at, len(kinds)))
            signature.at(leaves, lambda at: f"argument {name(at)}")
        module, results = on_roomy_stack(tracing.trace_module, on_leaves, specs)
        (function,) = ten.public_functions(module)
        if groups := self._parameters.donated_groups(structure):
            ten.donate(function, match_donations(function, groups))
        is_leaf = is_sparse if is_sparse_call else None
        convention = TreeConvention(self._parameters, statics, structure, results, is_leaf)
        if is_sparse_call:
            convention = SparseConvention(convention, len(kinds), layout, open_device(target))
        numbers: dict[Any, int] = {x: at for at, x in enumerate(function.args) if specs[at].weak}
        if (check := RangeCheck(traces[0].narrowings, numbers, signature)).narrowings:
            convention.check = check
        known = list(self._executables)
        reason = self._change(known[-1], key) if known else "first call"
        executable = compile_module(
            module,
            target,
            self._budget,
            convention,
            started,
            self._check_nans,
            name=_name_of(self._fn),
            reason=reason,
        )
        self._remember(key, executable, reason)
        return executable

    def _remember(self, key: Key, executable: Executable, reason: str) -> None:
        known = list(self._executables)
        if len(known) >= _MOST_KEPT:
            self._executables.pop(known[0], None)
        self._executables[key] = executable
        self._compiles += 1
        if self._compiles == _WARN_AT_COMPILES and known:
            warnings.warn(
                f"{_name_of(self._fn)} has been compiled {self._compiles} times, most recently "
                f"because {reason}; name the axes that vary in dynamic_axes, and pass numbers "
                "that change as ordinary arguments",
                RuntimeWarning,
                stacklevel=6,
            )

    def _change(self, old: Key, new: Key) -> str:
        if old[:2] == new[:2]:
            for at, (before, after) in enumerate(zip(old[2], new[2])):
                if before != after:
                    name = self._parameters.leaf_name(new[1], at)
                    return f"argument {name} was {_spell(before)}, and is now {_spell(after)}"
            if self._is_leaf:
                return "a sparse matrix has more entries than before, or is laid out otherwise"
        return describe_change(self._parameters, old[:2], new[:2])


class ArgumentError(CompileError, TypeError):
    """An argument that is neither an array nor a number."""


def _name_of(fn: Callable[..., Any]) -> str:
    """Never the `repr`, which for a partial function or a model may hold whole arrays."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__qualname__", type(fn).__qualname__)


def _has_sparse(tree: Any) -> bool:
    return any(map(is_sparse, optree.tree_leaves(tree, is_sparse)))


def _kinds(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """An array's shape and element type; for anything else, such as a number, its Python type."""
    return tuple(
        [
            leaf.spec
            if (kind := type(leaf)) is Array
            else (leaf.shape, leaf.dtype)
            if kind is np.ndarray
            else kind
            for leaf in leaves
        ]
    )


def _spell(kind: Any) -> str:
    return f"a Python {kind.__name__}" if isinstance(kind, type) else str(Spec(*kind))


@overload
def jit(
    fn: Callable[P, R],
    *,
    target: str | None = None,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    check_nans: bool = False,
    donate_argnames: str | Sequence[str] = (),
    static_argnames: str | Sequence[str] = (),
    dynamic_axes: Mapping[Any, Axes] | None = None,
) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    target: str | None = None,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    check_nans: bool = False,
    donate_argnames: str | Sequence[str] = (),
    static_argnames: str | Sequence[str] = (),
    dynamic_axes: Mapping[Any, Axes] | None = None,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    target: str | None = None,
    memory_budget: int | str | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    check_nans: bool = False,
    donate_argnames: str | Sequence[str] = (),
    static_argnames: str | Sequence[str] = (),
    dynamic_axes: Mapping[Any, Axes] | None = None,
) -> Any:
    """Compiles `fn` on the first use of each signature. Also a decorator, with or without options.

    `target` is "cuda", a GPU by its number such as "cuda:1", "cpu", "cuda-sim" or "numpy".
    `memory_budget` bounds a call's working memory, in bytes or as text such as "512MiB". The arrays
    in donated arguments give their memory to the results, and cannot be used again. A static
    argument is any hashable value; it is fixed while tracing, so each new one compiles again. Both
    kinds are given by position or by name. With `check_nans`, a NaN in a result raises
    `FloatingPointError` with the line that made the first one.

    `dynamic_axes={1: {0: b, 1: t}}` lets axes 0 and 1 of each array in argument 1, given by
    position or by name, take any sizes within the bounds of the `Dim`s `b` and `t`.
    """
    budget = None if memory_budget is None else parse_size(memory_budget)
    if target is not None:
        choose_target(target)

    def decorate(fn: Callable[P, R]) -> Jitted[P, R]:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not a {type(fn).__name__}; for IR, use compile")
        parameters = Parameters(
            fn, static_argnums, donate_argnums, static_argnames, donate_argnames
        )
        axes = None if dynamic_axes is None else by_argument(parameters, dynamic_axes)
        return Jitted(fn, target, budget, parameters, check_nans, axes)

    return decorate if fn is None else decorate(fn)
