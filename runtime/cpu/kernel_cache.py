"""Finds kernels that were compiled before, as parts of any program.

So a changed program compiles only its changed kernels. Starting the C compiler costs as much as a
small kernel does, so kernels are compiled and kept in units of many. One more entry of the cache,
the index, tells which of the recent units has which kernels. It is only a hint: a unit may be gone,
and of two processes that write the index at once, one loses its part.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from .. import cache

_MOST_KERNELS = 2048  # in the index, which each compile reads and writes: 0.1 MB, or a millisecond
_HINT_DIGITS = 12  # of a kernel's key. The unit has the whole key.


class Unit(NamedTuple):
    """A shared library of kernels."""

    code: bytes
    symbols: Mapping[str, str]
    """The name in the library of each kernel, by its key."""


class KernelCache:
    def __init__(self, *context: str) -> None:
        """`context` is all that a kernel's code depends on, beside its text."""
        self._context = cache.key_of("kernels", *context)
        self._index = self._read_index()
        self._units: dict[str, Unit | None] = {}
        self._added: dict[str, str] = {}

    def key_of(self, name: str, text: str) -> str:
        """A kernel's name is left out, since it has the kernel's number in its program."""
        return cache.key_of(self._context, text.replace(f" {name}(", " (", 1))

    def find(self, key: str) -> Unit | None:
        if (entry := self._index.get(key[:_HINT_DIGITS])) is None:
            return None
        if entry not in self._units:
            self._units[entry] = _read_unit(entry)
        unit = self._units[entry]
        return unit if unit and key in unit.symbols else None

    def add(self, unit: Unit) -> None:
        symbols = json.dumps(unit.symbols).encode()
        entry = cache.key_of(symbols)[: 2 * _HINT_DIGITS]
        cache.put(entry, {"library": unit.code, "symbols": symbols})
        self._added |= {key[:_HINT_DIGITS]: entry for key in unit.symbols}

    def write_index(self) -> None:
        """The newest kernels come first."""
        if self._added:
            index = self._added | self._read_index() | self._added
            newest = dict(islice(index.items(), max(_MOST_KERNELS, len(self._added))))
            cache.put(self._context, {"index": json.dumps(newest).encode()})

    def _read_index(self) -> dict[str, str]:
        files = cache.get(self._context)
        return json.loads(files["index"]) if files else {}


def _read_unit(entry: str) -> Unit | None:
    files = cache.get(entry)
    return Unit(files["library"], json.loads(files["symbols"])) if files else None
