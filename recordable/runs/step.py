"""One committed step, and what its manifest says of the run.

A step's sequence number, which orders the saves of the whole run, is the number of its save id. So the
order is known from the manifests' names, even when one of them is damaged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from recordable.checkpoint.handle import Checkpoint, Commit
from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import Manifest, StepInfo
from stores import Location


class _Reading(NamedTuple):
    info: StepInfo | None
    is_damaged: bool = False


class Step:
    """Its manifest is read when something needs it, and at most once."""

    def __init__(self, run: Location, number: int, save_id: SaveId, info: StepInfo | None = None) -> None:
        self.run, self.number, self.save_id = run, number, save_id
        self._reading = _Reading(info) if info else None

    @property
    def folder(self) -> Location:
        return self.run / layout.step_name(self.number)

    @property
    def sequence(self) -> int:
        return self.save_id.number

    @property
    def key(self) -> tuple[int, int]:
        """Sorts steps in the order of saving. A copy has the same."""
        return self.sequence, self.number

    @property
    def info(self) -> StepInfo | None:
        """None if the manifest is damaged or gone, or was not written by a `Run`."""
        return self._read().info

    @property
    def is_damaged(self) -> bool:
        """Whether its manifest is damaged. Its other files are not read."""
        return self._read().is_damaged

    @property
    def is_known_damaged(self) -> bool:
        """The same, as far as it has been read."""
        return self._reading is not None and self._reading.is_damaged

    @property
    def is_healthy(self) -> bool:
        return not self.is_damaged and (self.info is None or self.info.healthy)

    @property
    def metrics(self) -> Mapping[str, float]:
        return self.info.metrics if self.info else {}

    @property
    def run_id(self) -> str | None:
        return self.info.id if self.info else None

    @property
    def writer(self) -> str:
        return self.info.writers[-1].writer if self.info and self.info.writers else ""

    def is_rated(self, metric: str) -> bool:
        return not math.isnan(self.metrics.get(metric, math.nan))

    def follows(self, other: Step) -> bool:
        """Whether the other is this step, or an earlier save of its history as far as `writers` can tell."""
        if other.key > self.key:
            return False
        spans = self.info.writers if self.info else ()
        if other is self or not spans or other.sequence < spans[0].first or other.is_damaged:
            return True
        return any(
            first <= other.sequence <= last and writer == other.writer for first, last, writer in spans
        )

    def read_manifest(self) -> Manifest:
        manifest = Manifest.read(self.folder / self.save_id.manifest)
        self._reading = _Reading(manifest.run)
        return manifest

    def open(self) -> Checkpoint:
        return Commit(self.folder, self.save_id).open()

    def is_gone(self) -> bool:
        """Whether it has been removed or saved anew."""
        return layout.committed_save(self.folder.list()) != self.save_id

    def _read(self) -> _Reading:
        if self._reading is None:
            try:
                return _Reading(self.read_manifest().run)
            except (CorruptError, EOFError):
                self._reading = _Reading(None, is_damaged=True)
            except FileNotFoundError:
                self._reading = _Reading(None)
        return self._reading


def read_manifests(steps: Iterable[Step]) -> None:
    """Read them in parallel, ahead of their use."""
    if unread := [step for step in steps if step._reading is None]:
        in_parallel(Step._read, unread, min(step.run.store.threads for step in unread))
