"""Host memory for arrays and arenas, on huge pages where it is large enough."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import weakref
from typing import Any

_HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_libc.aligned_alloc.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
_libc.free.argtypes = [ctypes.c_void_p]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_mappings: dict[int, mmap.mmap] = {}

# Kernels that stream many arrays in step would hit one cache set if all began on a page boundary.
_staggers = itertools.cycle(range(0, 4096, 320))


def reserve(nbytes: int) -> int:
    """The address of `nbytes` (a multiple of 64) that start on a cache line."""
    try:
        address = _libc.aligned_alloc(64, nbytes) if nbytes < _HUGE_PAGE else _map(nbytes)
    except (OSError, OverflowError):
        address = None
    if not address:
        raise MemoryError(
            f"cannot allocate {nbytes:,} bytes; use smaller shapes or set memory_budget"
        )
    return address


def release(address: int, nbytes: int) -> None:
    if nbytes < _HUGE_PAGE:
        _libc.free(address)
    else:
        _mappings.pop(address).close()


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For another allocator's fresh memory, whose page faults would else outlast the kernel."""
    if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % _HUGE_PAGE
        whole = (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _libc.madvise(address + skipped, whole, mmap.MADV_HUGEPAGE)


def _map(nbytes: int) -> int:
    stagger = next(_staggers)
    mapping = mmap.mmap(-1, nbytes + stagger + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    skipped = -base % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # no transparent huge pages here
        # The last, partial huge page stays in small pages, so that no unused byte is resident.
        mapping.madvise(mmap.MADV_HUGEPAGE, skipped, (nbytes + stagger) // _HUGE_PAGE * _HUGE_PAGE)
    address = base + skipped + stagger
    _mappings[address] = mapping
    return address


class Arenas:
    """Working memory, shared by all executables: one arena for each call that runs at once."""

    def __init__(self) -> None:
        self.idle: list[tuple[int, int]] = []  # address, size
        self._needs: dict[int, int] = {}  # of each live executor

    def serve(self, executor: object, nbytes: int) -> None:
        """Keeps arenas of `nbytes` for as long as `executor` lives."""
        self._needs[id(executor)] = nbytes
        weakref.finalize(executor, self._dismiss, id(executor)).atexit = False

    def _dismiss(self, executor: int) -> None:
        if self._needs.pop(executor) < _HUGE_PAGE:
            return
        needed = max([0, *self._needs.values()])
        with contextlib.suppress(IndexError):  # another thread took it
            for _ in range(len(self.idle)):
                arena = self.idle.pop(0)
                if arena[1] > 2 * needed:
                    release(*arena)
                else:
                    self.idle.append(arena)

    def take(self, nbytes: int) -> tuple[int, int]:
        """An arena of `nbytes` or more, which the caller appends to `idle` when it is done."""
        try:
            arena = self.idle.pop()
        except IndexError:
            pass
        else:
            if arena[1] >= nbytes:
                return arena
            release(*arena)
        size = nbytes // 64 * 64 + 64
        return reserve(size), size


def address_of(array: Any) -> int:
    """The address of a contiguous NumPy array."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # the fastest way, by far
    except (TypeError, ValueError):  # read-only, empty or bfloat16
        return array.ctypes.data
