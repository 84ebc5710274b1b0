"""Between text and IR: `parse`, `verify` and `to_text`. Each fault is a `CompileError`."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from .registry import LazyContext
from .syntax.parser import LocatingParser
from .syntax.printer import TextPrinter, to_text
from .syntax.text import SourceText
from .verifier import verify

__all__ = ["SourceText", "TextPrinter", "new_context", "parse", "to_text", "verify"]


def new_context() -> Context:
    """An xDSL context that knows all dialects, to pass to a pass's `apply`."""
    return LazyContext()


def parse(source: str | SourceText, filename: str = "<string>") -> ModuleOp:
    """The verified module of IR or StableHLO text. Every op has a location."""
    if isinstance(source, str):
        source = SourceText.of(source, filename)
    parser = LocatingParser(new_context(), source)
    module = parser.parse_all()
    verify(module, lambda op: parser.places.get(op, op.location))
    return module
