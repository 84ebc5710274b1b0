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

from xdsl.ir import Dialect

from .. import shared
from .ops import (
    MAX_BLOCKS,
    MAX_THREADS,
    WARP,
    AnnounceOp,
    AsyncCommitOp,
    AsyncCopyOp,
    AsyncWaitOp,
    BallotOp,
    BarrierOp,
    BlockOp,
    ExchangeOp,
    GridBarrierOp,
    KernelOp,
    LoadMatricesOp,
    MmaOp,
    SharedOp,
    ThreadOp,
    WarpBarrierOp,
    kernel_around,
)
from .pipelines import (
    MAP_BYTES,
    STAGING_WORDS,
    ClusterBarrierOp,
    MaxRegistersOp,
    MbarrierArriveOp,
    MbarrierInitOp,
    MbarrierWaitOp,
    PipelineOp,
    TensorCopyOp,
    TensorMapOp,
)
from .warpgroups import (
    SLAB,
    WARPGROUP,
    GroupBeginOp,
    GroupCommitOp,
    GroupMmaOp,
    GroupWaitOp,
    PublishOp,
)

__all__ = [
    "MAP_BYTES",
    "MAX_BLOCKS",
    "MAX_THREADS",
    "SHARED",
    "SLAB",
    "STAGING_WORDS",
    "WARP",
    "WARPGROUP",
    "PipelineOp",
    "Simt",
    "kernel_around",
]

SHARED = shared.stamp("simt")
Simt = Dialect(
    "simt",
    [
        *(KernelOp, ThreadOp, BlockOp, AnnounceOp, SharedOp, BarrierOp, WarpBarrierOp),
        *(ExchangeOp, BallotOp, AsyncCopyOp, AsyncCommitOp, AsyncWaitOp, LoadMatricesOp, MmaOp),
        *(PublishOp, GroupBeginOp, GroupMmaOp, GroupCommitOp, GroupWaitOp),
        *(MaxRegistersOp, ClusterBarrierOp, MbarrierInitOp, MbarrierArriveOp, MbarrierWaitOp),
        *(TensorMapOp, TensorCopyOp, GridBarrierOp),
        *SHARED.values(),
    ],
)
