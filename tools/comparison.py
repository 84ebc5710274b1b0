"""Whether two arrays agree within the rounding of their type."""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ..dialects.types import dtype_of
from ..passes.editing import terminator

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


def tolerances_of(function: FuncOp) -> list[dict[str, float]]:
    """For each result, the tolerance of the narrowest float that it is computed from."""
    found: dict[SSAValue, float] = {}
    for op in function.body.block.ops:
        made = (dtype_of(each).numpy_name for inner in op.walk() for each in inner.results)
        known = [
            *(TOLERANCES.get(name, 0) for name in made),
            *(found.get(x, 0) for x in op.operands),
        ]
        found |= dict.fromkeys(op.results, max(known, default=0))
    results = terminator(function.body.block).operands
    return [{name: max(own, found.get(x, 0)) for name, own in TOLERANCES.items()} for x in results]


def difference(
    actual: np.ndarray, expected: np.ndarray, tolerances: Mapping[str, float] = TOLERANCES
) -> str | None:
    """How the arrays differ, or None. Integers must be equal, and NaN equals NaN.

    A float may be off by the tolerance's share of its own size plus of the median size, since a
    sum that cancels has the error of its terms.
    """
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return (
            f"it is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        )
    if (tolerance := tolerances.get(actual.dtype.name)) is None:
        wrong = actual != expected
    else:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        sizes = np.abs(expected[np.isfinite(expected)])
        slack = tolerance * np.median(sizes) if sizes.size else 0
        wrong = ~np.isclose(actual, expected, tolerance, slack, equal_nan=True)
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    first = f"at {list(map(int, at))} it is {actual[at]}, not {expected[at]}"
    return f"{np.count_nonzero(wrong)} of {wrong.size} elements differ; {first}"
