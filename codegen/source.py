"""Generated source text, in pieces that compile apart."""

from collections.abc import Mapping
from typing import NamedTuple


class Source(NamedTuple):
    """The header, followed by any of the kernels, is a translation unit."""

    header: str
    kernels: Mapping[str, str]
    """The text of each kernel, by its name."""

    @property
    def text(self) -> str:
        return "\n".join((self.header, *self.kernels.values()))
