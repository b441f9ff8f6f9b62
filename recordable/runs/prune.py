"""Remove the steps of a run that are no longer wanted: for its job, or from outside it.

A job's save has a higher sequence number than every finished step. Nothing here deletes such a save,
so it is safe beside a running job.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recordable.checkpoint import commit
from recordable.checkpoint.handle import Commit
from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, NotFoundError, problem_of, storage_errors
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.history import History
from recordable.runs.retention import Retention


def dead_saves(history: History) -> list[int]:
    """Steps that never finished, or were being removed, and that a later save has passed."""
    save_ids = {
        number: layout.all_saves(history.location(number).list()) for number in sorted(history.unfinished)
    }
    return [
        number for number, found in save_ids.items() if all(r.number <= history.last_sequence for r in found)
    ]


def remove_steps(history: History, numbers: Iterable[int]) -> None:
    last_sequence = history.last_sequence
    for number in numbers:
        commit.remove(history.location(number), up_to=last_sequence)
        history.save_ids.pop(number, None)
        history.unfinished.discard(number)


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
        steps = history.steps(with_metrics=bool(rules.keep_best))
        if rules.keep_best and not any(rules.metric in step.metrics for step in steps):
            raise NotFoundError(
                f"No step in {history.folder} has the metric {rules.metric!r}.",
                file=history.folder,
                remedy="Check its name.",
            )
        if expired := rules.expired(steps):
            _check_latest(history)
        kept = [step.number for step in steps if step.number not in expired]
        litter = in_parallel(lambda number: _litter(history, number), kept, history.folder.store.threads)
        # An empty folder takes no room, and may be the very start of a save.
        dead = [number for number in dead_saves(history) if history.location(number).list()]
    littered = [number for number, found in zip(kept, litter, strict=True) if found]
    return Pruning(kept, expired, dead, littered, sorted(history.unfinished - {*dead}))


def prune(history: History, pruning: Pruning) -> None:
    with storage_errors(f"prune {history.folder}"):
        remove_steps(history, [*pruning.expired, *pruning.dead])
        for number in pruning.littered:
            folder = history.location(number)
            for save_id in _litter(history, number):
                folder.store.delete_tree((folder / save_id.staging).path)


def _check_latest(history: History) -> None:
    folder = history.location(history.latest())
    latest = Commit.among(folder, folder.list())
    try:
        faults = latest.open().files.faults() if latest else []
    except CorruptError as error:
        faults = [error]
    if latest and faults and latest.is_current():  # Otherwise the job has saved a later one meanwhile.
        problem = f"Nothing was removed, because the latest step is damaged: {problem_of(faults[0])}"
        raise CorruptError(problem, file=faults[0].file, remedy=faults[0].remedy)


def _litter(history: History, number: int) -> list[SaveId]:
    """The attempts at a step that came before its checkpoint, and never published anything."""
    entries = history.location(number).list()
    names = {entry.name for entry in entries}
    lower = (save_id for save_id in layout.all_saves(entries) if save_id < history.save_ids[number])
    return [each for each in lower if names & {each.staging, each.manifest, each.retired} == {each.staging}]
