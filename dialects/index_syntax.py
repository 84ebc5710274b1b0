"""The text of axes, index expressions and guarded accesses.

axes     (i: 8, j: 16)
access   [2 * i + j floordiv 4, j mod 4] if 0 <= i - 1 < 7 and 0 <= j mod 2 < 1
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from .base import Plain
from .index import Guard, Index, Var
from .sizes import bound, lowest
from .syntax.sizes import parse_extent, parse_optional_size

MAX_NESTING = 64


def axes_text(axes: Sequence[Var]) -> str:
    return "(" + ", ".join(f"{axis.name}: {axis.extent}" for axis in axes) + ")"


@irdl_attr_definition
class Axes(Plain[tuple[Var, ...]]):
    """Named loop axes with their extents."""

    name = "ten.axes"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Var, ...]:
        def axis() -> Var:
            name = parser.parse_identifier()
            parser.parse_punctuation(":")
            start, extent = parser.pos, parse_extent(parser)
            if lowest(extent) < 0:
                parser.raise_error(f"an extent cannot be negative, unlike {extent}", start)
            return Var(name, extent)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, axis))

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(axes_text(self.data))


@dataclass(frozen=True)
class Access:
    """One element of a tensor, at the points where every guard holds."""

    indices: tuple[Index, ...]
    guards: tuple[Guard, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        if len(self.indices) == 1 and not self.guards:
            return self.indices[0].variables
        indices = (*self.indices, *(guard.index for guard in self.guards))
        return frozenset[Var]().union(*(index.variables for index in indices))

    def substitute(self, values: Mapping[Var, Index]) -> Access:
        return Access(
            tuple([index.substitute(values) for index in self.indices]),
            self.guards and tuple(guard.substitute(values) for guard in self.guards),
        )

    def __repr__(self) -> str:
        condition = " if " + " and ".join(map(str, self.guards)) if self.guards else ""
        return f"{list(self.indices)}{condition}"


@irdl_attr_definition
class AccessAttr(Plain[Access]):
    """An access in the generic syntax, where it lists its own variables."""

    name = "ten.access"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Access:
        return IndexParser(parser, Axes.parse_bare(parser)).access()

    def print_bare(self, printer: Printer) -> None:
        variables = sorted(self.data.variables, key=lambda variable: variable.key)
        printer.print_string(f"{axes_text(variables)} {self.data}")


class IndexParser:
    """Parses expressions over `axes`. `other` may parse a further kind of variable."""

    def __init__(
        self,
        parser: AttrParser,
        axes: Sequence[Var],
        other: Callable[[], Var | None] = lambda: None,
    ) -> None:
        self.parser, self.other = parser, other
        self.axes = {axis.name: axis for axis in axes}
        self.depth = 0

    def access(self) -> Access:
        parser = self.parser
        indices = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, self.index)
        guards: list[Guard] = []
        while parser.parse_optional_keyword("and" if guards else "if"):
            guards.append(self.guard())
        return Access(tuple(indices), tuple(guards))

    def guard(self) -> Guard:
        low = parse_extent(self.parser)
        self.parser.parse_punctuation("<")
        self.parser.parse_punctuation("=")
        index = self.index()
        self.parser.parse_punctuation("<")
        return Guard(low, index, parse_extent(self.parser))

    def index(self) -> Index:
        total = self._product()
        while True:
            if self.parser.parse_optional_punctuation("+"):
                total += self._product()
            elif self.parser.parse_optional_punctuation("-"):
                total -= self._product()
            else:
                return total

    def _product(self) -> Index:
        parser, left = self.parser, self._factor()
        while operator := parser.parse_optional_punctuation(
            "*"
        ) or parser.parse_optional_keyword_in({"floordiv", "mod"}):
            start, right = parser.pos, self._factor()
            if operator == "*":
                if left.terms and right.terms:
                    parser.raise_error("an index may only be multiplied by a number", start)
                left = left * right.constant if left.terms else right * left.constant
            elif right.terms or bound(right.constant) <= 0 or lowest(right.constant) < 0:
                parser.raise_error(f"'{operator}' needs a positive number on its right", start)
            else:
                left = left // right.constant if operator == "floordiv" else left % right.constant
        return left

    def _factor(self) -> Index:
        parser, sign = self.parser, 1
        while parser.parse_optional_punctuation("-"):
            sign = -sign
        if parser.parse_optional_punctuation("("):
            self.depth += 1
            if self.depth > MAX_NESTING:
                parser.raise_error(f"an index may nest at most {MAX_NESTING} parentheses")
            inner = self.index()
            self.depth -= 1
            parser.parse_punctuation(")")
            return inner * sign
        if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            return Index.of(number * sign)
        if (size := parse_optional_size(parser)) is not None:
            return Index.of(size * sign)
        if (variable := self.other()) is not None:
            return variable.index * sign
        start, name = parser.pos, parser.parse_identifier(context_msg=" in an index")
        if name not in self.axes:
            parser.raise_error(f"'{name}' is no axis here; there are: {' '.join(self.axes)}", start)
        return self.axes[name].index * sign
