"""The functions of a module: which one is the entry, and which of its arguments are donated."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, i64
from xdsl.dialects.func import FuncOp

from ..diagnostics import CompileError

REPLACED_BY = "ten.replaced_by"
"""An argument's attribute: it is donated, and the result of this number takes its place."""
DONATED = "ten.donated"
"""An argument's attribute: it is donated, though no result can take its place."""


def is_public(function: FuncOp) -> bool:
    return function.sym_visibility is None or function.sym_visibility.data == "public"


def public_functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp) and is_public(op)]


def replaced_by(function: FuncOp) -> dict[int, int]:
    """For each donated argument, the position of the result that takes its place."""
    inputs, outputs = function.function_type.inputs.data, function.function_type.outputs.data
    found: dict[int, int] = {}
    taken: set[int] = set()
    for argument, (type, attributes) in enumerate(zip(inputs, function.arg_attrs or ())):
        if (attribute := attributes.data.get(REPLACED_BY)) is None:
            continue
        result = attribute.value.data if isinstance(attribute, IntegerAttr) else -1
        if not 0 <= result < len(outputs):
            problem = f"{REPLACED_BY} must be the number of one of the {len(outputs)} results"
        elif outputs[result] != type:
            problem = f"it is {type}, but result {result}, which replaces it, is {outputs[result]}"
        elif result in taken:
            problem = f"result {result} already replaces another argument"
        else:
            found[argument] = result
            taken.add(result)
            continue
        raise CompileError(function, f"argument {argument}: {problem}")
    return found


def donated_arguments(function: FuncOp) -> frozenset[int]:
    marked = (at for at, each in enumerate(function.arg_attrs or ()) if DONATED in each.data)
    return frozenset((*replaced_by(function), *marked))


def donate(function: FuncOp, results: Mapping[int, int]) -> None:
    """The inverse of `replaced_by`, for a function whose arguments have no attributes yet."""
    function.arg_attrs = ArrayAttr(
        DictionaryAttr({REPLACED_BY: IntegerAttr(results[at], i64)} if at in results else {})
        for at in range(len(function.args))
    )
