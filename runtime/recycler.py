"""A caching allocator: it reuses dropped buffers, since fresh pages cost more than most kernels."""

from __future__ import annotations

from collections.abc import Callable

from .device import Buffer, Device

_ALWAYS_KEPT = 64 << 20


def size_class(nbytes: int) -> int:
    """`nbytes` rounded up to a multiple of 64, and by at most a sixteenth to a common size."""
    step = max(64, 1 << max(nbytes.bit_length() - 5, 0))
    return max(64, -(-nbytes // step) * step)


class _Recycled(Buffer):
    """Its owner is the list of idle addresses that it joins when it is dropped."""

    __slots__ = ()
    owner: list[int]

    def __del__(self) -> None:
        self.owner.append(self.address)


class Recycler:
    """Hands out buffers, and keeps the dropped ones in lists by size.

    Taking and returning a buffer are single list operations, so neither threads nor a finalizer
    that runs in the middle of `allocate` need a lock. `reserve(size)` gives an address or raises
    `MemoryError`; `release(address, size)` undoes it.
    """

    def __init__(
        self, device: Device, reserve: Callable[[int], int], release: Callable[[int, int], None]
    ) -> None:
        self._device = device
        self._reserve = reserve
        self._release = release
        self._idle: dict[int, list[int]] = {}
        self._lists: dict[int, list[int]] = {}  # the same, by each size that was asked for
        self._held = 0  # bytes, idle or not
        self._next_trim = _ALWAYS_KEPT

    def allocate(self, nbytes: int) -> Buffer:
        idle = self._lists.get(nbytes)
        if idle is None:
            idle = self._lists[nbytes] = self._idle.setdefault(size_class(nbytes), [])
        try:
            address = idle.pop()
        except IndexError:
            address = self._fresh(size_class(nbytes))
        return _Recycled(self._device, address, idle)

    def trim(self) -> None:
        """Gives all idle memory back."""
        for size, idle in list(self._idle.items()):
            while True:
                try:
                    address = idle.pop()
                except IndexError:
                    break
                self._held -= size
                self._release(address, size)

    def _fresh(self, size: int) -> int:
        # Idle memory is given back whenever the total has doubled. A steady loop thus stops
        # allocating, and the total stays within about twice the most that was ever in use.
        if self._held + size > self._next_trim:
            self.trim()
            self._next_trim = max(self._next_trim, 2 * (self._held + size))
        try:
            address = self._reserve(size)
        except MemoryError:
            self.trim()
            address = self._reserve(size)
        self._held += size
        return address
