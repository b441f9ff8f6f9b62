"""Remove the steps of a run that are no longer wanted: for its job, or from outside it.

A job's save has a higher sequence number than every finished step. Pruning deletes no such save,
so it is safe beside a running job. Only `clear_leftovers` does.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from recordable.checkpoint import commit
from recordable.errors import CorruptError, NotFoundError, problem_of, storage_errors
from recordable.format import layout
from recordable.logs import warn
from recordable.runs.history import History
from recordable.runs.losses import vouched_for
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from stores import Entry

_MOST_FAILURES = 3


def dead_saves(history: History) -> list[int]:
    """Steps that never finished, or were being removed, and that a later save has passed."""
    last = history.last_sequence
    return sorted(
        number for number, saves in history.unfinished.items() if all(s.number <= last for s in saves)
    )


def remove_step(history: History, number: int) -> None:
    """What has been saved there since the history was read is spared."""
    step, last = history.steps.get(number), history.last_sequence
    commit.remove(history.location(number), up_to=max(step.sequence, last - 1) if step else last)


class Housekeeper:
    """Prunes for a job, which a failure here must not end. What stays is tried again the next time."""

    def __init__(self, rules: Retention) -> None:
        self._rules, self.is_failing, self._has_cancelled_uploads = rules, False, False

    def prune(self, history: History, spared: Container[int | None] = ()) -> History:
        """Return what is left. The newest steps are tried first, so that stuck ones hold up no others."""
        removed, failures = list[int](), list[Exception]()
        with _noted_in(failures):
            timeline = history.timeline()
            unwanted = [*dead_saves(history), *(step.number for step in self._rules.expired(timeline))]
            for number in reversed(unwanted):
                if number not in spared and len(failures) < _MOST_FAILURES:
                    with _noted_in(failures):
                        if number in history.steps and number in vouched_for(timeline.steps):
                            _mark_unfinished(history.steps[number])
                        remove_step(history, number)
                        removed.append(number)
        if failures and not self.is_failing:
            warn(
                f"Could not prune {history.folder}, so older steps stay until a later save can: {failures[0]}"
            )
        self.is_failing = bool(failures)
        if history.steps and not self._has_cancelled_uploads:
            self._has_cancelled_uploads = True
            _cancel_dead_uploads(history)
        return history.without(removed)


def _mark_unfinished(step: Step) -> None:
    """Without this, a removal that is interrupted would pass for the loss of a best step.

    Manifests name the best steps of the job's disk. On a new disk, those need not be the best in the mirror.
    """
    step.run.store.write((step.folder / step.save_id.draft).path, 0, [])


@contextmanager
def _noted_in(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        failures.append(error)


def clear_leftovers(history: History) -> bool:
    """Delete the saves that were unfinished then, and still are. Return whether that worked.

    It is for the one writer, before it needs the room. If it fails, pruning tries again, and tells.
    """
    failures: list[Exception] = []
    for number, saves in history.attempts.items():
        with _noted_in(failures):
            commit.clear_attempts(history.location(number), saves.__contains__)
            if number not in history.steps:  # A step may be a link, which this would remove.
                history.folder.store.delete(history.location(number).path)
    return not failures


def _cancel_dead_uploads(history: History) -> None:
    """A save that was killed before its first file was whole leaves nothing else, not even its step's folder."""

    def is_dead(path: str) -> bool:
        step, save, *_ = (Entry(name, True) for name in (*path.split("/"), ""))
        saves = layout.all_saves([save]) if layout.step_numbers([step]) else []
        return any(each.number <= history.last_sequence for each in saves)

    with suppress(OSError):
        history.folder.store.cancel_uploads(history.folder.path, is_dead)


@dataclass(frozen=True)
class Pruning:
    """What pruning a run comes to. Each field lists steps."""

    kept: Sequence[int]
    expired: Sequence[int]
    dead: Sequence[int]
    """Unfinished, and passed by a later save."""
    littered: Sequence[int]
    """Kept, but with the files of earlier attempts in their folder."""
    spared: Sequence[int]
    """Unfinished, and perhaps being written right now."""


def plan_pruning(history: History, rules: Retention) -> Pruning:
    """Refuses where following the rules could cost the run its only good, or its best, step."""
    with storage_errors(f"read {history.folder}"):
        timeline = history.timeline()
        expired = [step.number for step in rules.expired(timeline)]
        if rules.keep_best and not any(rules.metric in step.metrics for step in timeline.steps):
            raise NotFoundError(
                f"No step in {history.folder} has the metric {rules.metric!r}.",
                file=history.folder,
                remedy="Check its name.",
            )
        if expired:
            _check_sound(timeline.latest())
        kept = [step for step in timeline.steps if step.number not in expired]
    # An empty folder takes no room, and may be the very start of a save.
    dead = [number for number in dead_saves(history) if history.unfinished[number]]
    littered = [step.number for step in kept if _is_littered(step, history)]
    return Pruning(
        [step.number for step in kept], expired, dead, littered, sorted({*history.unfinished} - {*dead})
    )


def prune(history: History, pruning: Pruning) -> None:
    with storage_errors(f"prune {history.folder}"):
        for number in (*pruning.expired, *pruning.dead):
            remove_step(history, number)
        for step in map(history.steps.__getitem__, pruning.littered):
            commit.clear_attempts(step.folder, step.save_id.__gt__)


def _check_sound(latest: Step) -> None:
    try:
        faults = latest.open().files.faults()
    except CorruptError as error:
        faults = [error]
    if faults and not latest.is_gone():  # Otherwise the job has saved a later one meanwhile.
        problem = f"Nothing was removed, because the latest step is damaged: {problem_of(faults[0])}"
        raise CorruptError(problem, file=faults[0].file, remedy=faults[0].remedy)


def _is_littered(step: Step, history: History) -> bool:
    """Whether its folder holds attempts that came before its checkpoint."""
    return any(each < step.save_id for each in history.attempts.get(step.number, ()))
