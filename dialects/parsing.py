"""Between text and IR: `parse`, `verify` and `to_text`. Each fault is a `CompileError`."""

from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp, TensorType
from xdsl.ir import Attribute, BlockArgument, Operation
from xdsl.printer import Printer

from . import dense
from .registry import LazyContext
from .syntax.parser import LocatingParser
from .syntax.text import SourceText
from .verifier import verify

__all__ = ["SourceText", "TextPrinter", "new_context", "parse", "to_text", "verify"]


def new_context() -> Context:
    return LazyContext()


def parse(source: str | SourceText, filename: str = "<string>") -> ModuleOp:
    """The verified module of IR or StableHLO text. Every op has a location."""
    if isinstance(source, str):
        source = SourceText.of(source, filename)
    parser = LocatingParser(new_context(), source)
    module = parser.parse_all()
    verify(module, lambda op: parser.places.get(op, op.location))
    return module


class TextPrinter(Printer):
    def print_block_argument(self, arg: BlockArgument, print_type: bool = True) -> None:
        """Without its location, which no diagnostic uses."""
        self.print_ssa_value(arg)
        if print_type:
            self.print_string(": ")
            self.print_attribute(arg.type)

    def print_attribute(self, attribute: Attribute) -> None:
        if isinstance(attribute, DenseIntOrFPElementsAttr) and (text := dense.text(attribute)):
            self.print_string(text)
        elif isinstance(attribute, TensorType):  # most of the text: keep it on the type
            if "_text" not in (notes := vars(attribute)):
                notes["_text"] = str(attribute)
            self.print_string(notes["_text"])
        else:
            super().print_attribute(attribute)


def to_text(op: Operation, *, locations: bool = False, generic: bool = False) -> str:
    """Text that `parse` reads back."""
    stream = StringIO()
    TextPrinter(stream, print_generic_format=generic, print_debuginfo=locations).print_op(op)
    return stream.getvalue() + "\n"
