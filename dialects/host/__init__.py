"""The planned program: buffers at fixed places, and the launches, copies and loops over them.

    host.program @main arena 128 {
      %xs = host.argument 0 : memref<5x8xf32>
      %sum = host.result 0 : memref<8xf32>
      %t = host.temporary at 0 : memref<8xf32>
      host.launch @zeros() -> (%sum)
      host.loop %i to 5 {
        %x = host.slice %xs at 0 step 32 of %i : memref<8xf32>
        host.launch @square(%x) -> (%t)
        host.launch @add(%sum, %t) -> (%sum)
      }
    }

Offsets and steps are in bytes. A buffer's type gives its size; a kernel may see other elements.
Counts, offsets, steps and types may be sizes that vary. A temporary has room for its type's bound.
"""

# ruff: noqa: F401 (they are re-exported)

from xdsl.ir import Dialect

from ..target import TargetAttr
from .control_flow import LoopOp, SwitchOp, WhileOp
from .ops import (
    ALIGNMENT,
    AlternateOp,
    ArgumentOp,
    ConstantOp,
    CopyOp,
    LaunchOp,
    Looping,
    ProgramOp,
    ResultOp,
    SendOp,
    SliceOp,
    TableOp,
    TemporaryOp,
    WaitOp,
)

Host = Dialect(
    "host",
    [
        *(ProgramOp, ArgumentOp, ResultOp, ConstantOp, TemporaryOp, SliceOp, AlternateOp),
        *(TableOp, LaunchOp, CopyOp, LoopOp, WhileOp, SwitchOp, SendOp, WaitOp),
    ],
    [TargetAttr],
)
