"""Sizes as people write them, and a module's memory budget: its `host.budget` attribute."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64

from .diagnostics import CompileError, Error

BUDGET = "host.budget"

_SIZE = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})\s*(?:([kmgt])(i?))?b?", re.I | re.ASCII)
_LARGEST = (1 << 63) - 1


def parse_size(size: object) -> int:
    """Bytes, from a number or from text: "64MB" is 64,000,000 and "64 MiB" is 67,108,864."""
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and size >= 0:  # pyright: ignore[reportOperatorIssue]
        return int(min(size, _LARGEST))  # pyright: ignore[reportArgumentType]
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().replace("_", ""))):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return min(int(Fraction(number) * (1024 if binary else 1000) ** power), _LARGEST)
    raise Error(f'{size!r} is not a size; give a number of bytes, or text such as "512MiB"')


def format_size(nbytes: int) -> str:
    """Such as "1.5 MiB", for people: it is rounded."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    if not power:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.4g} {'KMGT'[power - 1]}iB"


def budget_of(module: ModuleOp) -> int | None:
    attribute = module.attributes.get(BUDGET)
    if attribute is None:
        return None
    if not isinstance(attribute, IntegerAttr) or attribute.value.data < 0:
        raise CompileError(module, f"{BUDGET} must be a number of bytes, not {attribute}")
    return attribute.value.data


def set_budget(module: ModuleOp, nbytes: int) -> None:
    module.attributes[BUDGET] = IntegerAttr(nbytes, i64)
