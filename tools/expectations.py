"""`--verify-diagnostics`: matches errors with `// expected-error {{...}}` comments, both ways."""

import re
from dataclasses import dataclass

from xdsl.dialects.builtin import FileLineColLoc

from ..dialects.diagnostics import CompileError
from ..dialects.parsing import SourceText

_COMMENT = re.compile(r"//.*?\bexpected-(?=error|note)")
_EXPECTATION = re.compile(
    r"expected-(?P<kind>error|note)(?P<regex>-re)?\s*"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))?\s*(?:\{\{(?P<text>.*)\}\}\s*$)?"
)


@dataclass(frozen=True)
class Expectation:
    comment: FileLineColLoc
    kind: str
    line: int | None  # None: anywhere
    text: str
    pattern: re.Pattern[str]

    def is_met_by(self, error: CompileError) -> bool:
        """A hint counts as the error's note."""
        if self.line is not None and not (error.position and error.position.line.data == self.line):
            return False
        return bool(
            self.pattern.search(error.problem if self.kind == "error" else error.hint or "")
        )


def read_expectations(source: SourceText) -> list[Expectation]:
    lines = source.text.split("\n")
    found: list[Expectation] = []
    for index, line in enumerate(lines):
        if (comment := _COMMENT.search(line)) is None:
            continue
        match = _EXPECTATION.search(line, comment.start())
        assert match is not None
        place = source.location(index, match.start())
        if (text := match["text"]) is None:
            hint = "write it as: expected-error @+1 {{part of the message}}"
            raise CompileError(place, "this expectation is malformed", hint=hint)
        # In the regex form, what stands in inner braces is a pattern and the rest is literal.
        pieces = re.split(r"\{\{(.*?)\}\}", text) if match["regex"] else [text]
        try:
            pattern = re.compile(
                "".join(p if i % 2 else re.escape(p) for i, p in enumerate(pieces))
            )
        except re.error as error:
            raise CompileError(place, f"invalid regular expression: {error}") from None
        target = _target(lines, index, match["where"])
        number = None if target is None else target + source.first_line
        found.append(Expectation(place, match["kind"], number, text, pattern))
    return found


def _target(lines: list[str], index: int, where: str | None) -> int | None:
    if where == "unknown":
        return None
    if where not in ("above", "below"):
        return index + int(where or 0)
    step = 1 if where == "below" else -1
    index += step
    while 0 <= index < len(lines) and _COMMENT.search(lines[index]):
        index += step
    return index


def mismatches(expectations: list[Expectation], error: CompileError | None) -> list[CompileError]:
    """An error for each expectation that `error` does not meet, and for `error` if none does."""
    unmet = [each for each in expectations if error is None or not each.is_met_by(error)]
    faults = [
        CompileError(each.comment, f'expected {each.kind} "{each.text}" was not produced')
        for each in unmet
    ]
    if error and all(each in unmet for each in expectations if each.kind == "error"):
        faults.insert(0, CompileError(error.position, f"unexpected error: {error.problem}"))
    return faults
