"""The `kern` dialect: fused kernels, and the calls that use them.

A kernel holds independent nests. A nest names its axes, and its body is a dataflow graph of
scalars without loops: a value varies along the axes that its indices name, and a reduction
removes some. Which axes become loops, lanes or threads is left to the nest's schedule.

    kern.kernel @center(%x: memref<128xf32>) -> (%y: memref<128xf32>) {
      kern.nest (i: 8, j: 16) {
        %v = kern.load %x[16 * i + j] : f32
        %m = kern.reduce max %v over (j: 16) : f32
        %d = ten.sub %v, %m : f32
        kern.store %d into %y[16 * i + j]
      }
    }
"""

# ruff: noqa: F401 (re-exports)

from xdsl.ir import Dialect

from .attention import Attending, AttentionGradOp, AttentionOp
from .composite import Composite
from .foreach import ForeachOp
from .ops import (
    Addressed,
    CallOp,
    CheckOp,
    ConstantOp,
    CumulateOp,
    DotOp,
    Folding,
    IndexOp,
    KernelOp,
    LoadOp,
    NestOp,
    NestSchedule,
    ReduceOp,
    ScheduleAttr,
    StoreOp,
    symbol_variables,
)
from .ragged import RaggedDotOp
from .sorting import ArgsortOp

Kern = Dialect(
    "kern",
    [
        KernelOp,
        ForeachOp,
        CallOp,
        NestOp,
        ConstantOp,
        IndexOp,
        CheckOp,
        LoadOp,
        StoreOp,
        ReduceOp,
        CumulateOp,
        DotOp,
        RaggedDotOp,
        ArgsortOp,
        AttentionOp,
        AttentionGradOp,
    ],
    [ScheduleAttr],
)
