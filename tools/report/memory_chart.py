"""The arena over time, as SVG: each temporary at its offset, for as long as it is live."""

import os
from html import escape
from itertools import pairwise

from ...dialects.budget import format_size
from ...passes.plan_memory import Layout
from ...passes.plan_memory.layout import Temporary
from .replay import Origin, Replay
from .sections import marks

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1400, 230, 76, 18, 22
LABEL_HEIGHT, CHARACTER_WIDTH = 11, 6.2  # of the monospace font of `text.label` in report.css
_LEGEND = {"kept": "a tensor or scratch", "again": "recomputed", "live": "all that is live"}


def memory_chart(replay: Replay, layout: Layout) -> str:
    if not layout.arena_bytes:
        return "<p>The program needs no working memory.</p>"
    steps, budget = len(layout.timeline), replay.budget
    in_view = budget is not None and budget <= 4 * layout.arena_bytes
    top = max(layout.arena_bytes, budget if budget and in_view else 0)
    x = lambda step: round(LEFT + (WIDTH - LEFT) * step / steps, 2)
    y = lambda offset: round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * offset / top, 2)

    def level(size: int, kind: str, label: str = "") -> str:
        line = f'<line class="{kind}" x1="{LEFT}" x2="{WIDTH}" y1="{y(size)}" y2="{y(size)}"/>'
        at = f'x="{WIDTH}" y="{y(size) - 5}"' if label else f'x="{LEFT - 6}" y="{y(size) + 4}"'
        return (
            f'{line}<text class="{kind}" {at} text-anchor="end">{label}{format_size(size)}</text>'
        )

    shapes = [level(top * quarter // 4, "grid") for quarter in range(5)]
    labels: list[str] = []
    for each in layout.temporaries.values():
        left, right = x(each.first), x(each.last + 1)
        low, high = y(each.offset), y(each.offset + each.nbytes)
        size = f'width="{right - left:.2f}" height="{low - high:.2f}"'
        origin = replay.origin(each.value.owner)
        title = f"<title>{escape(str(each))}</title>"
        shapes.append(f'<rect x="{left}" y="{high}" {size}{marks(origin)}>{title}</rect>')
        if text := _label(each, origin, right - left, low - high):
            kind = "label again" if origin and origin.recomputed else "label"
            middle = f'x="{(left + right) / 2:.2f}" y="{(low + high) / 2:.2f}"'
            labels.append(f'<text class="{kind}" {middle}>{escape(text)}</text>')
    spans = zip(pairwise(range(steps + 1)), layout.live_bytes(), strict=True)
    points = " ".join(f"{x(end)},{y(size)}" for ends, size in spans for end in ends)
    shapes.append(f'<polyline points="{points}"/>')
    shapes += labels
    if budget is not None and in_view:
        shapes.append(level(budget, "budget", "budget: "))
    label = f"the {steps} launches and copies in order, with each loop's body once"
    shapes.append(f'<text x="{LEFT}" y="{HEIGHT - 5}">{label}</text>')
    legend = "".join(f'<span><i class="{kind}"></i>{text}</span>' for kind, text in _LEGEND.items())
    chart = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="the arena over time">'
    return f"<nav>{legend}</nav>{chart}{''.join(shapes)}</svg>"


def _label(temporary: Temporary, origin: Origin | None, width: float, height: float) -> str:
    """As much of a block's size, source line and type as fits inside it; perhaps nothing."""
    parts = [format_size(temporary.nbytes), str(temporary.value.type)]
    if origin and (position := origin.position):
        parts.insert(1, f"{os.path.basename(position.filename.data)}:{position.line.data}")
    texts = (", ".join(parts[:count]) for count in range(len(parts), 0, -1))
    fits = lambda text: height >= LABEL_HEIGHT and (len(text) + 1) * CHARACTER_WIDTH <= width
    return next(filter(fits, texts), "")
