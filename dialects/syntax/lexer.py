"""A lexer for MLIR text that takes one regular expression match a token.

Unlike xDSL's, it refuses an unclosed string in linear time, and reads escaped UTF-8 as a string.
"""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, StringLiteral
from xdsl.utils.mlir_lexer import MLIRTokenKind as Kind

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_BARE = r"[A-Za-z_][\w$.]*"
_SUFFIX = r"(?:\d+|[A-Za-z$._-][\w$.-]*)"
_PATTERNS: dict[Kind | None, str] = {
    None: r"->|\.\.\.|\{-#|#-\}|[-:,=<>{}()\[\]+?/*|]",
    Kind.BARE_IDENT: _BARE,
    Kind.PERCENT_IDENT: "%" + _SUFFIX,
    Kind.FLOAT_LIT: r"\d+\.\d*(?:[eE][+-]?\d+)?|\d+[eE][+-]\d+",
    Kind.INTEGER_LIT: r"0x[0-9A-Fa-f]+|\d+",
    Kind.STRING_LIT: _STRING,
    Kind.AT_IDENT: f"@(?:{_BARE}|{_STRING})",
    Kind.HASH_IDENT: "#" + _SUFFIX,
    Kind.EXCLAMATION_IDENT: "!" + _SUFFIX,
    Kind.CARET_IDENT: r"\^" + _SUFFIX,
    Kind.EOF: r"\Z",
}
_KINDS = (None, *_PATTERNS)
_PUNCTUATION = {kind.value: kind for kind in Kind if isinstance(kind.value, str)}
_TOKEN = re.compile(
    r"(?:\s++|//[^\n]*+)*+(?:" + "|".join(f"({each})" for each in _PATTERNS.values()) + ")?",
    re.ASCII,
)


class Lexer(MLIRLexer):
    def lex(self) -> MLIRToken:
        match = _TOKEN.match(self.input.content, self.pos)
        assert match is not None, "every part of the pattern is optional"
        if (group := match.lastindex) is None:
            raise self._stray(match.end())
        start, self.pos = match.span(group)
        kind = _KINDS[group] or _PUNCTUATION[match.group(group)]
        if kind is Kind.STRING_LIT:
            return self._string(StringLiteral(start, self.pos, self.input))
        return Token(kind, Span(start, self.pos, self.input))

    def _string(self, literal: StringLiteral) -> MLIRToken:
        try:
            literal.bytes_contents.decode()
        except UnicodeDecodeError:
            return Token(Kind.BYTES_LIT, literal)
        return Token(Kind.STRING_LIT, literal)

    def _stray(self, at: int) -> ParseError:
        character = self.input.content[at]
        if character == '"':
            problem = "this string is not closed on its line"
        elif character in "%@#!^":
            problem = f"expected a name after '{character}'"
        else:
            problem = f"unexpected character {character!r} (U+{ord(character):04X})"
        return ParseError(Span(at, at + 1, self.input), problem)
