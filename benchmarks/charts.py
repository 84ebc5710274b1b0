"""The benchmarks' pictures."""

from contextlib import contextmanager

PEER_COLORS, OUR_COLORS = ["#c9ced6", "#98a2b0", "#66717f"], ["#d9590d", "#f5a65b"]


@contextmanager
def _axes(path, size):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "backlit"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def speeds(path, results, peers, ours, title):
    """A group of bars for each workload: each library's speed over that of the best peer."""
    best = [min(records[peer]["median"] for peer in peers) for records in results.values()]
    runners = peers | ours
    with _axes(path, (9, 3.4)) as axes:
        for n, (runner, color) in enumerate(zip(runners, PEER_COLORS + OUR_COLORS)):
            heights = [b / records[runner]["median"] for b, records in zip(best, results.values())]
            places = [group + 0.17 * (n - 2) for group in range(len(results))]
            bars = axes.bar(places, heights, 0.16, color=color, label=runners[runner])
            if runner in ours:
                axes.bar_label(bars, fmt="%.1f", fontsize=7)
        axes.axhline(1, color="#444", linewidth=0.6, linestyle=":")
        axes.set_xticks(range(len(results)), list(results))
        axes.set_ylabel("speed (best peer = 1)")
        axes.set_title(title, fontsize=10)
        axes.figure.legend(loc="outside lower center", ncols=len(runners), frameon=False)


def ratios(path, groups, title):
    """A bar for each entry of each group: backlit's speed over that of the best peer."""
    with _axes(path, (9, 3.6)) as axes:
        ticks, first = {}, 0
        for group, gains in groups.items():
            places = range(first, first + len(gains))
            colors = [OUR_COLORS[0] if gain >= 1 else PEER_COLORS[-1] for gain in gains.values()]
            axes.bar_label(axes.bar(places, gains.values(), color=colors), fmt="%.2f", fontsize=7)
            above = {"transform": axes.get_xaxis_transform(), "ha": "center", "fontsize": 8}
            axes.text((places[0] + places[-1]) / 2, 0.97, group, **above)
            ticks, first = ticks | dict(zip(places, gains)), places[-1] + 2
        axes.axhline(1, color="#444", linewidth=0.6, linestyle=":")
        axes.margins(x=0.01, y=0.15)
        axes.set_xticks(list(ticks), ticks.values(), rotation=45, ha="right", fontsize=8)
        axes.set_ylabel("speed (best peer = 1)")
        axes.set_title(title, fontsize=10)


def time_against_memory(path, results):
    """A line for each library. `results` is by (library, setting)."""
    with _axes(path, (7, 3.6)) as axes:
        for library, color in (("PyTorch", PEER_COLORS[-1]), ("backlit", OUR_COLORS[0])):
            points = sorted(
                (record["bytes"] / 2**20, 1e3 * record["median"], setting)
                for (name, setting), record in results.items()
                if name == library
            )
            axes.plot(*list(zip(*points))[:2], "o-", color=color, label=library)
            for *point, setting in points:
                axes.annotate(
                    setting, point, (0, 7), textcoords="offset points", ha="center", fontsize=7
                )
        axes.margins(0.12)
        axes.set(xlabel="working memory (MiB)", ylabel="ms a step", xlim=(0, None), ylim=(0, None))
        axes.legend(frameon=False)
