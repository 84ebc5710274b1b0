"""The `simt` dialect: kernels for GPUs, as the code of one thread in a grid of blocks.

simt.kernel @reverse(%x: memref<32xf32>, %y: memref<32xf32>) grid 1 block 32 shared 128 {
  %tile = simt.shared at 0 : memref<32xf32>
  %thread = simt.thread : i32
  %v = simt.load %x[%thread] : f32
  simt.store %v to %tile[%thread]
  simt.barrier
  %c31 = arith.constant 31 : i32
  %other = arith.subi %c31, %thread : i32
  %w = simt.load %tile[%other] : f32
  simt.store %w to %y[%thread]
}

A vector in global or shared memory must lie at a multiple of its size, or of 16 bytes if that is
less. Every lane of a warp must reach a warp op together, and every thread of a block a barrier.
"""

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block, BlockArgument, Dialect, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)
from xdsl.utils.exceptions import VerifyException

from . import shared
from .base import Int, Word, flag, require, require_word
from .registers import check_buffer, register, register_of
from .types import BOOL, F32, I32, bytes_of, dtype_of

WARP = 32
MAX_BLOCKS = (1 << 31) - 1
MAX_THREADS = 1024
MAX_SHARED_BYTES = 99 << 10
"""The least that any GPU from sm_80 on gives a block."""


@irdl_op_definition
class KernelOp(shared.KernelOp):
    """A function of flat buffers, run by `grid` blocks of `block` threads.

    With `roomy`, the CUDA compiler spills no register to fit more blocks on a multiprocessor.
    """

    name = "simt.kernel"
    grid = prop_def(Int)
    block = prop_def(Int)
    shared_bytes = opt_prop_def(Int)
    roomy = opt_prop_def(UnitAttr)
    SYNTAX = "grid $grid block $block{ shared $shared_bytes}{ $roomy}"

    def __init__(
        self, name: str, body: Block, grid: int, block: int, shared_bytes: int, roomy: bool = False
    ) -> None:
        room = Int(shared_bytes) if shared_bytes else None
        self.setup_kernel(
            name, body, grid=Int(grid), block=Int(block), shared_bytes=room, roomy=flag(roomy)
        )

    @property
    def room(self) -> int:
        """Bytes of shared memory."""
        return self.shared_bytes.data if self.shared_bytes else 0

    def verify_(self) -> None:
        super().verify_()
        require(0 <= self.grid.data <= MAX_BLOCKS, "a grid has 0 to 2^31 - 1 blocks")
        require(0 < self.block.data <= MAX_THREADS, "a block has 1 to 1024 threads")
        require(0 <= self.room <= MAX_SHARED_BYTES, "a block has at most 99 KiB of shared memory")


@irdl_op_definition
class ThreadOp(shared.PureOp):
    """The number of this thread in its block."""

    name = "simt.thread"

    def verify_(self) -> None:
        self.expect(I32.type)


@irdl_op_definition
class BlockOp(shared.PureOp):
    """The number of this block in the grid."""

    name = "simt.block"

    def verify_(self) -> None:
        self.expect(I32.type)


@irdl_op_definition
class AnnounceOp(shared.Instruction):
    """Tells the host which of the module's kernels runs, from 1, so that a fault can name it."""

    name = "simt.announce"
    number = prop_def(Int)
    SYNTAX = "$number"

    def verify_(self) -> None:
        require(0 < self.number.data < 1 << 31, "kernels are numbered from 1")


@irdl_op_definition
class SharedOp(shared.PureOp):
    """A buffer at a byte offset in the block's shared memory. Buffers may overlap."""

    name = "simt.shared"
    offset = prop_def(Int)
    SYNTAX = "at $offset"

    def verify_(self) -> None:
        check_buffer(self.result.type)
        kernel = self.parent_op()
        while kernel is not None and not isinstance(kernel, KernelOp):
            kernel = kernel.parent_op()
        start, room = self.offset.data, kernel.room if kernel else 0
        require(start % 16 == 0, "a shared buffer starts at a multiple of 16")
        if not 0 <= start <= room - bytes_of(self.result):
            end = start + bytes_of(self.result)
            raise VerifyException(f"bytes {start} to {end} lie outside the kernel's {room}")


def _require_shared(buffer: SSAValue) -> None:
    require(isinstance(buffer.owner, SharedOp), "expected a buffer from 'simt.shared'")


@irdl_op_definition
class BarrierOp(shared.Instruction):
    """Waits for the whole block, whose earlier writes are then visible to all of it."""

    name = "simt.barrier"


@irdl_op_definition
class ExchangeOp(shared.Instruction):
    """A scalar from another lane: that numbered `amount` (from), this one's `xor` with it, or
    `amount` below (up; the lowest lanes keep their own).
    """

    name = "simt.exchange"
    input = operand_def()
    amount = operand_def()
    mode = prop_def(Word)
    result = result_def()
    SYNTAX = "$input $mode $amount"

    def verify_(self) -> None:
        require_word(self.mode.data, ("from", "xor", "up"), "way to name a lane")
        element, lanes = register_of(self.input.type)
        require(
            lanes == 1 and element.accumulator is element, "lanes exchange scalars, not f16 or bf16"
        )
        require(self.amount.type == I32.type, "a lane is named by an i32")
        self.expect(self.input.type)


@irdl_op_definition
class BallotOp(shared.Instruction):
    """An i32 whose bit i is lane i's condition."""

    name = "simt.ballot"
    condition = operand_def()
    result = result_def()
    SYNTAX = "$condition"

    def verify_(self) -> None:
        require(self.condition.type == BOOL.type, "a vote is an i1")
        self.expect(I32.type)


@irdl_op_definition
class AsyncCopyOp(shared.Instruction):
    """Starts to copy `count` elements from global to shared memory, or zeros where masked off.

    They may be read after an `async_wait` for their group, and by other threads after a barrier.
    """

    name = "simt.async_copy"
    source = operand_def()
    source_index = operand_def()
    destination = operand_def()
    destination_index = operand_def()
    mask = opt_operand_def()
    count = prop_def(Int)
    SYNTAX = "$count of $source[$source_index] to $destination[$destination_index]{ if $mask}"

    def verify_(self) -> None:
        shared.check_access(self.source, self.source_index)
        shared.check_access(self.destination, self.destination_index)
        _require_shared(self.destination)
        dtype = dtype_of(self.source)
        require(isinstance(self.source, BlockArgument), "the source must be in global memory")
        require(dtype is dtype_of(self.destination), "the buffers need one element type")
        require(self.count.data * dtype.bytes in (4, 8, 16), "a copy moves 4, 8 or 16 bytes")
        require(self.mask is None or self.mask.type == BOOL.type, "the mask must be i1")


@irdl_op_definition
class AsyncCommitOp(shared.Instruction):
    """Makes a group of this thread's copies since its last commit."""

    name = "simt.async_commit"


@irdl_op_definition
class AsyncWaitOp(shared.Instruction):
    """Waits for all but this thread's last `pending` groups."""

    name = "simt.async_wait"
    pending = prop_def(Int)
    SYNTAX = "$pending"

    def verify_(self) -> None:
        require(0 <= self.pending.data < 64, "from 0 to 63 groups may stay pending")


@irdl_op_definition
class LoadMatricesOp(shared.Instruction):
    """`ldmatrix`: the warp loads four matrices of eight 16-byte rows, each into one i32 a lane.

    Lane 8m + r gives the index of row r of matrix m. Lane l gets word l mod 4 of row l / 4, or
    with `transposed` the same of the matrices transposed as 8 x 8 elements of 16 bits.
    """

    name = "simt.load_matrices"
    buffer = operand_def()
    index = operand_def()
    transposed = opt_prop_def(UnitAttr)
    result = result_def()
    SYNTAX = "$buffer[$index]{ $transposed}"

    def verify_(self) -> None:
        shared.check_access(self.buffer, self.index)
        _require_shared(self.buffer)
        self.expect(register(I32, 4))


@irdl_op_definition
class MmaOp(shared.Instruction):
    """`mma.sync`: the warp adds a 16 x K by K x 8 product to 16 x 8 sums, on the tensor cores.

    K is 16 for f16 and bf16, and 8 for tf32, to which the f32 operands are rounded.
    """

    name = "simt.mma"
    lhs = operand_def()
    rhs = operand_def()
    sums = operand_def()
    precision = prop_def(Word)
    result = result_def()
    SYNTAX = "$precision $lhs, $rhs, $sums"

    def verify_(self) -> None:
        require_word(self.precision.data, ("f16", "bf16", "tf32"), "precision of the tensor cores")
        wanted = register(I32, 4), register(I32, 2), register(F32, 4)
        if tuple(self.operand_types) != wanted:
            raise VerifyException("takes {}, {} and {}".format(*wanted))
        self.expect(self.sums.type)


SHARED = shared.stamp("simt")
Simt = Dialect(
    "simt",
    [
        *(KernelOp, ThreadOp, BlockOp, AnnounceOp, SharedOp, BarrierOp, ExchangeOp, BallotOp),
        *(AsyncCopyOp, AsyncCommitOp, AsyncWaitOp, LoadMatricesOp, MmaOp),
        *SHARED.values(),
    ],
)
