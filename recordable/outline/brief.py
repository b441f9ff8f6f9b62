"""Keep a list of differences short enough to read, however large the containers that differ."""

from __future__ import annotations

from dataclasses import dataclass

from recordable.outline.diff import Difference
from recordable.paths import TreePath

MOST_LISTED = 1000
FEWEST_ENTRIES = 20


@dataclass
class Omitted:
    """Stands for the remaining differences in a container."""

    path: TreePath
    count: int = 1


@dataclass
class _Tally:
    entries: int = 0
    listed: int = 0


class BriefList:
    """A container lists about `MOST_LISTED` differences, and only counts the others.

    Its `FEWEST_ENTRIES` first entries that differ are always listed, so that what follows a large one shows.
    """

    def __init__(self) -> None:
        self.lines: list[Difference | Omitted] = []
        self.count = 0
        self._tallies: dict[TreePath, _Tally] = {}

    def add(self, difference: Difference) -> None:
        """The differences in one container come one after another."""
        self.count += 1
        path, last = difference.path, self.lines[-1] if self.lines else None
        if isinstance(last, Omitted) and len(path) > len(last.path) and path[: len(last.path)] == last.path:
            last.count += 1
            return
        for depth in range(len(path)):
            tally = self._tallies.setdefault(path[:depth], _Tally())
            if path[: depth + 1] not in self._tallies:
                if tally.listed >= MOST_LISTED and tally.entries >= FEWEST_ENTRIES:
                    self.lines.append(Omitted(path[:depth]))
                    return
                tally.entries += 1
            tally.listed += 1
        self._tallies.setdefault(path, _Tally())
        self.lines.append(difference)
