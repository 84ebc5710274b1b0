"""The report's listings and its table of kernels, as HTML. All text in them is escaped."""

import os
import re
from collections.abc import Iterable
from html import escape

from ...dialects.budget import format_size
from ...dialects.diagnostics import source_lines
from ...runtime.plan import Plan
from ...runtime.profile import Profile, spell_lines
from .replay import Line, Origin, Replay

WIDEST_LINE, MOST_LINES, LINES_OF_CONTEXT = 400, 30_000, 2


def marks(origin: Origin | None, kernel: str | None = None) -> str:
    """The attributes by which the page's script finds what belongs together."""
    text = f' data-kernel="{escape(kernel)}"' if kernel else ""
    if origin is not None:
        text += f' data-op="{origin.number}" data-family="{origin.family}"'
        if origin.position is not None:
            text += (
                f' data-line="{escape(origin.position.filename.data)}:{origin.position.line.data}"'
            )
    return text + " data-recomputed" * bool(origin and origin.recomputed)


def listings(replay: Replay, generated: str | None) -> str:
    """The source, each level, and the generated code, side by side."""
    panes = {"source": _source_rows(next(iter(replay.levels.values())))}
    for level, lines in replay.levels.items():
        panes[level] = [_row(line.text, marks(line.origin, line.kernel)) for line in lines]
    if generated is not None:
        kernels = {line.kernel for lines in replay.levels.values() for line in lines}
        names = (
            (text, re.search(r"\bvoid .*?(\w+)\(const", text)) for text in generated.split("\n")
        )
        panes["C" if "simd" in panes else "CUDA"] = [
            _row(text, marks(None, found[1] if found and found[1] in kernels else None))
            for text, found in names
        ]
    panes = {name: rows for name, rows in panes.items() if rows}
    shown = [name for name in panes if name in ("source", "ten", "kern", "host")] or list(panes)
    shown = list(panes) if len(panes) <= 4 else shown
    boxes = (
        f'<label><input type="checkbox" value="{name}"{" checked" * (name in shown)}>{name}</label>'
        for name in panes
    )
    columns = (
        f'<div class="pane" id="level-{name}"{" hidden" * (name not in shown)}>'
        f'<h3>{name}<span></span></h3><div class="rows">{_joined(rows)}</div></div>'
        for name, rows in panes.items()
    )
    advice = "<em>Click a line to light up what it became, and what it came from.</em>"
    return f'<nav>{"".join(boxes)}{advice}</nav><div class="panes">{"".join(columns)}</div>'


def _row(text: str, attributes: str = "") -> str:
    shown = text if len(text) <= WIDEST_LINE else text[:WIDEST_LINE] + " ..."
    return f"<p{attributes}>{escape(shown, quote=False) or ' '}</p>"


def _joined(rows: list[str]) -> str:
    if len(rows) > MOST_LINES:
        rest = f"// and {len(rows) - MOST_LINES:,} more lines, which Executable.ir gives"
        rows = [*rows[:MOST_LINES], _row(rest)]
    return "".join(rows)


def _source_rows(lines: Iterable[Line]) -> list[str]:
    """The lines that ops came from, with a few around them."""
    used: dict[str, set[int]] = {}
    for line in lines:
        if line.origin and (position := line.origin.position):
            used.setdefault(position.filename.data, set()).add(position.line.data)
    rows: list[str] = []
    for name, numbers in used.items():
        if not (texts := source_lines(name)):
            continue
        around = range(-LINES_OF_CONTEXT, LINES_OF_CONTEXT + 1)
        rows.append(_row(os.path.basename(name), ' class="file"'))
        for number in sorted({n + step for n in numbers for step in around}):
            if 0 < number <= len(texts):
                mark = f' data-line="{escape(name)}:{number}"' if number in numbers else ""
                rows.append(_row(f"{number:4} {texts[number - 1].rstrip()}", mark))
    return rows


def kernel_table(replay: Replay, plan: Plan, profile: Profile | None) -> str:
    """Each kernel's work in one call, slowest first."""
    times = {each.name: each for each in profile or () if each.seconds}
    counts = plan.launch_counts() | {each.name: each.launches for each in profile or ()}
    total = profile.seconds if profile else 0
    header = ["kernel", "launches", "tasks", "bytes", "flops"]
    header += ["ms", "share", "GFLOP/s", "GB/s"] * bool(times) + ["source", "not fused with"]
    rows: list[str] = []
    for name in sorted(counts, key=lambda name: -times[name].seconds if name in times else 0):
        kernel, launches = plan.kernels[name], counts[name]
        work = format_size(kernel.nbytes * launches), f"{kernel.flops * launches:,}"
        cells = [escape(name), str(launches), str(kernel.tasks), *work]
        if (time := times.get(name)) is not None:
            share = f'<meter value="{time.seconds / total:.3f}"></meter> {time.seconds / total:.0%}'
            cells += [
                f"{time.seconds * 1e3:.3f}",
                share,
                f"{time.gflops:.1f}",
                f"{time.gbytes:.1f}",
            ]
        elif times:
            cells += [""] * 4
        reasons = (escape(_short(reason)) for reason in replay.reasons.get(name, ()))
        cells += [escape(spell_lines(kernel.locations)), "<br>".join(reasons)]
        rows.append(f"<tr{marks(None, name)}>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    return (
        f"<table><tr>{''.join(f'<th>{name}</th>' for name in header)}</tr>{''.join(rows)}</table>"
    )


def _short(text: str) -> str:
    """Without the folders of the paths in it."""
    return re.sub(r"\S*/(?=\S+:\d)", "", text)
