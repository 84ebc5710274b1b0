"""What both lowering passes do around their strategies: replace each kernel of a module."""

from __future__ import annotations

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects import kern, shared
from ...dialects.diagnostics import CompileError
from ..nests import Buffer, Kernel
from .code import Code


def lower_kernels(
    module: ModuleOp,
    lower: Callable[[kern.KernelOp, Kernel], Operation],
    lower_foreach: Callable[[kern.ForeachOp], Operation],
) -> None:
    """Replaces each `kern.kernel` and each `kern.foreach` by what its function makes of it."""
    for op in list(module.ops):
        if isinstance(op, kern.ForeachOp):
            lowered = lower_foreach(op)
        elif isinstance(op, kern.KernelOp):
            lowered = lower(op, Kernel.read(op))
        else:
            continue
        lowered.location = op.location
        module.body.block.insert_op_before(lowered, op)
        op.detach()
    if call := next((op for op in module.walk() if isinstance(op, kern.CallOp)), None):
        raise CompileError(call, "this call has no buffers yet", hint="run 'plan-memory' first")
    shared.number_failures(module)


def memory_of(code: Code, op: kern.KernelOp, kernel: Kernel) -> dict[Buffer, SSAValue]:
    """The parameter of the new kernel for each buffer. It takes the name of the old one."""
    for new, old in zip(code.buffers, op.body.block.args, strict=True):
        new.name_hint = old.name_hint
    return dict(zip(kernel.buffers, code.buffers, strict=True))
