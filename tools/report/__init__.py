"""The report: one HTML file that needs no network, with a program's levels, memory and kernels."""

import os
from html import escape
from importlib.resources import files
from pathlib import Path

import numpy as np

from ...dialects.budget import format_size
from ...dialects.diagnostics import Error
from ...runtime.executable import Executable
from ...runtime.profile import Profile, measure
from ...runtime.programs import Compiled
from .memory_chart import memory_chart
from .replay import Replay
from .sections import kernel_table, listings

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def write_report(
    executable: Executable, path: str | os.PathLike[str], profile: Profile | None = None
) -> None:
    """Without a `profile`, the kernels are timed on made-up arguments where that is safe."""
    replay, is_compiled = Replay(executable), executable.target != "numpy"
    title = escape(f"backlit: @{replay.name} on {executable.target}")
    sections = {"Levels": listings(replay, executable.source if is_compiled else None)}
    if replay.layout is not None:
        sections["Memory"] = memory_chart(replay, replay.layout)
    if is_compiled:
        sections["Kernels"] = kernel_table(replay, executable.plan, profile or _timed(executable))
    asset = lambda name: files(__name__).joinpath(name).read_text("utf-8")
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>{title}</title>
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width"><style>{asset("report.css")}</style></head>
<body><header><h1>{title}</h1>{_figures(executable, replay.budget)}</header>
{"".join(f'<section id="{k.lower()}"><h2>{k}</h2>{v}</section>' for k, v in sections.items())}
<script>{asset("report.js")}</script></body></html>
"""
    try:
        Path(path).write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def _figures(executable: Executable, budget: int | None) -> str:
    stats = executable.stats
    figures = {"MFLOP": f"{stats.flops / 1e6:,.2f}"}
    if executable.target != "numpy":
        figures |= {
            "recomputed": f"{stats.recomputed_flops / (stats.flops or 1):.0%}",
            "kernels": str(stats.kernels),
            "launches": str(stats.launches),
            "working memory": format_size(stats.arena_bytes),
            "budget": "none" if budget is None else format_size(budget),
        }
    items = (f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in figures.items())
    return f"<dl>{''.join(items)}</dl>"


def _timed(executable: Executable) -> Profile | None:
    """The simulator has no times, and an exchange would wait for ranks that write no report.

    A loop with no `max_steps` might never end on made-up arguments.
    """
    if executable.target == "cuda-sim" or executable.plan.exchanged or executable.plan.may_not_end:
        return None
    assert isinstance(executable.program, Compiled)
    generator = np.random.default_rng(0)
    arguments = [
        np.zeros(shape, dtype)
        if dtype.kind in "biu"
        else np.asarray(generator.random(shape, np.float32), dtype)
        for shape, dtype in executable.program.signature.largest_arguments
    ]
    try:
        return measure(executable.program, arguments)
    except IndexError:
        return None
