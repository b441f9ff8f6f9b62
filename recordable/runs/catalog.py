"""Find a run's steps, in its folder and its mirror. Any thread may: it changes nothing of the writer's."""

from __future__ import annotations

from typing import Literal, TypeAlias

from recordable.errors import StorageError, problem_of, storage_errors
from recordable.format import layout
from recordable.logs import warn
from recordable.runs.history import History
from recordable.runs.pairing import check_is_same_run, merged
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches, Timeline
from stores import Location

Which: TypeAlias = int | Literal["latest", "best"]


class Catalog:
    def __init__(self, folder: Location, mirror: Location | None, rules: Retention) -> None:
        self.folder, self.mirror, self._rules = folder, mirror, rules
        self._local, self._mirrored = History(folder), History(mirror) if mirror else None
        self.went_back: Stretches = ()

    def at(self, folder: Location, mirror: Location | None) -> Catalog:
        """Return a catalog of these locations with the same rules: this one, if they are the same locations."""
        return (
            self if (folder, mirror) == (self.folder, self.mirror) else Catalog(folder, mirror, self._rules)
        )

    def look(self) -> tuple[History, History | None]:
        """List the folder and the mirror. The mirror comes first, so that it never seems ahead of a running job."""
        mirror = self._mirrored = self._mirrored and self._mirrored.refreshed()
        local = self._look_locally()
        if mirror:
            with storage_errors(f"read {self.folder} and {self.mirror}"):
                check_is_same_run(local, mirror)
        return local, mirror

    def timeline(self, known_mirror: History | None = None) -> Timeline:
        """The job that writes the mirror knows what is there. It passes `known_mirror`, and no request is sent."""
        try:
            local, mirror = (self._look_locally(), known_mirror) if known_mirror else self.look()
        except StorageError as error:
            if not (self.mirror and (local := self._look_locally()).steps):
                raise
            warn(f"Only the steps in {self.folder} were looked at. {problem_of(error)}")
            mirror = None
        with storage_errors(f"read {self.folder}"):
            return merged(local, mirror, self.went_back)

    def numbers(self, known_mirror: History | None, *, is_pruning: bool) -> list[int]:
        timeline = self.timeline(known_mirror)
        with storage_errors(f"read {self.folder}"):
            # The mirror prunes a little later, and holds back the step that it is copying.
            expired = (
                {step.key for step in self._rules.expired(timeline)} if is_pruning and self.mirror else ()
            )
        return [step.number for step in timeline.distinct() if step.key not in expired]

    def find(self, which: Which, timeline: Timeline) -> list[Step]:
        """Return the step's copies, the nearest first."""
        with storage_errors(f"read {self.folder}"):
            if which == "latest":
                return timeline.copies(timeline.latest())
            return timeline.copies(self._best(timeline) if which == "best" else timeline.numbered(which))

    def find_directly(self, which: Which) -> list[Step]:
        """A step that is named by its number, with no look at the others. Nothing where `find` has to decide."""
        if isinstance(which, str) or self.mirror:
            return []
        with storage_errors(f"read {self.folder}"):
            save_id = layout.committed_save(self._local.location(which).list())
        return [Step(self.folder, which, save_id)] if save_id else []

    def _best(self, timeline: Timeline) -> Step:
        rules = self._rules if self._rules.metric else (timeline.head or timeline.latest()).info
        if rules is None or rules.metric is None or rules.mode is None:
            raise ValueError("To find the best step, give the Run a `metric` and a `mode`.")
        return timeline.best(rules.metric, rules.mode)

    def _look_locally(self) -> History:
        self._local = self._local.refreshed()
        return self._local
