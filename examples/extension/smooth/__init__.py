"""Adds the op `smooth.softplus` and the pass `recognize-softplus` to backlit."""

from xdsl.universe import Universe

from .dialect import Smooth, softplus
from .recognize import RecognizeSoftplus

__all__ = ["UNIVERSE", "softplus"]

UNIVERSE = Universe(
    all_dialects={Smooth.name: lambda: Smooth},
    all_passes={RecognizeSoftplus.name: lambda: RecognizeSoftplus},
)
