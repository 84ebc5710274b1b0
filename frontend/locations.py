"""The user's source line, which every traced op and every error carries."""

import contextlib
import os
import sys
from itertools import islice
from types import CodeType

import numpy as np
import optree
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

from ..dialects.diagnostics import CompileError

_ROOT = os.path.dirname(os.path.dirname(__file__))
_LIBRARY = (
    *(os.path.join(_ROOT, folder, "") for folder in ("frontend", "nn", "optim", "runtime")),
    *(os.path.join(package.__path__[0], "") for package in (np, optree)),
    contextlib.__file__,
    "<string>",  # the methods that a dataclass generates, but also `python -c`
)
_MAX_KNOWN = 1 << 14
_known: dict[tuple[int, int], tuple[CodeType, FileLineColLoc]] = {}


class IndexRangeError(CompileError, IndexError):
    """An index that is known, while tracing, to be out of range."""


def location() -> FileLineColLoc:
    """The innermost call that is not in backlit itself."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (code := frame.f_code).co_filename.startswith(_LIBRARY):
        if code.co_filename == "<string>" and code.co_name != "__init__":
            break
        frame = frame.f_back
    code = frame.f_code
    key = id(code), frame.f_lasti  # the entry holds `code`, so its id is not reused
    if (entry := _known.get(key)) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        line, _, column, _ = next(islice(code.co_positions(), max(frame.f_lasti, 0) // 2, None))
        place = IntAttr(line or frame.f_lineno or 0), IntAttr((column or 0) + 1)
        entry = _known[key] = code, FileLineColLoc(StringAttr(code.co_filename), *place)
    return entry[1]


def error(problem: str, *, hint: str | None = None) -> CompileError:
    """An error to raise for a fault in the program being traced. It names the user's line."""
    return CompileError(location(), problem, hint=hint)


def index_error(problem: str, *, hint: str | None = None) -> IndexRangeError:
    return IndexRangeError(location(), problem, hint=hint)
