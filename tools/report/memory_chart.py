"""The arena over time, as SVG: each temporary at its offset, for as long as it is live."""

from html import escape
from itertools import pairwise

from ...dialects.budget import format_size
from ...passes.plan_memory import Layout
from .replay import Replay
from .sections import marks

WIDTH, HEIGHT, LEFT, TOP, BOTTOM = 1400, 230, 76, 18, 22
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
    for each in layout.temporaries.values():
        low, high = y(each.offset), y(each.offset + each.nbytes)
        size = f'width="{x(each.last + 1) - x(each.first):.2f}" height="{low - high:.2f}"'
        origin = marks(replay.origin(each.value.owner))
        title = f"<title>{escape(str(each))}</title>"
        shapes.append(f'<rect x="{x(each.first)}" y="{high}" {size}{origin}>{title}</rect>')
    spans = zip(pairwise(range(steps + 1)), layout.live_bytes(), strict=True)
    points = " ".join(f"{x(end)},{y(size)}" for ends, size in spans for end in ends)
    shapes.append(f'<polyline points="{points}"/>')
    if budget is not None and in_view:
        shapes.append(level(budget, "budget", "budget: "))
    label = f"the {steps} launches and copies in order, with each loop's body once"
    shapes.append(f'<text x="{LEFT}" y="{HEIGHT - 5}">{label}</text>')
    legend = "".join(f'<span><i class="{kind}"></i>{text}</span>' for kind, text in _LEGEND.items())
    chart = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="the arena over time">'
    return f"<nav>{legend}</nav>{chart}{''.join(shapes)}</svg>"
