"""The roofline model: a kernel takes the longer of its arithmetic and its traffic."""

from __future__ import annotations

from typing import NamedTuple

from ...dialects.target import Target

LAUNCH_CYCLES = {"cpu": 1500, "cuda": 3000}
"""To start a kernel and wait for its end. Tuned for the thread pool; for a GPU it is assumed."""
TENSOR_SPEEDUP = 16
"""Of tensor cores on 16-bit floats over FMAs on f32. NVIDIA's peak figures give about this."""
MOST_SHARED_CACHE = 32 << 20
"""The rules were tuned with this much. A virtual machine sees a whole socket's, but shares it."""


class Work(NamedTuple):
    instructions: float = 0
    """Counted for each lane, so one on a vector of 8 is 8."""
    flops: float = 0
    """The multiplications and additions of contractions."""
    half_flops: float = 0
    """The same on 16-bit floats, for which a GPU has tensor cores."""
    bytes: float = 0
    """To and from memory: each element that is touched, once."""
    cache_bytes: float = 0
    """Further bytes from the shared cache: what is read again, and the unused parts of lines."""
    launches: int = 0


def flops_per_cycle(target: Target, is_half: bool = False) -> int:
    """The peak of one core."""
    peak = target.vector_units * target.lanes * (2 if target.fma else 1)
    return peak * TENSOR_SPEEDUP if is_half and target.is_cuda else peak


def cycles(work: Work, target: Target, cores: float | None = None) -> float:
    """The time that `work` takes, if it can keep `cores` busy, or by default all of them."""
    cores = min(cores or target.threads, target.threads)
    arithmetic = (
        work.instructions / (target.vector_units * target.lanes)
        + work.flops / flops_per_cycle(target)
        + work.half_flops / flops_per_cycle(target, is_half=True)
    )
    from_cache = (work.bytes + work.cache_bytes) / target.cache_bandwidth
    from_memory = work.bytes / (target.memory_bandwidth * target.threads)
    busy = max(arithmetic / cores, from_cache / cores, from_memory)
    return work.launches * LAUNCH_CYCLES[target.kind] + busy


def private_cache_bytes(target: Target) -> int:
    """What one core keeps near. On CUDA that is L1, which is about as large as shared memory."""
    return target.shared_bytes if target.is_cuda else target.l2_bytes


def shared_cache_bytes(target: Target) -> int:
    """What the last cache can be counted on to keep from one kernel to the next."""
    return min(target.l2_bytes if target.is_cuda else target.l3_bytes, MOST_SHARED_CACHE)


def has_slow_l3(target: Target) -> bool:
    """Whether a miss in L2 costs nearly as much as memory does: over half of it."""
    return target.cache_bandwidth < 2 * target.memory_bandwidth
