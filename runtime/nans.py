"""`check_nans`: when a result holds a NaN, the interpreter runs the call again to find its line."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..dialects.ten import public_functions
from .array import Array
from .operands import Leaf
from .programs import Interpreted, given_up_after

if TYPE_CHECKING:
    from .executable import Executable


def run_checked(executable: Executable, leaves: Sequence[Leaf]) -> list[Array]:
    """Donated arguments are copied, and given up only once the results have passed."""
    with given_up_after(leaves, executable.convention.donated):
        results = executable.program.run(leaves, ())
        if any(map(_has_nan, results)):
            _explain(executable, leaves)
    return results


def _has_nan(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind not in "biu" and bool(np.isnan(array).any())


def _explain(executable: Executable, leaves: Sequence[Leaf]) -> None:
    from ..passes.stages import lower

    module = executable.module("grad")
    lower(module, None)
    Interpreted(public_functions(module)[0], check_nans=True).run(leaves, ())
    for at, leaf in enumerate(leaves):
        if _has_nan(leaf):
            name = executable.convention.name(at)
            raise FloatingPointError(f"a result holds a NaN, and so did {name} before the call")
    raise FloatingPointError(
        "a result holds a NaN that no op makes on the numpy target: it is a constant of the "
        "program, or comes of a sum that overflows only in the compiled order"
    )
