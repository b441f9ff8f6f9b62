"""The table of races as a chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.report import Row

_MET, _MISSED = "#4a86b8", "#d98c4a"


def draw(rows: Sequence[Row], path: Path) -> None:
    """A bar is against the peer that the target names, and a dot against the best peer where that is another."""
    figure = Figure((9.5, 1.1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels, marks = [], {}
    for place, row in enumerate(rows):
        peer = row.judged_by or row.best_peer
        labels.append(f"{row.work}, against {peer}".replace("`", ""))
        ratio = row.ratio(peer)
        axes.barh(place, ratio - 1, left=1, height=0.7, color=_MISSED if row.is_missed else _MET)
        if target := row.targets.get(peer):
            marks["target"] = axes.scatter(target, place, marker="|", s=200, color="black", zorder=3)
        if row.best_peer and row.best_peer != peer:
            best = row.ratio(row.best_peer)
            marks["against the best peer"] = axes.scatter(
                best, place, s=24, color="white", edgecolor="black", zorder=4
            )
        axes.text(1.01, place, f"{ratio:.2f}x", va="center", transform=axes.get_yaxis_transform())
    if any(row.is_missed for row in rows):
        marks["target missed"] = Patch(color=_MISSED)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Speed-up: the peer's median time over recordable's")
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(marks.values(), marks, frameon=False, loc="outside upper right", ncols=len(marks))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recordable"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
