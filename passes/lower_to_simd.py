"""The `lower-to-simd` pass: scheduled nests as tasks of vector code, by `targets/cpu/`."""

from __future__ import annotations

from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects import kern, simd
from ..dialects.sizes import Dim
from ..dialects.target import Target, target_of
from .lowering import Code
from .lowering.kernels import OnKernel, lower_kernels, memory_of
from .lowering.points import Point
from .nests import Kernel
from .targets.cpu import BACKEND
from .targets.cpu.streaming import stream, streamed


class LowerToSimd(ModulePass):
    """Turns each scheduled kernel into loops over vectors, for the CPU."""

    name = "lower-to-simd"

    def apply(self, ctx: Context, op: ModuleOp, on_kernel: OnKernel | None = None) -> None:
        target = target_of(op) or Target()
        lower_kernels(op, partial(_lower, target), partial(_lower_foreach, target), on_kernel)


def _lower(target: Target, op: kern.KernelOp, kernel: Kernel) -> tuple[simd.KernelOp, list[Dim]]:
    strategies = BACKEND.read(op, kernel, target)
    code = Code(simd.SHARED, op.body.block.arg_types)
    code.location = op.location
    memory = memory_of(code, op, kernel)
    counts = [strategy.grid(nest) for strategy, nest in zip(strategies, kernel.nests)]
    # Nests that are too small to split are too small to wake a thread for: one task runs them all.
    together = all(count == 1 for count in counts)
    total = 1 if together else sum(counts)
    task, first = code.identifier(simd.TaskOp, total), 0
    for strategy, nest, count in zip(strategies, kernel.nests, counts, strict=True):
        with code.portion(task, first, count) as own:
            strategy.lower(code, Point(code, memory), nest, own)
        first += 0 if together else count
    for each in streamed(kernel, strategies, target):
        stream(memory[each])
    return simd.KernelOp(op.sym_name.data, code.finish(), total), code.dims


def _lower_foreach(target: Target, op: kern.ForeachOp) -> simd.KernelOp:
    launch = BACKEND.read_foreach(op, target)
    code = Code(simd.SHARED, launch.parameter_types)
    code.location = op.location
    launch.lower(code, code.identifier(simd.TaskOp, launch.grid))
    return simd.KernelOp(op.sym_name.data, code.finish(), launch.grid)
