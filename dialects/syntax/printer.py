"""xDSL's printer, with exact dense constants and without the locations of block arguments."""

from io import StringIO

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, TensorType
from xdsl.ir import Attribute, BlockArgument, Operation
from xdsl.printer import Printer

from .. import dense
from ..specialize import dims_of
from .sizes import declarations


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
    return declarations(dims_of(op)) + stream.getvalue() + "\n"
