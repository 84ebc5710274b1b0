"""The kernel, and the ops of `simt` that need no Hopper."""

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
)
from xdsl.utils.exceptions import VerifyException

from .. import shared
from ..base import Int, Word, flag, require, require_word
from ..registers import check_buffer, register, register_of
from ..target import CUDA, Target, target_of
from ..types import BOOL, F16, F32, I32, bytes_of, dtype_of

WARP = 32
MAX_BLOCKS = (1 << 31) - 1
MAX_THREADS = 1024


def target_around(op: Operation) -> Target:
    module = op.get_toplevel_object()
    return (target_of(module) if isinstance(module, ModuleOp) else None) or CUDA


@irdl_op_definition
class KernelOp(shared.KernelOp):
    """A function of flat buffers, run by `grid` blocks of `block` threads.

    With `resident`, the CUDA compiler uses the registers that let just so many blocks share a
    multiprocessor. With `cluster 2`, on Hopper, blocks 2n and 2n + 1 run at the same time, and can
    reach each other's mbarriers and shared memory. With `cooperative`, all blocks run at the same
    time, so there is at most one for each multiprocessor.
    """

    name = "simt.kernel"
    grid = prop_def(Int)
    block = prop_def(Int)
    shared_bytes = opt_prop_def(Int)
    resident = opt_prop_def(Int)
    cluster = opt_prop_def(Int)
    cooperative = opt_prop_def(UnitAttr)
    SYNTAX = (
        "grid $grid block $block{ shared $shared_bytes}{ resident $resident}{ cluster $cluster}"
        "{ $cooperative}"
    )

    def __init__(
        self,
        name: str,
        body: Block,
        grid: int,
        block: int,
        shared_bytes: int,
        resident: int = 0,
        cluster: int = 1,
        cooperative: bool = False,
    ) -> None:
        room, blocks = (Int(number) if number else None for number in (shared_bytes, resident))
        shape = {"grid": Int(grid), "block": Int(block), "shared_bytes": room, "resident": blocks}
        pairs = Int(cluster) if cluster > 1 else None
        self.setup_kernel(name, body, **shape, cluster=pairs, cooperative=flag(cooperative))

    @property
    def room(self) -> int:
        """Bytes of shared memory."""
        return self.shared_bytes.data if self.shared_bytes else 0

    def verify_(self) -> None:
        super().verify_()
        require(0 <= self.grid.data <= MAX_BLOCKS, "a grid has 0 to 2^31 - 1 blocks")
        require(0 < self.block.data <= MAX_THREADS, "a block has 1 to 1024 threads")
        most = target_around(self).shared_bytes
        require(0 <= self.room <= most, f"a block has at most {most >> 10} KiB of shared memory")
        require(not self.resident or 0 < self.resident.data <= 32, "1 to 32 blocks can be resident")
        if self.cooperative:
            fits = self.grid.data <= target_around(self).multiprocessors and not self.cluster
            require(fits, "a cooperative grid has no clusters, and a multiprocessor for each block")
        if self.cluster:
            require(
                target_around(self).has_warpgroups, "clusters need a 'host.target' with sm = 90"
            )
            is_even = self.cluster.data == 2 and self.grid.data % 2 == 0
            require(is_even, "a cluster has 2 blocks, and a grid has whole clusters")
            fits = self.block.data % WARP == 0 and 2 * self.block.data <= MAX_THREADS
            require(fits, "a cluster has whole warps, and at most 1024 threads")


def kernel_around(op: Operation) -> KernelOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, KernelOp):
        parent = parent.parent_op()
    return parent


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
        kernel = kernel_around(self)
        start, room = self.offset.data, kernel.room if kernel else 0
        require(start % 16 == 0, "a shared buffer starts at a multiple of 16")
        if not 0 <= start <= room - bytes_of(self.result):
            end = start + bytes_of(self.result)
            raise VerifyException(f"bytes {start} to {end} lie outside the kernel's {room}")


def require_shared(buffer: SSAValue) -> None:
    require(isinstance(buffer.owner, SharedOp), "expected a buffer from 'simt.shared'")


@irdl_op_definition
class BarrierOp(shared.Instruction):
    """Waits for the whole block, whose earlier writes are then visible to all of it."""

    name = "simt.barrier"


@irdl_op_definition
class GridBarrierOp(shared.Instruction):
    """As `simt.barrier`, for all the threads of a `cooperative` kernel."""

    name = "simt.grid_barrier"

    def verify_(self) -> None:
        kernel = kernel_around(self)
        require(kernel and kernel.cooperative, "this needs a 'cooperative' kernel")


@irdl_op_definition
class WarpBarrierOp(shared.Instruction):
    """As `simt.barrier`, for the lanes of one warp."""

    name = "simt.warp_barrier"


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


class _AsyncOp(shared.Instruction):
    def verify_(self) -> None:
        has_them = target_around(self).has_async_copies
        require(has_them, "asynchronous copies need a 'host.target' with sm = 80 or more")


@irdl_op_definition
class AsyncCopyOp(_AsyncOp):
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
        super().verify_()
        shared.check_access(self.source, self.source_index)
        shared.check_access(self.destination, self.destination_index)
        require_shared(self.destination)
        dtype = dtype_of(self.source)
        require(isinstance(self.source, BlockArgument), "the source must be in global memory")
        require(dtype is dtype_of(self.destination), "the buffers need one element type")
        require(self.count.data * dtype.bytes in (4, 8, 16), "a copy moves 4, 8 or 16 bytes")
        require(self.mask is None or self.mask.type == BOOL.type, "the mask must be i1")


@irdl_op_definition
class AsyncCommitOp(_AsyncOp):
    """Makes a group of this thread's copies since its last commit."""

    name = "simt.async_commit"


@irdl_op_definition
class AsyncWaitOp(_AsyncOp):
    """Waits for all but this thread's last `pending` groups."""

    name = "simt.async_wait"
    pending = prop_def(Int)
    SYNTAX = "$pending"

    def verify_(self) -> None:
        super().verify_()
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
        require_shared(self.buffer)
        self.expect(register(I32, 4))


@irdl_op_definition
class MmaOp(shared.Instruction):
    """`mma.sync`: the warp adds a 16 x K by K x 8 product to 16 x 8 sums, on the tensor cores.

    K is 16 for f16 and bf16, and 8 for tf32, to which the f32 operands are rounded. sm_75 has f16
    alone, and takes two instructions for it.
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
        is_there = target_around(self).has_tensor_cores_for(
            F16 if self.precision.data == "f16" else F32
        )
        require(is_there, "bf16 and tf32 need a 'host.target' with sm = 80 or more")
        wanted = register(I32, 4), register(I32, 2), register(F32, 4)
        if tuple(self.operand_types) != wanted:
            raise VerifyException("takes {}, {} and {}".format(*wanted))
        self.expect(self.sums.type)
