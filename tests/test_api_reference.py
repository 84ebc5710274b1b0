"""The public names are documented, and the layers and optimizers use no others."""

import ast
import runpy
from pathlib import Path

import backlit as bl

ROOT = Path(__file__).parents[1]


def test_the_reference_is_true():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python scripts/api_reference.py"
    assert "|  |" not in script["page"](), "a public name has no docstring"


def test_layers_and_optimizers_use_only_documented_names():
    for path in (*ROOT.glob("nn/*.py"), *ROOT.glob("optim/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "bl":
                assert node.attr in dir(bl), path
