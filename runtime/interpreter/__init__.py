"""The `numpy` target: runs `ten` ops one at a time. It is the oracle for the other targets.

A value is a NumPy array, often a view, and is never written once it exists.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import ten
from ...dialects.diagnostics import CompileError, describe
from ...dialects.extension import ExtensionOp
from ...dialects.interfaces import HasRegionFlow
from . import attention, routing  # noqa: F401 (they register their rules)
from .numerics import Array
from .rules import RULES, rule

__all__ = ["RULES", "evaluate", "interpret", "rule", "run_block"]


def interpret(
    program: ModuleOp | FuncOp, arguments: Sequence[Array], *, check_nans: bool = False
) -> list[Array]:
    """Runs a function, or a module's public one. The results are contiguous and the caller's.

    With `check_nans`, the first op that makes a NaN out of none raises `FloatingPointError`.
    """
    if isinstance(program, ModuleOp):
        program = ten.public_functions(program)[0]
    results = run_block(program.body.block, arguments, check_nans)
    taken = {id(argument) for argument in arguments}
    for position, result in enumerate(results):
        if id(result) in taken or not (result.flags.owndata and result.flags.c_contiguous):
            results[position] = np.array(result, order="C")
        taken.add(id(result))
    return results


def run_block(block: Block, arguments: Sequence[Array], check_nans: bool = False) -> list[Array]:
    """The operands of the block's terminator. Each value is dropped after its last use."""
    *ops, terminator = block.ops
    last_user = {operand: op for op in block.ops for operand in op.operands}
    values: dict[SSAValue, Array] = dict(zip(block.args, arguments, strict=True))
    for op in ops:
        inputs = [values[operand] for operand in op.operands]
        for operand in op.operands:
            if last_user[operand] is op:
                values.pop(operand, None)
        outputs = zip(op.results, evaluate(op, inputs, check_nans), strict=True)
        values.update((result, array) for result, array in outputs if result in last_user)
    return [values[operand] for operand in terminator.operands]


def evaluate(op: Operation, inputs: Sequence[Array], check_nans: bool = False) -> list[Array]:
    """The results of one op. They may be read-only views of `inputs`."""
    if (function := RULES.get(type(op))) is None:
        if isinstance(op, ExtensionOp):
            return run_block(op.expansion(), inputs, check_nans)
        hint = "it runs `ten` ops, so give it the program as it is before `fuse`"
        raise CompileError(op, f"the numpy target cannot run '{op.name}'", hint=hint)
    if isinstance(op, HasRegionFlow):
        return list(function(op, partial(run_block, check_nans=check_nans), *inputs))
    with np.errstate(all="ignore"):
        made = function(op, *inputs)
    outputs = list(made) if isinstance(made, list | tuple) else [np.asarray(made)]
    if check_nans and inputs and _has_nan(outputs) and not _has_nan(inputs):
        raise FloatingPointError(f"{describe(op)}: error: '{op.name}' made the first NaN")
    return outputs


def _has_nan(arrays: Sequence[Array]) -> bool:
    return any(np.any(array != array) for array in arrays)
