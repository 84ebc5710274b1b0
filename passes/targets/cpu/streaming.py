"""Non-temporal stores: writes results that are too large for the caches straight to memory.

An ordinary store first reads the line that it is about to overwrite.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from ....dialects import shared, simd
from ....dialects.registers import lanes_of
from ....dialects.target import Target
from ...costs.roofline import shared_cache_bytes
from ...nests import Buffer, Kernel, Nest, Store
from .base import CACHE_LINE, CpuStrategy

CACHE_PER_THREAD = 4 << 20
"""Many threads span several L3s. This is a core's part of one on Zen, where 8 share 32 MiB."""


def streamed(kernel: Kernel, strategies: Sequence[CpuStrategy], target: Target) -> list[Buffer]:
    """The large results that are written in whole lines, and not over one of the inputs."""
    # A smaller result may still be in a cache, beside its inputs, when the next kernel reads it.
    smallest = max(shared_cache_bytes(target) // 2, CACHE_PER_THREAD * target.threads)
    large = [each for each in kernel.outputs if each.bytes >= smallest]
    refused = {*kernel.updated, *(result for result, _ in kernel.reuses)}
    for nest, strategy in zip(kernel.nests, strategies, strict=True):
        for store in nest.stores:
            is_whole = strategy.writes_whole_lines(nest, store) and _has_aligned_rows(nest, store)
            if nest.varies or not is_whole:  # one that varies may be far smaller than its bound
                refused.add(store.buffer)
    return [each for each in large if each not in refused]


def _has_aligned_rows(nest: Nest, store: Store) -> bool:
    """Whether each row of the store is contiguous, and starts and ends on a cache line."""
    kept = [axis for axis in nest.axes if axis in store.axes]
    if store.symbols or store.access.guards or not kept or store.offset.stride(kept[-1]) != 1:
        return False
    line = CACHE_LINE // store.dtype.bytes
    steps = [store.offset.stride(axis) for axis in kept[:-1]]
    sizes = (kept[-1].extent, store.offset.constant, *steps)
    return all(size is not None and size % line == 0 for size in sizes)


def stream(buffer: SSAValue) -> None:
    """Turns the vector stores to `buffer` into `simd.stream`, unless the kernel reads it too."""
    users = [use.operation for use in buffer.uses]
    stores = [op for op in users if isinstance(op, shared.StoreOp)]
    prefetches = [op for op in users if isinstance(op, simd.PrefetchOp)]
    are_plain = all(op.mask is None and lanes_of(op.value) > 1 for op in stores)
    if not are_plain or len(stores) + len(prefetches) < len(users):
        return
    for op in prefetches:
        Rewriter.erase_op(op)
    for op in stores:
        operands = op.value, op.buffer, op.index
        new = simd.StreamOp.create(operands=operands, properties=op.properties)
        new.location = op.location
        Rewriter.replace_op(op, new)
