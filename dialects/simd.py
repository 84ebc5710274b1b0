"""The `simd` dialect: kernels for CPUs, as tasks of vector code that a pool of threads runs.

simd.kernel @double(%x: memref<64xf32>, %y: memref<64xf32>) tasks 4 {
  %task = simd.task : i64
  %c16 = arith.constant 16 : i64
  %at = arith.muli %task, %c16 : i64
  %v = simd.load %x[%at] : vector<16xf32>
  %twice = arith.addf %v, %v : vector<16xf32>
  simd.store %twice to %y[%at]
}
"""

from xdsl.ir import Block, Dialect
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def

from . import shared
from .base import Int, require
from .registers import check_buffer, element_of, lanes_of, register
from .types import F32, I32, I64, count_of


@irdl_op_definition
class KernelOp(shared.KernelOp):
    """A function of flat buffers, run once for each task, in any order and on any thread."""

    name = "simd.kernel"
    tasks = prop_def(Int)
    SYNTAX = "tasks $tasks"

    def __init__(self, name: str, body: Block, tasks: int) -> None:
        self.setup_kernel(name, body, tasks=Int(tasks))

    def verify_(self) -> None:
        super().verify_()
        require(0 <= self.tasks.data < 1 << 31, "a kernel has 0 to 2^31 - 1 tasks")


@irdl_op_definition
class TaskOp(shared.PureOp):
    """The number of the running task."""

    name = "simd.task"

    def verify_(self) -> None:
        self.expect(I64.type)


@irdl_op_definition
class WorkerOp(shared.PureOp):
    """The number of the thread that runs this task, below the target's `threads`."""

    name = "simd.worker"

    def verify_(self) -> None:
        self.expect(I64.type)


@irdl_op_definition
class PrefetchOp(shared.Instruction):
    """Asks for the cache line of an element in L2, which may lie outside the buffer."""

    name = "simd.prefetch"
    buffer = operand_def()
    index = operand_def()
    offset = opt_prop_def(Int)
    SYNTAX = "$buffer[$index{ + $offset}]"

    def verify_(self) -> None:
        shared.check_access(self.buffer, self.index)


@irdl_op_definition
class StreamOp(shared.Instruction):
    """A store that may go past the caches. The kernel must not read the buffer."""

    name = "simd.stream"
    value = operand_def()
    buffer = operand_def()
    index = operand_def()
    offset = opt_prop_def(Int)
    SYNTAX = "$value to $buffer[$index{ + $offset}]"

    def verify_(self) -> None:
        shared.check_access(self.buffer, self.index, self.value)
        require(lanes_of(self.value) > 1, "only a vector can be streamed")


@irdl_op_definition
class EvictOp(shared.Instruction):
    """Changes nothing, but leaves no vector in a register, so that the next loop has them all."""

    name = "simd.evict"


@irdl_op_definition
class HoldOp(shared.Instruction):
    """Its operand, in a register. A C compiler may otherwise load it again for each use."""

    name = "simd.hold"
    input = operand_def()
    result = result_def()
    SYNTAX = "$input"

    def verify_(self) -> None:
        self.expect(self.input.type)


@irdl_op_definition
class DotPairsOp(shared.PureOp):
    """Each i32 is two halves. Adds the low ones' product and the high ones' to `sums`.

    The halves are signed integers, or bf16 if the sums are f32. Then subnormals may count as zero.
    """

    name = "simd.dot_pairs"
    lhs = operand_def()
    rhs = operand_def()
    sums = operand_def()
    SYNTAX = "$lhs, $rhs, $sums"

    def verify_(self) -> None:
        is_vector = element_of(self.lhs) is I32 and lanes_of(self.lhs) > 1
        require(is_vector and self.lhs.type == self.rhs.type, "it takes two like vectors of i32")
        allowed = (register(each, lanes_of(self.lhs)) for each in (I32, F32))
        require(self.sums.type in allowed, "the sums must be as many i32 or f32")
        self.expect(self.sums.type)


@irdl_op_definition
class ViewOp(shared.PureOp):
    """The memory of a buffer as elements of another type."""

    name = "simd.view"
    buffer = operand_def()
    SYNTAX = "$buffer"

    def verify_(self) -> None:
        before, after = (
            check_buffer(x.type).bytes * count_of(x) for x in (self.buffer, self.result)
        )
        require(after <= before, f"the view has {after} bytes, but the buffer only {before}")


SHARED = shared.stamp("simd")
Simd = Dialect(
    "simd",
    [
        KernelOp,
        TaskOp,
        WorkerOp,
        PrefetchOp,
        StreamOp,
        EvictOp,
        HoldOp,
        DotPairsOp,
        ViewOp,
        *SHARED.values(),
    ],
)
