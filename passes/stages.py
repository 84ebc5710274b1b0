"""Running a pipeline from the level that a module is at, to any later one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException

from ..dialects.diagnostics import CompileError, Error
from ..dialects.parsing import new_context
from .levels import LEVELS, level_of
from .pipelines import IMPORT_PASSES, PASSES

if TYPE_CHECKING:
    from .lowering.kernels import OnKernel

# The first pass of each level. All before `exploit-sparsity` leave the program as it was written.
_MAKES = {
    "exploit-sparsity": "ten",
    "fuse": "kern",
    "plan-memory": "host",
    "lower-to-simd": "simd",
    "lower-to-simt": "simt",
}


def lower(
    module: ModuleOp,
    kind: str | None,
    to: str | None = None,
    leaving: Callable[[str], None] = lambda level: None,
    on_kernel: OnKernel | None = None,
    on_pass: Callable[[str], None] = lambda name: None,
) -> None:
    """Runs the rest of the pipeline for a `kind` of target, or for the interpreter if it is None.

    It stops at the end of the level `to`. `leaving` is called at the end of each earlier one.
    `on_kernel` gets a CPU's kernels one by one, so that the C compiler need not wait for the last.
    `on_pass` is told the name of each pass as it starts.
    """
    context, level = new_context(), "grad"
    start = LEVELS.index(level_of(module))
    for each in pipeline(kind):
        is_due = LEVELS.index(level) >= start
        if each.name in _MAKES:
            if level == to:
                return
            if is_due:
                leaving(level)
            level = _MAKES[each.name]
        if is_due:
            on_pass(each.name)
            extras = [on_kernel] if each.name == "lower-to-simd" else []
            apply_pass(each, context, module, *extras)


def apply_pass(each: ModulePass, context: Context, module: ModuleOp, *extras: Any) -> None:
    """Runs a pass. An op that it cannot build, such as one past a limit, is a `CompileError`."""
    try:
        each.apply(context, module, *extras)
    except Error:
        raise
    except DiagnosticException as error:
        raise CompileError(module.ops.last, f"'{each.name}' failed: {error}") from error


def pipeline(kind: str | None) -> list[ModulePass]:
    if kind is None:  # no optimizing pass, so that the oracle shares none of their faults
        from .sparse import ExploitSparsity, LowerSparse  # they give sparse matrices their meaning

        *imports, autodiff = (PASSES[name]()() for name in (*IMPORT_PASSES, "autodiff"))
        return [*imports, ExploitSparsity(gathers=False), autodiff, LowerSparse(gathers=False)]
    return PASSES[f"to-{kind}"]()().passes()  # pyright: ignore[reportAttributeAccessIssue]
