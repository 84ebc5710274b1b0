"""Writes docs/api.md from the public names' signatures and docstrings."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import backlit as bl

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# The top-level names, by the module that defines them.
SECTIONS = {
    "Compiling": "jit driver executable diagnostics locations",
    "Arrays and files": "array tensor placement saving",
    "Transformations": "differentiate custom_vjp checkpoint scan compute positions foreach",
    "Several processes": "world collectives",
    "Making arrays, and element types": "creation type_queries",
    "Elementwise functions": "elementwise special",
    "Shapes and indexing": "manipulation indexing",
    "Reductions, products and sorting": "reductions products sorting",
}
NAMESPACES = ("random", "tree", "nn", "nn.init", "optim")
NOT_CONSTRUCTED = {"Array", "Executable", "Tensor", "Optimizer"}
INTERNAL = {"Executable.run", "Executable.plan"}  # they take and give the runtime's own types


def _call(name: str, value: Any, is_method: bool = False) -> str:
    """The signature, without annotations."""
    if isinstance(value, type) and (issubclass(value, Exception) or name in NOT_CONSTRUCTED):
        return name
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters[is_method:])}".replace("'", '"')


def _row(code: str, value: Any) -> str:
    summary = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    return f"| `{code}` | {summary.replace('|', '&#124;')} |"


def _rows(name: str, value: Any) -> Iterator[str]:
    yield _row(_call(name, value), value)
    for key, member in vars(value).items() if isinstance(value, type) else ():
        inherited = value is bl.Array and key in vars(bl.Tensor)
        is_private = key.startswith("_") or f"{name}.{key}" in INTERNAL
        if is_private or inherited or not getattr(member, "__doc__", None):
            continue
        if isinstance(member, property):
            yield _row(f"{name}.{key}", member)
        elif inspect.isfunction(member):
            yield _row(_call(f"{name}.{key}", member, is_method=True), member)


def _table(title: str, members: dict[str, Any]) -> list[str]:
    rows = [row for name, value in members.items() for row in _rows(name, value)]
    return [f"## {title}", "", "| name | meaning |", "|---|---|", *rows, ""]


def page() -> str:
    lines = [
        "# API reference",
        "",
        "Every public name of `import backlit as bl`, with the start of its docstring; `help`",
        "gives the rest. `python scripts/api_reference.py` writes this page.",
        "All of it [stays as it is](compatibility.md) in later releases.",
        "",
    ]
    rest = {name: getattr(bl, name) for name in dir(bl) if name not in NAMESPACES}
    home = lambda value: getattr(value, "__module__", "").rpartition(".")[2]
    for title, modules in SECTIONS.items():
        names = [n for module in modules.split() for n in rest if home(rest[n]) == module]
        lines += _table(title, {name: rest.pop(name) for name in names})
    for name, value in rest.items():
        if getattr(value, "__module__", "").startswith("backlit"):
            raise SystemExit(f"add {home(value)}, the module of bl.{name}, to SECTIONS")
    lines += ["## Types and constants", "", ", ".join(f"`{name}`" for name in rest), ""]
    for path in NAMESPACES:
        module: Any = bl
        for part in path.split("."):
            module = getattr(module, part)
        members = {name: getattr(module, name) for name in module.__all__}
        lines += _table(f"`bl.{path}`", {n: v for n, v in members.items() if callable(v)})
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
