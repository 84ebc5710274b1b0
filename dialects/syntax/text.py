"""IR text as people save it: any newline, a byte-order mark, UTF-8 or UTF-16."""

import codecs
import os
import re
import sys
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

from ..diagnostics import CompileError, Error

MAX_FILE_BYTES = 1 << 30

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SPLIT = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class SourceText:
    """The text of a file, or of a piece of it that starts at `first_line`."""

    text: str
    filename: str
    first_line: int = 1

    @classmethod
    def of(cls, text: str, filename: str) -> Self:
        if len(text) > MAX_FILE_BYTES:
            raise _too_large(filename)
        return cls(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), filename)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the file at `path`, or standard input for `-`."""
        name = "<stdin>" if path == "-" else os.fspath(path).encode(errors="replace").decode()
        try:
            if path == "-":
                data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
            elif os.path.getsize(path) > MAX_FILE_BYTES:
                raise _too_large(name)
            else:
                with open(path, "rb") as file:
                    data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise Error(f"cannot read {name}: {error.strerror}; name a file of IR text") from None
        return cls.of(_decode(data, name), name)

    def location(self, row: int, offset: int) -> FileLineColLoc:
        """The place at `offset` in line `row` of the text, both counted from 0."""
        line, column = IntAttr(row + self.first_line), IntAttr(offset + 1)
        return FileLineColLoc(StringAttr(self.filename), line, column)

    def split(self) -> list["SourceText"]:
        """The pieces between `// -----` lines."""
        pieces: list[SourceText] = []
        line = self.first_line
        for text in _SPLIT.split(self.text):
            pieces.append(SourceText(text, self.filename, line))
            line += text.count("\n")
        return pieces


def _too_large(name: str) -> Error:
    return Error(f"{name} is past the limit of 1 GiB of IR text; pass large constants as arguments")


def _decode(data: bytes, name: str) -> str:
    if data.startswith(b"ML\xefR"):
        raise Error(f"{name} is MLIR bytecode; save the program as text, as .as_text() gives it")
    encoding = next((each for mark, each in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise Error(f"{name} holds NUL bytes, so it is not IR text; save it as UTF-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8" and (text := _without_stray_comment_bytes(data)) is not None:
            return text
        place = SourceText("", name).location(data.count(b"\n", 0, error.start), 0)
        problem = f"this is not {encoding.upper()} text"
        raise CompileError(place, problem, hint="save the file as UTF-8") from None


def _without_stray_comment_bytes(data: bytes) -> str | None:
    """The text, if all that is not UTF-8 stands in comments, as an accent in Latin-1 would."""
    text = data.decode("utf-8", "replace")
    code = re.sub(r'("(?:[^"\\\n]++|\\.)*+")|//[^\n]*', r"\1", text)
    return None if "\ufffd" in code else text
