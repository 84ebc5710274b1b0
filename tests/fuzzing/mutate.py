"""Feeds damaged IR and StableHLO to the compiler: `python -m fuzzing.mutate --help`.

A file may be refused with an `Error`. Any other exception is a fault, as is a hang, and text that
was accepted must print and parse again.
"""

import argparse
import faulthandler
import random
import re
import resource
import signal
import sys
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path

import backlit as bl
from backlit.dialects.parsing import parse, to_text
from backlit.dialects.target import target_of
from backlit.passes.stages import lower

ROOT = Path(__file__).parents[2]
SECONDS = 20
_TOKEN = re.compile(
    r'\s+|"[^"\n]*"|[%@#!^]?[A-Za-z_][\w.$]*|%\d+|-?\d+(?:\.\d+(?:e[-+]?\d+)?)?|->|.'
)
_NUMBERS = ["0", "1", "2", "3", "-1", "7", "65", "4294967296", "9" * 30, "0.5", "1e999", "0xFF"]
_SIZES = [
    "{t}",
    "{t - 1}",
    "{-t}",
    "{2 * t}",
    "{t * t}",
    "{t floordiv 2}",
    "{min(t, 2)}",
    "{t mod 3}",
]
_ODD = ["", "\0", "\ufeff", "é", "\r", "\\", '"', "?", "*", "//", "[" * 500, "{" * 500, "<" * 500]


def corpus(folders=()):
    """The pieces of the lit tests, the examples, and the files in `folders`: one list for each."""

    def pieces(*folders):
        files = sorted(file for folder in folders for file in Path(folder).rglob("*.mlir"))
        texts = (piece for file in files for piece in file.read_text().split("// -----"))
        return [re.sub(r"(?m)^\s*//.*\n", "", text) for text in texts if len(text) < 30_000]

    ours = pieces(ROOT / "tests" / "filecheck", ROOT / "examples")
    return [[text for text in ours if _parses(text)], ours, *map(pieces, folders)]


def _parses(text):
    try:
        return bool(parse(text).body.ops)
    except bl.Error:
        return False


def _kind(token):
    return re.sub(r"(?s)\d.*", "0", re.sub(r"(?s)[A-Za-z_].*", "a", token[:2].lstrip("-")))


def mutated(text, other, rng):
    """`text` with one thing wrong. Most changes keep the syntax, so that they reach further."""
    tokens, lines = _TOKEN.findall(text) or [""], text.splitlines(keepends=True) or [""]
    at = rng.choice([n for n, token in enumerate(tokens) if token.strip()] or [0])
    line, old = rng.randrange(len(lines)), tokens[at]
    alike = [each for each in tokens + _TOKEN.findall(other) if _kind(each) == _kind(old)] or [""]
    match rng.randrange(13):
        case 0:
            return text[: rng.randint(0, len(text))]
        case 1:
            return "".join(lines[:line] + lines[line + 1 :])
        case 2:
            lines.insert(line, rng.choice(lines + other.splitlines(keepends=True)))
            return "".join(lines)
        case 3:
            tokens[at] = rng.choice(_ODD) + rng.choice(["", old])
        case 4:
            del tokens[at : at + rng.randint(1, 4)]
        case 5 | 6:  # one size or one element type, wherever it stands
            sizes, types = r"(?<![A-Za-w%#\d.])\d+(?![\d.])", r"(?:bf|f|ui|i)\d+\b"
            pattern, choices = rng.choice([(sizes, _NUMBERS), (types, _TYPES)])
            old, new = rng.choice(re.findall(pattern, text) or [""]), rng.choice(choices)
            return re.sub(pattern, lambda match: new if match[0] == old else match[0], text)
        case 7 | 8:
            numbers = [n for n, token in enumerate(tokens) if _kind(token) == "0"] or [at]
            tokens[rng.choice(numbers)] = rng.choice(_NUMBERS)
        case 9:
            return with_a_size(text, rng)
        case _:
            tokens[at] = rng.choice(alike)
    return "".join(tokens)


def with_a_size(text, rng):
    """One number becomes a size that varies: in one place, or wherever it stands."""
    found = list(re.finditer(r"(?<![A-Za-w%#@\d._])\d+(?![\d.])", text))
    if not found:
        return text
    old, everywhere = rng.choice(found), rng.random() < 0.6
    size, most = rng.choice(_SIZES + ["{t}"] * 8), max(int(old[0][:9]), 2)
    for match in reversed([each for each in found if each[0] == old[0]] if everywhere else [old]):
        text = text[: match.start()] + size + text[match.end() :]
    declaration = f"#t = #ten.dim<{rng.choice([0, 1, 1])} to {most}>\n"
    return text if "#t = " in text else declaration + text


_TYPES = [
    "i1",
    "i4",
    "i8",
    "ui8",
    "i32",
    "si32",
    "i64",
    "ui64",
    "index",
    "f16",
    "bf16",
    "f32",
    "f64",
]


def text_of(seed, groups, sizes=False):
    rng = random.Random(seed)
    text, other = (rng.choice(rng.choice(groups)) for _ in range(2))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        text = with_a_size(text, rng) if sizes else mutated(text, other, rng)
    return text


class Hang(BaseException):
    pass


def _on_timer(*_):
    raise Hang


def outcome(text, kind):
    """How far the text gets: "refused", "parsed" or "compiled". Raises on a fault."""
    previous = signal.signal(signal.SIGVTALRM, _on_timer)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        try:
            module = parse(text)
        except bl.Error:
            return "refused"
        parse(to_text(module))
        try:
            kind = target.kind if (target := target_of(module)) else kind
            lower(module, kind)
            language = "c" if kind == "cpu" else kind
            getattr(import_module(f"backlit.codegen.{language}"), f"print_{language}")(module)
        except bl.Error:
            return "parsed"
        return "compiled"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def main():
    parser = argparse.ArgumentParser(prog="fuzzing.mutate", description="Compiles damaged files.")
    parser.add_argument("more", nargs="*", type=Path, help="more folders of .mlir files")
    parser.add_argument("--files", type=int, default=20_000, help="how many to try")
    parser.add_argument("--sizes", action="store_true", help="only turn numbers into sizes")
    parser.add_argument("--seed", type=int, default=1, help="the first")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for failures")
    options = parser.parse_args()

    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    options.folder.mkdir(parents=True, exist_ok=True)
    groups, outcomes, places = corpus(options.more), Counter(), set()
    for seed in range(options.seed, options.seed + options.files):
        text, kind = text_of(seed, groups, options.sizes), ("cpu", "cuda")[seed % 2]
        try:
            outcomes[outcome(text, kind)] += 1
        except (Exception, Hang) as error:
            outcomes["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "site-packages" not in frame.filename]
            place = f"{type(error).__name__} at {last[-1].filename}:{last[-1].lineno}"
            if place not in places:
                places.add(place)
                lines = "".join(traceback.format_exception(error)[-6:])[-3000:].splitlines()
                path = options.folder / f"mutated-{seed}-{kind}.mlir"
                path.write_text(text + "".join(f"\n// {line}" for line in lines) + "\n")
                print(f"{path}: {place}: {str(error)[:120]!r}", flush=True)
    print(", ".join(f"{count} {name}" for name, count in outcomes.items()))
    return bool(places)


if __name__ == "__main__":
    sys.exit(main())
