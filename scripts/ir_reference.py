"""Writes docs/ops.md and docs/passes.md from the docstrings of the ops and the passes."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from backlit.dialects.registry import DIALECTS
from backlit.dialects.ten import ELEMENTWISE, Elementwise
from backlit.passes.pipelines import PASSES
from backlit.tools.pass_list import options_of

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by scripts/ir_reference.py. Edit the docstrings, not this page. -->"
_KINDS = {"b": "i1", "i": "signed", "u": "unsigned", "f": "float"}


def _prose(documented: Any) -> str:
    """A docstring as Markdown. Its indented parts are listings already; so are lines of IR."""
    paragraphs = inspect.cleandoc(documented.__doc__ or "").split("\n\n")
    is_listing = lambda text: re.match(r"%|[a-z]+\.[a-z_]+ [%@]", text)
    return "\n\n".join(f"```mlir\n{text}\n```" if is_listing(text) else text for text in paragraphs)


def _syntax(op: Any) -> str:
    """The declared syntax. An op with a body shows its own in its docstring."""
    if not (syntax := getattr(op, "SYNTAX", "")) or op.get_irdl_definition().regions:
        return ""
    return f"`{op.name}{'' if syntax[0] == '{' else ' '}{syntax}`\n\n"


def _ops() -> Iterator[str]:
    yield f"# Ops\n\n{NOTICE}"
    yield (
        "Programs are written in `ten` and `grad`, inside `func.func`; the passes make the other "
        "dialects. In a syntax line, `$name` is an operand or a property, and a part in braces "
        "may be left out. The types follow: `: operands -> results`, or only `: results`."
    )
    for name, load in DIALECTS.items():
        yield f"## `{name}`\n\n{_prose(import_module(f'backlit.dialects.{name}'))}"
        for op in sorted(load().operations, key=lambda op: op.name):
            if not issubclass(op, Elementwise):
                yield f"### `{op.name}`\n\n{_syntax(op)}{_prose(op)}".rstrip()
        if name == "ten":
            yield "### Elementwise ops\n\n" + "\n".join(_elementwise())


def _elementwise() -> Iterator[str]:
    yield "Operands have one shape. Ops on f16 and bf16 compute in f32, and round their result.\n"
    yield "| op | operands | of types | meaning |\n|---|---|---|---|"
    for op in ELEMENTWISE.values():
        kinds = "any" if len(op.KINDS) == 4 else ", ".join(_KINDS[kind] for kind in op.KINDS)
        yield f"| `{op.name}` | {op.ARITY} | {kinds} | {_prose(op).replace('|', '&#124;')} |"


def _passes() -> Iterator[str]:
    yield f"# Passes\n\n{NOTICE}"
    yield "Run them with [`backlit-opt -p`](commands.md). Each reads all that it needs from the IR."
    for name, load in PASSES.items():
        kind: Any = load()
        yield f"## `{name}`\n\n{_prose(kind)}"
        if options := options_of(kind):
            rows = (f"| `{a}` | {b.replace('|', ' or ')} | {c or 'none'} |" for a, b, c in options)
            yield "\n".join(["| option | type | default |", "|---|---|---|", *rows])
        if hasattr(kind, "passes"):
            yield "It runs " + ", ".join(f"`{each.name}`" for each in kind().passes()) + "."


def pages() -> dict[Path, str]:
    parts = {"ops.md": _ops(), "passes.md": _passes()}
    return {DOCS / name: "\n\n".join(each) + "\n" for name, each in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
