"""The call graph of a module, in StableHLO or in `ten`."""

from collections.abc import Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from ..dialects.diagnostics import CompileError

MAX_INLINED_OPS = 1_000_000
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def callee_of(op: Operation) -> str | None:
    symbol = op.get_attr_or_prop(_CALLEES[op.name]) if op.name in _CALLEES else None
    return symbol.root_reference.data if isinstance(symbol, SymbolRefAttr) else None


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
            own = sum(op.next_op is not None and op.name not in _CALLEES for op in ops)
            sizes[name] = own + sum(sizes[callee] for callee in graph[name])
            if graph[name] and sizes[name] > MAX_INLINED_OPS:
                raise CompileError(
                    functions[name],
                    f"@{name} has more than {MAX_INLINED_OPS:,} ops once its calls are inlined",
                    hint="write the repetition as a loop, such as 'ten.scan'",
                )
        order.done(*ready)
