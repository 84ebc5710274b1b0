"""Prints `simt` kernels as CUDA C++, on the types and intrinsics of `cuda.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue

from ..dialects import shared, simt
from ..dialects.registers import element_of, register_of
from ..dialects.types import F32, F64, DType, count_of
from .printer import Printer, prints
from .source import Source

_WHOLE_WARP = "0xffffffff"
_SHUFFLES = {"from": "__shfl_sync", "xor": "__shfl_xor_sync", "up": "__shfl_up_sync"}


def print_cuda(module: ModuleOp) -> Source:
    """The CUDA source of a module's `simt` kernels."""
    printer = CudaPrinter()
    kernels = printer.kernels(module, simt.KernelOp)
    aliases = (f"typedef Vector<{t}, {n}> {t}x{n};\n" for t, n in sorted(printer.vectors))
    return Source("".join((cuda_header(printer.has_pipelines), "\n", *aliases)), kernels)


@cache
def cuda_header(has_pipelines: bool = False) -> str:
    names = ["cuda.cuh", *["cuda_pipelines.cuh"] * has_pipelines]
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


def _is_local(buffer: SSAValue) -> bool:
    return isinstance(buffer.owner, shared.LocalOp)


def _uniform(mask: SSAValue | None) -> SSAValue | None:
    """The condition, if a mask has one for all of its lanes."""
    return mask.owner.input if mask and isinstance(mask.owner, shared.SplatOp) else None


class CudaPrinter(Printer):
    LANGUAGE = "CUDA"

    def __init__(self) -> None:
        super().__init__()
        self.vectors: set[tuple[str, int]] = set()
        self.has_pipelines = False

    def kernel(self, op: simt.KernelOp) -> None:
        buffers = op.body.block.args
        parameters = ", ".join(["const u64 *table", *(f"u64 ref{n}" for n in range(len(buffers)))])
        self.line(f"// grid {op.grid.data}, shared memory {op.room} bytes")
        bounds = f"{op.block.data}, {op.resident.data}" if op.resident else op.block.data
        cluster = f"__cluster_dims__({op.cluster.data}, 1, 1) " if op.cluster else ""
        self.line(f'extern "C" __global__ void {cluster}__launch_bounds__({bounds})')
        with self.braces(f"{op.sym_name.data}({parameters})"):
            for place, buffer in enumerate(buffers):
                address = (
                    f"bl_global<{self.element_name(buffer)}>(table, ref{place}, {count_of(buffer)})"
                )
                self.line(f"auto {self.name(buffer, 'p')} = {address};")
            self.block(op.body.block)

    def type_name(self, type: Attribute) -> str:
        element, lanes = register_of(type)
        if lanes > 1:
            self.vectors.add((element.name, lanes))
        return super().type_name(type)

    def function(self, name: str, dtype: DType) -> str:
        return "exp2_f32" if (name, dtype) == ("exp2", F32) else super().function(name, dtype)

    def lane(self, vector: SSAValue, lane: int) -> str:
        return f"{self[vector]}.at[{lane}]"

    def pack(self, type: Attribute, lanes: Sequence[str]) -> str:
        element = register_of(type)[0]
        if not element.is_float and element.bits < 32:  # braces allow no narrowing from int
            lanes = [f"({element})({lane})" for lane in lanes]
        elif element.is_float and element.bits == 16:
            lanes = [lane if "?" not in lane else f"({element})({lane})" for lane in lanes]
        return super().pack(type, lanes)

    def print_constant(self, op: arith.ConstantOp) -> None:
        super().print_constant(op)
        if element_of(op.result) is F64 and not any(map(str.isdigit, text := self[op.result])):
            self.names[id(op.result)] = f"(f64){text}"  # or C++ would pick an f32 overload

    # Memory.

    def read(self, type: Attribute, buffer: SSAValue, at: str) -> str:
        lanes = register_of(type)[1]
        if not _is_local(buffer):
            return f"load{f'<{lanes}>' if lanes > 1 else ''}({self[buffer]}, {at})"
        if lanes == 1:
            return f"{self[buffer]}[{at}]"
        return self.type_name(type) + self.pack(type, self._elements(buffer, at, lanes))

    def write(self, type: Attribute, buffer: SSAValue, at: str, value: str) -> str:
        lanes = register_of(type)[1]
        if not _is_local(buffer):
            return f"store({self[buffer]}, {at}, {value})"
        if lanes == 1:
            return f"{self[buffer]}[{at}] = {value}"
        elements = self._elements(buffer, at, lanes)
        return ", ".join(f"{each} = {value}.at[{n}]" for n, each in enumerate(elements))

    def _elements(self, local: SSAValue, at: str, lanes: int) -> list[str]:
        return [f"{self[local]}[{at}{f' + {n}' if n else ''}]" for n in range(lanes)]

    def print_local(self, op: shared.LocalOp) -> None:
        name = self.name(op.result, "local")
        self.line(f"{self.element_name(op.result)} {name}[{count_of(op.result)}];")

    def print_splat(self, op: shared.SplatOp) -> None:
        """A splat that only masks loads and stores is printed there, as their one condition."""
        users = (use.operation for use in op.result.uses)
        if not all(
            isinstance(x, shared.LoadOp | shared.StoreOp) and x.mask is op.result for x in users
        ):
            super().print_splat(op)

    def print_load(self, op: shared.LoadOp) -> None:
        if (condition := _uniform(op.mask)) is None:
            return super().print_load(op)
        read = self.read(op.result.type, op.buffer, self.position(op.index, op.offset))
        self.define(op.result, f"{self[condition]} ? {read} : {self.type_name(op.result.type)}{{}}")

    def print_store(self, op: shared.StoreOp) -> None:
        if (condition := _uniform(op.mask)) is None:
            return super().print_store(op)
        at = self.position(op.index, op.offset)
        self.line(
            f"if ({self[condition]}) {self.write(op.value.type, op.buffer, at, self[op.value])};"
        )

    @prints(shared.ResolveOp)
    def print_resolve(self, op: shared.ResolveOp) -> None:
        address = (
            f"bl_global<{self.element_name(op.result)}>(table, {self[op.ref]}, {self[op.count]})"
        )
        self.line(f"auto {self.name(op.result, 'p')} = {address};")

    @prints(simt.SharedOp)
    def print_shared(self, op: simt.SharedOp) -> None:
        address = (
            f"bl_shared<{self.element_name(op.result)}>({op.offset.data}, {count_of(op.result)})"
        )
        self.line(f"auto {self.name(op.result, 'shared')} = {address};")

    @prints(simt.AsyncCopyOp)
    def print_async_copy(self, op: simt.AsyncCopyOp) -> None:
        places = (op.destination, op.destination_index, op.source, op.source_index)
        operands = ", ".join(
            (*(self[each] for each in places), self[op.mask] if op.mask else "true")
        )
        self.line(f"async_copy<{op.count.data}>({operands});")

    @prints(simt.AsyncCommitOp)
    def print_async_commit(self, op: simt.AsyncCommitOp) -> None:
        self.line("async_commit();")

    @prints(simt.AsyncWaitOp)
    def print_async_wait(self, op: simt.AsyncWaitOp) -> None:
        self.line(f"async_wait<{op.pending.data}>();")

    # Threads and warps.

    @prints(simt.ThreadOp, simt.BlockOp)
    def print_identifier(self, op: simt.ThreadOp | simt.BlockOp) -> None:
        stem = op.name.removeprefix("simt.")
        self.line(f"i32 {self.name(op.result, stem)} = {stem}Idx.x;")

    @prints(simt.AnnounceOp)
    def print_announce(self, op: simt.AnnounceOp) -> None:
        self.line(f"bl_announce(table, {op.number.data});")

    @prints(simt.BarrierOp)
    def print_barrier(self, op: simt.BarrierOp) -> None:
        self.line("__syncthreads();")

    @prints(simt.GridBarrierOp)
    def print_grid_barrier(self, op: simt.GridBarrierOp) -> None:
        self.line("grid_barrier();")

    @prints(simt.WarpBarrierOp)
    def print_warp_barrier(self, op: simt.WarpBarrierOp) -> None:
        self.line("__syncwarp();")

    @prints(simt.ExchangeOp)
    def print_exchange(self, op: simt.ExchangeOp) -> None:
        element = element_of(op.input)
        word = f"({'i32' if element.bits < 32 else element}){self[op.input]}"
        self.define(
            op.result, f"{_SHUFFLES[op.mode.data]}({_WHOLE_WARP}, {word}, {self[op.amount]})"
        )

    @prints(simt.BallotOp)
    def print_ballot(self, op: simt.BallotOp) -> None:
        self.define(op.result, f"__ballot_sync({_WHOLE_WARP}, {self[op.condition]})")

    @prints(simt.LoadMatricesOp)
    def print_load_matrices(self, op: simt.LoadMatricesOp) -> None:
        name = "load_transposed_matrices" if op.transposed else "load_matrices"
        self.define(op.result, f"{name}({self[op.buffer]}, {self[op.index]})")

    @prints(simt.MmaOp)
    def print_mma(self, op: simt.MmaOp) -> None:
        operands = ", ".join(self[each] for each in op.operands)
        self.define(op.result, f"mma_{op.precision.data}({operands})")

    # Warpgroups.

    @prints(simt.PublishOp, simt.GroupCommitOp)
    def print_group_mark(self, op: simt.PublishOp | simt.GroupCommitOp) -> None:
        self.line(f"{op.name.removeprefix('simt.')}();")

    @prints(simt.GroupBeginOp)
    def print_group_begin(self, op: simt.GroupBeginOp) -> None:
        self.line(f"group_begin({self[op.sums]});")

    @prints(simt.GroupMmaOp)
    def print_group_mma(self, op: simt.GroupMmaOp) -> None:
        lhs = self[op.lhs]
        if op.lhs_index is not None:
            lhs = f"matrix({lhs}, {self[op.lhs_index]}, 0)"
        rhs = f"matrix({self[op.rhs]}, {self[op.rhs_index]}, {op.across.data if op.across else 0})"
        ways = ", ".join(str(int(each is not None)) for each in (op.down, op.across, op.fresh))
        self.line(f"group_mma_{self.element_name(op.rhs)}<{ways}>({self[op.sums]}, {lhs}, {rhs});")

    @prints(simt.GroupWaitOp)
    def print_group_wait(self, op: simt.GroupWaitOp) -> None:
        self.line(f"group_wait<{op.pending.data}>({self[op.sums]});")

    # Pipelines.

    @prints(simt.PipelineOp)
    def print_pipeline_op(self, op: simt.PipelineOp) -> None:
        """A call of the function that has the op's name, with its operands in their order."""
        self.has_pipelines = True
        operands, constants = [self[each] for each in op.operands], list[int]()
        kernel = simt.kernel_around(op)
        cluster = kernel.cluster.data if kernel and kernel.cluster else 1
        blocks = cluster if "everywhere" in op.properties else 1
        match op:
            case simt.MaxRegistersOp():
                constants = [int(op.action.data == "inc"), op.count.data]
            case simt.MbarrierInitOp():
                operands.append(str(op.arrivals.data))
            case simt.MbarrierArriveOp():
                constants = [blocks, op.bytes.data if op.bytes else 0]
            case simt.TensorMapOp():
                constants = [op.lines.data]
            case simt.TensorCopyOp():
                constants = [blocks]
            case _:
                pass
        template = f"<{', '.join(map(str, constants))}>" if constants else ""
        self.line(f"{op.name.removeprefix('simt.')}{template}({', '.join(operands)});")
