"""Whether a schedule, which may have been written by hand, is one that a CPU's strategy takes."""

from __future__ import annotations

from dataclasses import fields

from ...dialects.registers import LANE_COUNTS
from ..nests import Dot, Nest, form_of
from ..nests.attention_blocks import Blocking
from ..nests.matrices import Matrices
from ..nests.product_blocks import Tiling

_NUMBERS = {
    "rows": ["inner", "lanes", "unroll", "pieces", "tasks"],
    "columns": ["inner", "lanes", "owners", "tasks"],
    "squares": ["lanes", "side", "tasks"],
    "product": [each.name for each in fields(Tiling)],
    "attention": [each.name for each in fields(Blocking)],
}
_MAY_BE_ZERO = ("inner", "swap", "packs_left", "packs_right", "copies_left", "by_rows")
_UNSUITED = "its strategy does not suit the nest"


def problem_with(nest: Nest) -> str | None:
    """What is wrong with the nest's schedule. It does not prove that the numbers cover the nest."""
    assert nest.schedule is not None
    strategy, numbers = nest.schedule.strategy, nest.schedule.numbers
    if strategy not in _NUMBERS:
        return f"a CPU has no strategy '{strategy}'"
    if set(numbers) != set(_NUMBERS[strategy]):
        return f"on a CPU, '{strategy}' takes {', '.join(_NUMBERS[strategy])}"
    allowed = {"lanes": (1, *LANE_COUNTS), "inner": range(len(nest.axes) + 1)}
    for name, number in numbers.items():
        if number < (name not in _MAY_BE_ZERO) or number not in allowed.get(name, [number]):
            return f"{name} cannot be {number}"
    if strategy == "squares":
        return _UNSUITED if nest.foldings or len(nest.axes) < 2 else None
    if strategy in ("rows", "columns"):
        return _UNSUITED if nest.of_type(Dot) else None
    if isinstance(form := form_of(nest), str):
        return form
    if strategy == "product" and form.product is not None:
        tiling = Tiling(**numbers)
        matrices = Matrices.of(nest, bool(tiling.swap))
        if tiling.terms != tiling.depth and not tiling.terms < tiling.depth == matrices.length:
            return "terms must equal depth, or be fewer where depth is all of K"
        needed = tiling.scratch_layout(matrices)[-1]
    elif strategy == "attention" and form.attention is not None:
        needed = sum(Blocking(**numbers).scratch_sizes(form.attention).values())
    else:
        return _UNSUITED
    has_room = needed <= (nest.scratch.count if nest.scratch else 0)
    return None if has_room else f"each thread needs {needed} elements of scratch"
