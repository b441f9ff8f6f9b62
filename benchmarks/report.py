"""Results as Markdown tables, and their places in the manual."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers import ITSELF, META, OURS, PEERS, RIVALS, UNSYNCED
from benchmarks.timing import Timing

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


@dataclass(frozen=True)
class Row:
    work: str
    timings: Mapping[str, Timing]
    targets: Mapping[str, float]
    """The least speed-up over each of some peers. One of them has to be met."""

    def ratio(self, peer: str) -> float:
        return self.timings[peer].median / self.timings[OURS].median

    @property
    def best_peer(self) -> str | None:
        return min(self.timings.keys() & RIVALS, key=self.ratio, default=None)

    @property
    def judged_by(self) -> str | None:
        """The peer of the first target that is met, or else of the first."""
        met = [peer for peer, target in self.targets.items() if self.ratio(peer) >= target]
        return next(iter(met or self.targets), None)

    @property
    def is_missed(self) -> bool:
        return self.judged_by is not None and self.ratio(self.judged_by) < self.targets[self.judged_by]

    def cells(self) -> list[object]:
        best = self.best_peer
        theirs = [f"{best}: {self.timings[best]}", f"{self.ratio(best):.2f}x"] if best else ["", ""]
        return [self.work, self.timings[OURS], *theirs, self._target_text()]

    def in_full(self) -> str:
        """With every peer, for the console."""
        lines = [
            f"{self.work}: {self.timings[OURS]} ms" + f"; target {self._target_text()}" * bool(self.targets)
        ]
        peers = sorted(self.timings.keys() - {OURS}, key=self.ratio)
        return "\n".join(
            lines + [f"  {self.ratio(peer):6.2f}x  {peer}: {self.timings[peer]}" for peer in peers]
        )

    def _target_text(self) -> str:
        texts = [
            f"{target:.2g}x" + f" {peer} (now {self.ratio(peer):.2f}x)" * (peer != self.best_peer)
            for peer, target in self.targets.items()
        ]
        return ", or ".join(texts) + ", **missed**" * self.is_missed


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


def ours(rows: Iterable[Row]) -> list[Row]:
    """Without the controls, in which a peer stands in our place."""
    return [row for row in rows if ITSELF not in row.timings]


def race_sections(rows: Sequence[Row]) -> dict[str, str]:
    """The table, and a sentence each on the peers without `fsync` and on the controls."""
    headings = ["Work", "Ours, ms", "Best peer, ms", "Speed-up", "Target"]
    unsynced = ", ".join(
        f"{peer.removesuffix(UNSYNCED)} {1000 * timing.median:,.0f} ms"
        for row in rows
        for peer, timing in row.timings.items()
        if peer.endswith(UNSYNCED)
    )
    controls = " and ".join(f"{row.work} {row.ratio(ITSELF):.2f}x" for row in rows if ITSELF in row.timings)
    return {
        "races": table(headings, map(Row.cells, ours(rows))),
        "unsynced": f"Without `fsync`, saving 1 GB takes {unsynced}.",
        "controls": f"As a control, the speed-up of a call over itself, on 1 GB: {controls}.",
    }


def hardware(folder: Path) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    mounts = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    _, kind = max(
        (len(point), kind) for _, point, kind, *_ in mounts if folder.resolve().is_relative_to(point)
    )
    names = ("torch", "safetensors", *PEERS.keys() & {META}, "gcsfs", "s3fs")
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"Measured on {os.cpu_count()} cores ({processor[1] if processor else platform.machine()}) with "
        f"{memory:.0f} GiB of memory, on {kind}, under Python {platform.python_version()} with {packages}."
    )


def publish(section: str, text: str) -> None:
    """Replace what stands between a section's two marks in the page."""
    before, start, rest = PAGE.read_text().partition(f"<!-- {section} -->\n")
    if not start:
        raise ValueError(f"{PAGE} has no mark <!-- {section} -->, for this:\n{text}")
    _, end, after = rest.partition("<!-- end -->")
    PAGE.write_text(f"{before}{start}{text}\n{end}{after}")
