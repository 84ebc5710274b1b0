"""The CPU's matmul and convolution: a GEMM in the manner of BLIS, with a fused epilogue.

strategy.py     the strategy `product`: `choose`, `verify` and `lower`
tiling.py       its fields, and what each means
choice.py       picks the register tile, the cache blocks and the split of K
operands.py     which operands can be read where they are
lowering.py     the loops around the microkernel, and the epilogue
left.py         how the left operand is read
microkernel.py  the innermost loop
prefetch.py     software prefetches
prepacking.py   packs a loop's weights once, before the loop
"""

from .prepacking import pack_before_loops
from .strategy import Matmul

__all__ = ["Matmul", "pack_before_loops"]
