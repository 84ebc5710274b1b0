"""The `lower-to-simd` pass: scheduled nests as tasks of vector code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects import kern, simd
from ...dialects.index import Index
from ...dialects.target import Target, target_of
from ..lowering import Code
from ..lowering.kernels import check_schedules, lower_kernels, memory_of
from ..lowering.points import Point
from ..nests import Kernel, Nest
from .attention import lower_attention
from .columns import lower_columns
from .foreach import foreach_kernel
from .product import lower_product
from .rows import lower_rows
from .squares import lower_squares
from .streaming import stream, streamed
from .validity import problem_with

STRATEGIES: dict[str, Callable[[Point, Nest, Index], None]] = {
    "rows": lower_rows,
    "columns": lower_columns,
    "squares": lower_squares,
    "product": lower_product,
    "attention": lower_attention,
}
"""Each writes the code of one task of a nest, from a point at which no axis is bound."""


@dataclass(frozen=True)
class LowerToSimd(ModulePass):
    """Turns each scheduled kernel into loops over vectors, for the CPU."""

    name = "lower-to-simd"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_kernels(op, partial(_lower, target_of(op) or Target()), foreach_kernel)


def _lower(target: Target, op: kern.KernelOp, kernel: Kernel) -> simd.KernelOp:
    check_schedules(op, kernel, "cpu", problem_with)
    code = Code(simd.SHARED, op.body.block.arg_types)
    code.location = op.location
    memory = memory_of(code, op, kernel)
    schedules = [nest.schedule for nest in kernel.nests if nest.schedule]
    # Nests that are too small to split are too small to wake a thread for.
    together = all(schedule["tasks"] == 1 for schedule in schedules)
    total = 1 if together else sum(schedule["tasks"] for schedule in schedules)
    task, first = code.identifier(simd.TaskOp, total), 0
    for nest, schedule in zip(kernel.nests, schedules, strict=True):
        count = schedule["tasks"]
        with code.portion(task, first, count) as own:
            STRATEGIES[schedule.strategy](Point(code, memory), nest, own)
        first += 0 if together else count
    for buffer in streamed(kernel, target):
        stream(memory[buffer])
    return simd.KernelOp(op.sym_name.data, code.finish(), total)
