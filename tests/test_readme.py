"""The README's listings are what the tools print."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_listings_are_printed_in_this_order():
    source = ROOT / "examples/slope.mlir"
    command = ["backlit-opt", source, "-p", "to-cuda", "-t", "cuda", "--print-between-passes"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    printed = map(str.strip, (source.read_text() + done.stderr + done.stdout).splitlines())
    listed = [line.strip() for block in blocks("(?:mlir|cuda)") for line in block.splitlines()]
    assert len(listed) > 30
    for line in listed:
        assert line == "..." or line in printed, line


def test_the_python_example_trains():
    (example,) = blocks("python")
    names = {}
    exec(example, names)
    assert float(names["value"]) < 0.05
