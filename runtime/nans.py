"""`check_nans`: when a result holds a NaN, the interpreter runs the call again to find its line."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ..dialects.ten import public_functions
from .array import Array
from .operands import Leaf
from .programs import Interpreted, Program, given_up_after


def run_checked(
    program: Program,
    leaves: Sequence[Leaf],
    donated: Collection[int],
    module_at: Callable[[str], ModuleOp],
    argument_name: Callable[[int], str],
) -> list[Array]:
    """Donated arguments are copied, and given up only once the results have passed."""
    with given_up_after(leaves, donated):
        results = program.run(leaves, ())
        if any(map(_has_nan, results)):
            _explain(module_at("grad"), leaves, argument_name)
    return results


def _has_nan(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind not in "biu" and bool(np.isnan(array).any())


def _explain(module: ModuleOp, leaves: Sequence[Leaf], argument_name: Callable[[int], str]) -> None:
    from ..passes.stages import lower

    lower(module, None)
    Interpreted(public_functions(module)[0], check_nans=True).run(leaves, ())
    for at, leaf in enumerate(leaves):
        if _has_nan(leaf):
            name = argument_name(at)
            raise FloatingPointError(f"a result holds a NaN, and so did {name} before the call")
    raise FloatingPointError(
        "a result holds a NaN that no op makes on the numpy target: it is a constant of the "
        "program, or comes of a sum that overflows only in the compiled order"
    )
