"""The header of a C translation unit, with only the functions that its kernels call.

`c_vectors.h` and `c_math.h` define functions by macros, one for each family. Expanding them all,
for every type and lane count, would take the C compiler longer than a small kernel does.
"""

from __future__ import annotations

import re
import string
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from ..dialects.types import BY_NAME

F32_ROUTINES = {
    **dict.fromkeys(("exp", "expm1", "tanh", "sigmoid", "erf", "erfc"), "BL_EXPONENTIALS"),
    **dict.fromkeys(("log", "log1p"), "BL_LOGARITHMS"),
    **dict.fromkeys(("sin", "cos"), "BL_SINUSOIDS"),
    "pow": "BL_POWERS",
}
"""The math functions that the header has for f32, and the macro that defines each."""

_ROUNDINGS = ("widen", "narrow", "round")  # between f32 and f16 or bf16, by BL_HALVES
_SCALAR_LANES = 4  # BL_SCALAR takes lane 0 of a function on so many
_SUFFIXES = {"f32": '"ps", f', "f64": '"pd", '}  # of x86's instructions and of libm's functions

_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))
_CALL = re.compile(r"(?:(\w+)_)?(bf16|[fiu]\d+)(?:x(\d+))?")  # fma_f32x8, exp_f32, or just i32x8


@cache
def definitions() -> str:
    """The part of the header that is always the same."""
    files = (Path(__file__).with_name(name) for name in ("c_vectors.h", "c_math.h"))
    return "\n".join(file.read_text() for file in files)


def header_for(kernels: Iterable[str]) -> str:
    """All that must come before these kernels' texts."""
    bodies = "".join(text.partition("\n")[2] for text in kernels)  # a kernel may have any name
    words = set(bodies.translate(_PUNCTUATION).split())
    # Each kind of line needs only the kinds before it.
    types, operations, routines, scalars = (set[str]() for _ in range(4))
    for found in filter(None, map(_CALL.fullmatch, words)):
        name, element, count = found.groups()
        is_rounding = name in _ROUNDINGS and element in ("f16", "bf16")
        family = F32_ROUTINES.get(name) if element == "f32" else None
        family = "BL_HALVES" if is_rounding else "BL_PAIRS" if name == "dot_pairs" else family
        if not count and not family:
            continue
        lanes = int(count or _SCALAR_LANES)
        types.add(f"BL_VECTORS({lanes})")
        if name and element != "i1":
            operations.add(_operations(element, lanes))
        if family:
            operations.add(_operations("f32", lanes))
            routines.add(f"{family}({lanes}, {4 * lanes})")
        if not count and name == "pow":
            scalars.add("BL_SCALAR_OF_TWO(pow_f32)")
        elif not count:
            result = element if name == "narrow" else "f32"
            operand = element if name == "widen" else "f32"
            scalars.add(f"BL_SCALAR({result}, {name}_{element}, {operand})")
    lines = (line for kind in (types, operations, routines, scalars) for line in sorted(kind))
    return definitions() + "".join(f"{line}\n" for line in lines)


def _operations(element: str, lanes: int) -> str:
    bits = BY_NAME[element].bits
    arguments = f"{element}x{lanes}, {element}, {bits}, {lanes}, {lanes * bits // 8}"
    if element in _SUFFIXES:
        return f"BL_FLOATS({arguments}, {_SUFFIXES[element]})"
    return f"BL_COMMON({arguments})"
