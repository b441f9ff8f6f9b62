"""Results as Markdown tables and a chart, and their places in the manual."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import OURS
from benchmarks.timing import Timing

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    ours: Timing
    theirs: Timing
    target: float | None

    @property
    def ratio(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio < self.target

    def cells(self) -> list[str]:
        target = f"{self.target:.2g}x{', **missed**' * self.is_missed}" if self.target else ""
        return [self.work, self.peer, str(self.ours), str(self.theirs), f"{self.ratio:.2f}x", target]


def rows(work: str, timings: Mapping[str, Timing], targets: Mapping[str, float]) -> list[Row]:
    return [
        Row(work, peer, timings[OURS], timings[peer], targets.get(peer)) for peer in timings if peer != OURS
    ]


def table(headings: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Prints each line as it comes, since they take long."""
    text = []
    for cells in (headings, ["---"] * len(headings)):
        text.append(_printed(cells))
    return "\n".join(text + [_printed(cells) for cells in lines])


def _printed(cells: Sequence[object]) -> str:
    line = f"| {' | '.join(map(str, cells))} |"
    print(line, flush=True)
    return line


def race_table(found: Iterable[Row]) -> str:
    return table(["Work", "Against", "Ours, ms", "Theirs, ms", "Speed-up", "Target"], map(Row.cells, found))


def hardware(folder: Path) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    _, kind = max(
        (len(point), kind) for _, point, kind, *_ in mounts if folder.resolve().is_relative_to(point)
    )
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "safetensors", "gcsfs", "s3fs"))
    return (
        f"Measured on {os.cpu_count()} cores ({processor[1] if processor else platform.machine()}) with "
        f"{memory:.0f} GiB of memory, on {kind}, under Python {platform.python_version()} with {packages}."
    )


def publish(section: str, text: str) -> None:
    """Replace what stands between a section's two marks in the page."""
    before, start, rest = PAGE.read_text().partition(f"<!-- {section} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    PAGE.write_text(f"{before}{start}{text}\n{end}{after}")


def draw(found: Sequence[Row]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [row for row in reversed(found) if row.target]
    labels = [f"{row.work}, against {row.peer}" for row in shown]
    figure = Figure((9, 0.9 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        labels,
        [row.ratio for row in shown],
        color=["#d98c4a" if row.is_missed else "#4a86b8" for row in shown],
    )
    axes.scatter(
        [row.target for row in shown], labels, marker="|", s=220, color="black", label="target", zorder=3
    )
    for label, row in zip(labels, shown, strict=True):
        axes.text(max(row.ratio, row.target or 0) + 0.15, label, f"{row.ratio:.1f}x", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.set_xlabel("Speed-up: the peer's median time over recordable's")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recordable"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
