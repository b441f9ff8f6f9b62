"""Which step goes to the mirror next, and what may be done there."""

from __future__ import annotations

import dataclasses
from contextlib import suppress

from recordable.checkpoint.writer import Reuse
from recordable.errors import CorruptError, StorageError, problem_of
from recordable.format.layout import SaveId
from recordable.format.manifest import FileInfo
from recordable.logs import log, warn
from recordable.runs.history import History
from recordable.runs.pairing import another_writer, check_is_same_run, merged
from recordable.runs.prune import Housekeeper, clear_leftovers
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from recordable.runs.transfer import begin_copy, transfer


class Copier:
    """One thread calls `advance`. What others read and set is single references, to things that never change."""

    def __init__(self, local: History, mirror: History, rules: Retention, reuses: bool) -> None:
        self.local, self.mirror, self._rules, self._reuses = local, mirror, rules, reuses
        self.newest: Step | None = None
        """The step that the job wants there."""
        self.held: int | None = None
        self._housekeeper = Housekeeper(rules)
        self._taken_over: tuple[History, History] | None = None
        self._leftovers: History | None = None
        """Unfinished copies that are known to be nobody else's."""
        self._lost: set[int] = set()
        self._done: set[SaveId] = set()
        """The local steps that were copied, or found damaged."""
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._was_newest = False

    def take_over(self, local: History, mirror: History) -> None:
        self._taken_over, self._leftovers, self.newest = (local, mirror), mirror, None
        self.local, self.mirror = local, mirror

    def advance(self) -> bool:
        """Copy one step, and return whether more are waiting."""
        newest = self.newest
        wanted = self._wanted() if self._look() else []
        if wanted:
            # In turns, so that neither a fast job nor a long backlog starves the other.
            step = wanted[1] if self._was_newest and wanted[1:] and self._is_tip(wanted[0]) else wanted[0]
            self._was_newest = self._is_tip(step)
            if not self._copy(step):
                return True
        if (
            len(wanted) < 2
            and newest
            and newest is self.newest
            and newest.sequence > self.mirror.last_sequence
        ):
            raise StorageError(f"Step {newest.number} is damaged or gone in {self.local.folder}.")
        return len(wanted) > 1

    def _look(self) -> bool:
        """Raise if another job has written to the mirror. Return whether the local folder has anything to add."""
        mirror = self.mirror.refreshed(thoroughly=False)
        local = self.local = self.local.refreshed()
        ours, theirs = local.timeline().head, mirror.timeline().head
        if self._taken_over is None or (theirs and theirs.run_id and ours and ours.run_id):
            check_is_same_run(local, mirror)
        if ours and theirs and not ours.follows(theirs):
            if self._taken_over and all(map(_has, self._taken_over, (ours, theirs))):
                return False  # The job has resumed from the mirror, and not saved since.
            raise another_writer(mirror.folder, theirs.number)
        if self._taken_over is None:
            self._taken_over, self._leftovers = (local, mirror), mirror
        self.mirror = mirror
        self._lost |= mirror.lost.keys()
        return ours is not None

    def _wanted(self) -> list[Step]:
        """The latest step first, and then the landmarks, of those that the mirror lacks."""
        timeline = merged(self.local, self.mirror)
        there = {step.key for step in self.mirror.steps.values()}
        if (tip := timeline.tip) and (twin := self.mirror.steps.get(tip.number)) and twin.is_damaged:
            there.discard(twin.key)
        counting = {step for step in timeline.distinct() if step.run == self.local.folder}
        steps = dict.fromkeys([*filter(None, [tip]), *self._rules.landmarks(timeline)])
        return [
            step
            for step in steps
            if step in counting and step.key not in there and step.save_id not in self._done
        ]

    def _is_tip(self, step: Step) -> bool:
        return step.sequence == self.local.last_sequence

    def _copy(self, step: Step) -> bool:
        """False if the job has removed the step meanwhile."""
        self.held = step.number
        try:
            self._transfer(step)
        except CorruptError as error:
            if step.is_gone():
                return False
            warn(f"Step {step.number} is not copied to {self.mirror.folder}: {problem_of(error)}")
        finally:
            self.held = None
        self._done.add(step.save_id)
        return True

    def _transfer(self, step: Step) -> None:
        if self._leftovers and clear_leftovers(self._leftovers):
            self._leftovers = None
        checkpoint, reuse = step.open(), self._reuse()
        transaction = begin_copy(self.mirror.location(step.number), step.sequence)
        try:
            transfer(checkpoint, transaction, reuse, before_commit=self._look)
        except BaseException:
            earlier = self._leftovers.attempts if self._leftovers else {}
            attempts = {**earlier, step.number: [*earlier.get(step.number, ()), transaction.save_id]}
            self._leftovers = dataclasses.replace(self.mirror, attempts=attempts)
            raise
        log(f"Copied step {step.number} to {self.mirror.folder}")
        self.mirror = self.mirror.with_step(
            Step(self.mirror.folder, step.number, transaction.save_id, step.info)
        )
        self.mirror = self._housekeeper.prune(self.mirror, spared=self._lost - self.mirror.steps.keys())

    def _reuse(self) -> Reuse | None:
        if self._reuses and (previous := self.mirror.timeline().head):
            with suppress(CorruptError):
                return Reuse(previous.open().files, self._sound_files)
        return None


def _has(history: History, step: Step) -> bool:
    return step.number in history.steps and history.steps[step.number].save_id == step.save_id
