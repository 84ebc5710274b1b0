"""The pages on gradients, memory and loops: their Python runs, and their listings are true."""

import re
import shlex
from pathlib import Path

import pytest

from backlit.dialects.parsing import new_context, parse, to_text
from backlit.tools.pass_list import parse_passes

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def listings(page):
    """Each block that starts with a command, and the function that this command prints."""
    files = {}
    for block in blocks(page, "mlir"):
        name, *words = shlex.split(block.splitlines()[0].removeprefix("//"))
        if not words:
            files[name] = block
            continue
        module = parse(files[words[0]], words[0])
        for each in parse_passes(words[2]):
            each.apply(new_context(), module)
        (function,) = module.ops
        short = re.sub(r" : tensor.* -> ", " : ", to_text(function))  # operand types are optional
        yield block, f"{block.splitlines()[0]}\n{short.strip()}\n"


@pytest.mark.parametrize("page", ["gradients.md", "memory.md"])
def test_listings_are_true(page):
    listed, printed = zip(*listings(page))
    assert listed == printed


@pytest.mark.parametrize("page", ["gradients.md", "memory.md", "loops.md"])
def test_examples_run(page):
    exec("".join(blocks(page, "python")), {})
