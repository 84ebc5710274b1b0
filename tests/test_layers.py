"""Imports inside the package are relative, and point only down the list of layers."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    ["tools"],
    ["interop"],
    ["nn", "optim"],
    ["frontend"],
    ["runtime"],
    ["codegen"],
    ["passes"],
    ["dialects"],
]
HEIGHT = {folder: -level for level, folders in enumerate(LAYERS) for folder in folders}
UPWARD = {("runtime.executable", "tools.report.write_report")}  # `Executable.report`, on first use
RELATIVE = re.compile(r"(\.\.+)([a-z_][\w.]*)")  # a string for `import_module`


def imports():
    """Each module, with the name of each thing that it imports: from the root, or absolute."""
    for path in (path for folder in HEIGHT for path in (ROOT / folder).rglob("*.py")):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*parts[: -node.level or 0], *filter(None, [node.module])]
                for alias in node.names:
                    yield ".".join(parts), ".".join([*base, alias.name]), node.level > 0
            elif isinstance(node, ast.Constant) and (text := RELATIVE.fullmatch(str(node.value))):
                yield ".".join(parts), ".".join([*parts[: -len(text[1])], text[2]]), True


def layer(name):
    return name.partition(".")[0]


def test_every_package_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"benchmarks"} == set(HEIGHT)


def test_imports_point_down():
    upward = {
        (module, name)
        for module, name, is_relative in imports()
        if is_relative and HEIGHT.get(layer(name), 1) > HEIGHT[layer(module)]
    }
    assert upward == UPWARD


def test_imports_are_relative():
    assert [
        (m, name) for m, name, relative in imports() if not relative and layer(name) == "backlit"
    ] == []


def test_layers_and_optimizers_use_the_public_api_alone():
    private = {
        (module, name)
        for module, name, is_relative in imports()
        if is_relative
        and layer(module) in ("nn", "optim")
        and layer(name) not in ("nn", "optim")
        and not name.startswith("frontend.api")
    }
    assert private == {("nn.__init__", "frontend.array.attention.attention")}  # it is an op
