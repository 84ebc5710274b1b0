"""The call graph of a module, in StableHLO or in `ten`."""

from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from ..dialects.diagnostics import CompileError
from ..dialects.foreign import format_of

MAX_INLINED_OPS = 1_000_000


def callee_of(op: Operation) -> str | None:
    """The name of the function that `op` calls, if it is a call."""
    if isinstance(op, CallOp):
        return op.callee.root_reference.data
    return foreign.callee_of(op) if (foreign := format_of(op.name)) else None


def call_graph(functions: Mapping[str, FuncOp]) -> dict[str, list[str]]:
    """For each function, the callee of each of its calls of `functions`."""
    return {
        name: [callee for op in function.walk() if (callee := callee_of(op) or "") in functions]
        for name, function in functions.items()
    }


def check_inlined_sizes(functions: Mapping[str, FuncOp]) -> None:
    """Refuses inlining that would grow without measure, before any is done.

    Calls and returns leave no op, and do not count. Recursion is for the caller to refuse.
    """
    graph, sizes = call_graph(functions), dict[str, int]()
    order = TopologicalSorter(graph)
    with suppress(CycleError):  # it still gives the functions that do not lead into the cycle
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            ops = functions[name].body.walk()
            own = sum(op.next_op is not None and callee_of(op) is None for op in ops)
            sizes[name] = own + sum(sizes[callee] for callee in graph[name])
            if graph[name] and sizes[name] > MAX_INLINED_OPS:
                raise CompileError(
                    functions[name],
                    f"@{name} has more than {MAX_INLINED_OPS:,} ops once its calls are inlined",
                    hint="write the repetition as a loop, such as 'ten.scan'",
                )
        order.done(*ready)
