"""The manual is true: its listings run, its links lead somewhere, and its references are fresh."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from backlit.dialects.parsing import new_context, parse, to_text
from backlit.tools.pass_list import parse_passes

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))
IN_EVERY_RUN = ("tutorial", "gradients", "memory", "loops", "stablehlo", "torch")


def listings(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.stem, marks=[] if page.stem in IN_EVERY_RUN else [pytest.mark.slow]
        )
        for page in PAGES
        if listings(page, "python")
    ],
)
@pytest.mark.filterwarnings("error:backlit cannot compile")
def test_python_listings_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKLIT_TARGET", "cpu")
    (script := tmp_path / "page.py").write_text("\n".join(listings(page, "python")))
    runpy.run_path(str(script))


@pytest.mark.parametrize("name", ["gradients.md", "memory.md"])
def test_a_listing_that_starts_with_a_command_is_what_it_prints(name):
    files, checked = {}, 0
    for listing in listings(ROOT / "docs" / name, "mlir"):
        heading = listing.splitlines()[0]
        first, *words = shlex.split(heading.removeprefix("//"))
        if not words:
            files[first] = listing
            continue
        module = parse(files[words[0]], words[0])
        for each in parse_passes(words[2]):
            each.apply(new_context(), module)
        (function,) = module.ops
        short = re.sub(r" : tensor.* -> ", " : ", to_text(function))  # operand types are optional
        assert listing == f"{heading}\n{short.strip()}\n"
        checked += 1
    assert checked


def test_the_commands_and_lit_tests_of_the_guide(tmp_path):
    guide = ROOT / "docs" / "commands.md"
    commands = listings(guide, "sh")
    for number, test in enumerate(listings(guide, "mlir")):
        (path := tmp_path / f"{number}.mlir").write_text(test)
        commands += [line.replace("%s", str(path)) for line in re.findall(r"// RUN: (.*)", test)]
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:{os.path.dirname(sys.executable)}"}
    shell = ["bash", "-eo", "pipefail", "-c", "\n".join(commands)]
    done = subprocess.run(shell, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and len(commands) == 4, done.stderr


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {link}"
        for page in (*PAGES, *ROOT.glob("*.md"))
        for link in re.findall(r"\]\((?!https?:|#)([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
        if not (page.parent / link).exists()
    ]
    assert not broken


def test_the_op_and_pass_references_are_fresh():
    for path, text in runpy.run_path(str(ROOT / "scripts" / "ir_reference.py"))["pages"]().items():
        assert path.read_text() == text, "run `make docs`"
