"""The `lower-to-simt` pass: scheduled nests as the code of one GPU thread, by `targets/cuda/`."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects import host, kern, simt
from ..dialects.base import Int
from ..dialects.diagnostics import CompileError
from ..dialects.index import Var
from ..dialects.sizes import Dim, bound, divisor_of
from ..dialects.target import CUDA, Target, target_of
from ..dialects.types import I8, I32, is_static, real_bytes_of
from .lowering.kernels import lower_kernels, memory_of
from .lowering.points import Point
from .nests import Buffer, Dataflow, Kernel, KernelTable, Nest
from .targets.cuda import BACKEND
from .targets.cuda.cells import Cells
from .targets.cuda.pieces import CudaPieces
from .targets.cuda.sizing import BLOCK, VECTOR_BYTES
from .targets.cuda.threads import Operand, Threads


class LowerToSimt(ModulePass):
    """Turns each scheduled kernel into blocks of threads, for CUDA.

    Copies become kernels too, since only a kernel can find its addresses in the call's table.
    """

    name = "lower-to-simt"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op) or CUDA
        _launch_copies(op)
        given: defaultdict[tuple[str, int], list[SSAValue]] = defaultdict(list)
        programs = (each for each in op.ops if isinstance(each, host.ProgramOp))
        for launch in (x for each in programs for x in each.walk() if isinstance(x, host.LaunchOp)):
            for position, buffer in enumerate(launch.buffers):
                given[launch.kernel.root_reference.data, position].append(buffer)
        lower_kernels(op, partial(_lower, target, given), partial(_lower_foreach, target))
        kernels = (each for each in op.ops if isinstance(each, simt.KernelOp))
        for number, kernel in enumerate(kernels, 1):
            if isinstance(first := kernel.body.block.first_op, simt.AnnounceOp):
                first.number = Int(number)


def _operand(buffers: Sequence[SSAValue]) -> Operand:
    """From the buffers that a kernel's launches pass at one position."""
    slices = (real_bytes_of(x) for x in buffers if isinstance(x.owner, host.SliceOp))
    is_whole = all(isinstance(x.owner, host.TemporaryOp) or is_static(x) for x in buffers)
    return Operand(math.gcd(VECTOR_BYTES, *map(divisor_of, slices)), is_whole)


def _lower(
    target: Target,
    given: Mapping[tuple[str, int], Sequence[SSAValue]],
    op: kern.KernelOp,
    kernel: Kernel,
) -> tuple[simt.KernelOp, list[Dim]]:
    name, arguments = op.sym_name.data, op.body.block.args
    strategies = BACKEND.read(op, kernel, target)
    operands = [_operand(given[name, position]) for position in range(len(arguments))]
    threads = max((each.threads for each in strategies), default=BLOCK)
    cluster = max((each.cluster_blocks for each in strategies), default=1)
    code = Threads(op.body.block.arg_types, threads, operands, op.location, target)
    memory = memory_of(code, op, kernel)

    # Nests side by side take consecutive ranges of the grid, and use what their real sizes need.
    ends = list(itertools.accumulate((each.blocks for each in strategies), initial=0))
    block = code.identifier(simt.BlockOp, ends[-1], I32)
    for nest, strategy, first in zip(kernel.nests, strategies, ends):
        with code.portion(block, first, strategy.grid(nest)) as own, code.shared_scope():
            strategy.lower(code, Point(code, memory), nest, own)
    if code.shared_bytes > target.shared_bytes:
        problem = f"the schedule needs {code.shared_bytes} bytes of shared memory"
        raise CompileError(op, problem, hint=f"a block has {target.shared_bytes}")
    resident = min(code.resident, target.shared_bytes // max(code.shared_bytes, 1))
    if ends[-1] <= target.threads and any(each.wants_registers for each in strategies):
        resident = 1  # no two blocks share a multiprocessor, so each may use all its registers
    shape = ends[-1], threads, code.shared_bytes, resident, cluster
    return simt.KernelOp(name, code.finish(), *shape), code.dims


def _lower_foreach(target: Target, op: kern.ForeachOp) -> simt.KernelOp:
    launch = BACKEND.read_foreach(op, target)
    first = launch.strategies[0]  # others share its launch only if they are of its kind
    assert isinstance(first, CudaPieces)
    code = Threads(launch.parameter_types, first.threads, [Operand()] * 2, op.location, target)
    launch.lower(code, code.identifier(simt.BlockOp, launch.grid, I32))
    shape = launch.grid, first.threads, code.shared_bytes
    resident = int(first.is_cooperative)  # a block that is alone may use all the registers
    return simt.KernelOp(
        op.sym_name.data, code.finish(), *shape, resident, cooperative=first.is_cooperative
    )


def _launch_copies(module: ModuleOp) -> None:
    programs = [op for op in module.ops if isinstance(op, host.ProgramOp)]
    table = KernelTable(module)
    names: dict[int, str] = {}
    for copy in [op for each in programs for op in each.walk() if isinstance(op, host.CopyOp)]:
        if nbytes := real_bytes_of(copy.source):
            if nbytes not in names:
                names[nbytes] = table.name_of(_copy_kernel(nbytes))
            launch = host.LaunchOp(names[nbytes], [copy.source], [copy.destination])
            launch.location = copy.location
            assert copy.parent is not None
            copy.parent.insert_op_before(launch, copy)
        copy.detach()
        copy.erase()


def _copy_kernel(nbytes: int) -> Kernel:
    dtype, flow = I8 if divisor_of(nbytes) % 4 else I32, Dataflow()
    i = Var("i", nbytes // dtype.bytes)
    source, destination = (Buffer(bound(i.extent), dtype) for _ in range(2))
    store = flow.store(destination, i.index, flow.load(source, i.index))
    return Kernel.around([Cells.for_nest(Nest((i,) if i.extent != 1 else (), (store,)))])
