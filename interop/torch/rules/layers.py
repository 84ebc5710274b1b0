"""The table's rules for random numbers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..operators import random_numbers
from .table import rule


@rule("backlit::random")
def _random(out: Tensor, seed: Any, size: Sequence[int], normal: bool, device: Any) -> Any:
    return random_numbers(seed, tuple(size), normal)
