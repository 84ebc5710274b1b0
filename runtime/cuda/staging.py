"""Copies to a GPU by way of pinned staging buffers.

An asynchronous copy from pinned or managed memory reads its source only when the stream gets to
it, by which time the caller may have refilled it with the next batch. So the driver is never given
the caller's memory. It would stage pageable memory in the same way.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from .driver import Bytes, Driver, Event

CHUNK_BYTES = 4 << 20
MOST_CHUNKS = 32


class _Chunk(NamedTuple):
    memory: Bytes
    last_copy: Event


class Staging:
    """Needs the driver to be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._chunks: deque[_Chunk] = deque()  # oldest first; the last one is being filled
        self._used = CHUNK_BYTES

    def upload(self, address: int, data: Bytes) -> None:
        """Queues a copy of `data` as it is now."""
        for start in range(0, len(data), CHUNK_BYTES):
            part = data[start : start + CHUNK_BYTES]
            if self._used + len(part) > CHUNK_BYTES:
                self._start_chunk()
            chunk = self._chunks[-1]
            staged = chunk.memory[self._used : self._used + len(part)]
            staged[:] = part
            self._used += len(part)
            self._driver.upload(address + start, staged)
            chunk.last_copy.record()

    def _start_chunk(self) -> None:
        """Reuses the oldest if its copies are done, or must be waited for. Else adds one."""
        chunks = self._chunks
        if chunks and (len(chunks) >= MOST_CHUNKS or chunks[0].last_copy.is_done()):
            chunks[0].last_copy.wait()
            chunks.rotate(-1)
        else:
            chunks.append(_Chunk(self._driver.pinned(CHUNK_BYTES), self._driver.event()))
        self._used = 0
