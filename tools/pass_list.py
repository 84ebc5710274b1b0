"""Passes by name: ours and those of extensions, their options, and `-p` text."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from ..dialects.registry import extensions
from ..passes.pipelines import PASSES
from .command import UsageError


def all_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    offered = {name: load for each in extensions() for name, load in each.all_passes.items()}
    return dict(PASSES) | {name: load for name, load in offered.items() if name not in PASSES}


def parse_passes(text: str) -> list[ModulePass]:
    """The passes of `fuse,remat{budget="1GiB"}`, with each pipeline replaced by its own."""
    if anchored := re.fullmatch(r"\s*builtin\.module\((.*)\)\s*", text, re.DOTALL):
        text = anchored[1]
    try:
        specs = list(parse_pipeline(_without_spaces(text)))
    except (ArgSpecParseError, ValueError) as error:
        problem = str(error).rstrip().rpartition("\n")[2].strip()
        example = """-p 'autodiff,remat{budget="64MiB"},fuse'"""
        raise UsageError(f"cannot read the passes ({problem}); write them as {example}") from None
    return [each for spec in specs for each in _expanded(_create(spec))]


def _without_spaces(text: str) -> str:
    return ",".join(part.strip() for part in text.split(","))


def _create(spec: ArgSpec) -> ModulePass:
    load = PASSES.get(spec.name) or all_passes().get(spec.name)
    if load is None:
        close = get_close_matches(spec.name, all_passes(), 1)
        cure = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(all_passes())}"
        raise UsageError(f"there is no pass '{spec.name}'; {cure}")
    kind = load()
    try:
        return kind.from_spec(spec)
    except ValueError:
        options = " ".join(f"{name}={value}" for name, value, _ in options_of(kind))
        takes = f"takes the options {{{options}}}" if options else "takes no options"
        raise UsageError(f"cannot run {spec}: '{spec.name}' {takes}") from None


def _expanded(each: ModulePass) -> Iterator[ModulePass]:
    inner = getattr(each, "passes", None)
    if inner is None:
        yield each
        return
    for part in inner():
        yield from _expanded(part)


def options_of(kind: type[ModulePass]) -> list[tuple[str, str, str]]:
    """Name, type and default of each option."""
    options = []
    for field in dataclasses.fields(kind):
        if field.name == "name" or not field.init:
            continue
        type = field.type.__name__ if inspect.isclass(field.type) else str(field.type)
        unset = field.default in (None, dataclasses.MISSING)
        default = str(field.default).lower() if isinstance(field.default, bool) else field.default
        type = type.replace(" ", "").replace("|None", "")
        options.append((field.name.replace("_", "-"), type, "" if unset else str(default)))
    return options


def summary(kind: type) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join((inspect.getdoc(kind) or "").split("\n\n")[0].split())
