"""Which step goes to the mirror next, and what may be done there."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from dataclasses import dataclass, field

from recordable.checkpoint.commit import Transaction
from recordable.checkpoint.writer import Reuse
from recordable.errors import CorruptError, StorageError, problem_of
from recordable.format.layout import SaveId
from recordable.format.manifest import FileInfo
from recordable.logs import log, warn
from recordable.runs.history import FEW, MANY, History
from recordable.runs.pairing import check_is_same_run, merged
from recordable.runs.prune import Housekeeper, clear_leftovers
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from recordable.runs.transfer import begin_copy, transfer
from recordable.runs.writers import another_writer, is_from_this_process


@dataclass(frozen=True)
class Order:
    """What the job wants mirrored."""

    local: History
    newest: Step
    may_delete: bool
    """Not before the job has saved, since a program that only resumes may be running beside the real one."""
    handled: set[SaveId] = field(default_factory=set)
    """The steps that were copied for this order, or found gone."""


class Copier:
    """One thread calls `advance`. The job only reads and sets single references."""

    def __init__(self, mirror: History, rules: Retention, reuses: bool) -> None:
        self.mirror, self._rules, self._reuses = mirror, rules, reuses
        self.order: Order | None = None
        self.held: int | None = None
        self.is_hurried = False
        """Whether the job is ending, and may be killed before all is copied."""
        self._housekeeper = Housekeeper(rules)
        self._has_taken_over = False
        self._leftovers: History | None = None
        """The copies that were unfinished when the job took over, and its own that have failed."""
        self._damaged: set[SaveId] = set()
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._sent_urgent_last = False

    def take_over(self, mirror: History) -> None:
        self.order = None
        self.mirror = self._leftovers = mirror
        self._has_taken_over = True

    def advance(self) -> bool:
        """Copy one step, and return whether there is more to do."""
        if (order := self.order) is None:
            return False
        self._look(order, FEW)
        wanted, lost = self._wanted(order), self.mirror.lost
        if wanted:
            self._copy(self._next(wanted, order), order)
        if order.may_delete:
            self.mirror = self._housekeeper.prune(self.mirror, spared=lost)
        if len(wanted) > 1 or order is not self.order:
            return True
        if order.newest.sequence > self.mirror.last_sequence:
            raise StorageError(f"Step {order.newest.number} is damaged or gone in {order.local.folder}.")
        return False

    def _look(self, order: Order, relisted: int) -> None:
        """Raise unless the mirror is still this job's."""
        mirror = self.mirror.refreshed(relisted)
        theirs, ours = mirror.timeline().head, order.newest
        if theirs and (not self._has_taken_over or (theirs.run_id and ours.run_id)):
            check_is_same_run(order.local, mirror)
        if (
            theirs
            and not ours.follows(theirs)
            and not (theirs.follows(ours) and is_from_this_process(theirs))
        ):
            raise another_writer(mirror.folder, theirs.number)
        if not self._has_taken_over:
            self._leftovers, self._has_taken_over = mirror, True
        self.mirror = mirror

    def _wanted(self, order: Order) -> list[Step]:
        """The newest step first, and then the landmarks, of those that the mirror lacks."""
        timeline = merged(order.local, self.mirror)
        counting = {step.key for step in timeline.distinct()}
        return [
            step
            for step in dict.fromkeys([order.newest, *self._rules.landmarks(timeline)])
            if step.run == order.local.folder and step.key in counting and not self._is_there(step)
            if step.save_id not in order.handled and step.save_id not in self._damaged
        ]

    def _is_there(self, step: Step) -> bool:
        twin = self.mirror.steps.get(step.number)
        return twin is not None and twin.key == step.key and not twin.is_damaged

    def _next(self, wanted: list[Step], order: Order) -> Step:
        """The urgent steps and the others take turns, so that neither a fast job nor a long backlog starves one.

        But no step overtakes an essential one. A job that lost its disk would go on after that, and never save it.
        """
        keys = {each.key for each in self._rules.essentials(merged(order.local, self.mirror))}
        essential = [each for each in wanted if each.key in keys]
        others = [each for each in wanted if each is not order.newest and each.key not in keys]
        step = others[0] if others and self._sent_urgent_last and not self.is_hurried else wanted[0]
        step = min([step, *essential], key=lambda each: each.sequence)
        self._sent_urgent_last = step not in others
        return step

    def _copy(self, step: Step, order: Order) -> None:
        self.held = step.number
        try:
            self._transfer(step, order)
        except CorruptError as error:
            if not step.is_gone():
                self._damaged.add(step.save_id)
                warn(f"Step {step.number} is not copied to {self.mirror.folder}: {problem_of(error)}")
        finally:
            self.held = None
        order.handled.add(step.save_id)

    def _transfer(self, step: Step, order: Order) -> None:
        if order.may_delete and self._leftovers and clear_leftovers(self._leftovers):
            self._leftovers = None
        checkpoint, reuse = step.open(), self._reuse()
        transaction = begin_copy(self.mirror.location(step.number), step.sequence)
        try:
            transfer(
                checkpoint, transaction, reuse, before_commit=lambda: self._look(self.order or order, MANY)
            )
        except BaseException:
            self._note_leftover(step.number, transaction)
            raise
        log(f"Copied step {step.number} to {self.mirror.folder}")
        self.mirror = self.mirror.with_step(
            Step(self.mirror.folder, step.number, transaction.save_id, step.info)
        )

    def _note_leftover(self, number: int, transaction: Transaction) -> None:
        attempts = dict(self._leftovers.attempts) if self._leftovers else {}
        attempts[number] = [*attempts.get(number, ()), transaction.save_id]
        self._leftovers = dataclasses.replace(self.mirror, attempts=attempts)

    def _reuse(self) -> Reuse | None:
        if self._reuses and (previous := self.mirror.timeline().head):
            with suppress(CorruptError):
                return Reuse(previous.open().files, self._sound_files)
        return None
