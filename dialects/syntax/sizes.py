"""The text of sizes that vary. A dim is declared before its first use, and a size stands in braces.

#t = #ten.dim<1 to 1024>
tensor<8x{t}x{(t + 1) floordiv 2}x{min(t, 5)}xf32>
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from xdsl.context import Context
from xdsl.parser import AttrParser, Parser
from xdsl.utils.exceptions import ParseError

from ..sizes import RESERVED, Dim, minimum

MAX_NESTING = 16
MAX_FACTORS = 64
"""In one size. They bound the time that multiplying it out takes."""
MAX_TERMS = 64
_DECLARED = "ten_dims"  # where a parser keeps the dims that it has met


def declarations(dims: Iterable[Dim]) -> str:
    return "".join(f"#{dim.name} = #ten.dim<{dim.min} to {dim.max}>\n" for dim in dims)


def parse_declaration(parser: AttrParser, name: str) -> None:
    """Reads `<1 to 1024>`."""
    start, declared = parser.pos, vars(parser).setdefault(_DECLARED, {})
    with parser.in_angle_brackets():
        low = parser.parse_integer(allow_boolean=False)
        parser.parse_keyword("to")
        high = parser.parse_integer(allow_boolean=False)
    if name in declared:
        parser.raise_error(f"the dim '{name}' is declared twice", start)
    try:
        declared[name] = Dim(name, min=low, max=high) + 0  # an integer, if it cannot vary
    except ValueError as error:
        parser.raise_error(str(error), start)


def parse_optional_size(parser: AttrParser) -> int | None:
    if parser.parse_optional_punctuation("{") is None:
        return None
    size = _SizeParser(parser).sum(0)
    parser.parse_punctuation("}")
    return size


def parse_extent(parser: AttrParser) -> int:
    """An integer, or a size."""
    size = parse_optional_size(parser)
    return parser.parse_integer(allow_boolean=False) if size is None else size


def read_size(text: str, dims: Iterable[Dim]) -> int:
    """A size as it stands between braces. Raises ValueError."""
    known = {dim.name: dim + 0 for dim in dims}
    names = re.findall(r"\b[A-Za-z_]\w*", text)
    if unknown := [name for name in names if name not in known and name not in RESERVED]:
        raise ValueError(f"the dim '{unknown[0]}' has no bounds")
    try:
        parser = Parser(Context(), f"{{{text}}}")
        vars(parser)[_DECLARED] = known
        return parse_extent(parser)
    except ParseError:
        raise ValueError(f"'{text.strip()}' is no size, such as 2 * t + 1") from None


class _SizeParser:
    def __init__(self, parser: AttrParser) -> None:
        self.parser, self.factors = parser, 0

    def sum(self, depth: int) -> int:
        total = self._product(depth)
        while True:
            if self.parser.parse_optional_punctuation("+"):
                total += self._product(depth)
            elif self.parser.parse_optional_punctuation("-"):
                total -= self._product(depth)
            else:
                return total

    def _product(self, depth: int) -> int:
        parser, left = self.parser, self._factor(depth)
        while operator := parser.parse_optional_punctuation(
            "*"
        ) or parser.parse_optional_keyword_in({"floordiv", "mod"}):
            start, right = parser.pos, self._factor(depth)
            if operator != "*" and not right:
                parser.raise_error(f"'{operator}' cannot divide by 0", start)
            left = left * right if operator == "*" else divmod(left, right)[operator == "mod"]
            if len(getattr(left, "terms", ())) > MAX_TERMS:
                parser.raise_error(f"a size may have at most {MAX_TERMS} terms", start)
        return left

    def _factor(self, depth: int) -> int:
        parser, start = self.parser, self.parser.pos
        self.factors += 1
        if depth > MAX_NESTING or self.factors > MAX_FACTORS:
            parser.raise_error("this size is too long, or nested too deeply")
        if parser.parse_optional_punctuation("-"):
            return -self._factor(depth + 1)
        if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            return number
        is_minimum = parser.parse_optional_keyword("min") is not None
        if parser.parse_optional_punctuation("("):
            inner = self.sum(depth + 1)
            if is_minimum:
                parser.parse_punctuation(",")
                inner = minimum(inner, self.sum(depth + 1))
            parser.parse_punctuation(")")
            return inner
        name = parser.parse_identifier(context_msg=" in a size")
        if name not in (declared := vars(parser).get(_DECLARED, {})):
            example = f"#{name} = #ten.dim<1 to 1024>"
            parser.raise_error(f"the dim '{name}' is not declared; write {example} above", start)
        return declared[name]
