"""Prune a run from outside its job: say what would go, then remove it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from recordable.checkpoint import layout
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.layout import Rank
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.pruning import dead_attempts, remove_steps
from recordable.checkpoint.retention import Retention
from recordable.checkpoint.steps import History
from recordable.checkpoint.verifying import DamageError, verify_location
from recordable.errors import CorruptError, NotFoundError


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
                f"No step in {history.folder} has the metric {rules.metric!r}. Check its name."
            )
        if expired := rules.expired(steps):
            _check_latest(history)
        kept = [step.number for step in steps if step.number not in expired]
        litter = in_parallel(lambda number: _litter(history, number), kept, history.folder.store.threads)
        # An empty folder takes no room, and may be the very start of a save.
        dead = [number for number in dead_attempts(history) if history.location(number).list()]
    littered = [number for number, found in zip(kept, litter, strict=True) if found]
    return Pruning(kept, expired, dead, littered, sorted(history.unfinished - {*dead}))


def prune(history: History, pruning: Pruning) -> None:
    with storage_errors(f"prune {history.folder}"):
        remove_steps(history, [*pruning.expired, *pruning.dead])
        for number in pruning.littered:
            folder = history.location(number)
            for rank in _litter(history, number):
                folder.store.delete_tree((folder / rank.staging).path)


def _check_latest(history: History) -> None:
    try:
        verify_location(history.location(history.latest()))
    except DamageError as error:
        raise CorruptError(
            f"Nothing was removed, because the latest step is damaged: {error.faults[0]}"
        ) from None


def _litter(history: History, number: int) -> list[Rank]:
    """The attempts at a step that came before its checkpoint, and never published anything."""
    entries = history.location(number).list()
    names = {entry.name for entry in entries}
    lower = (rank for rank in layout.all_ranks(entries) if rank < history.ranks[number])
    return [rank for rank in lower if names & {rank.staging, rank.manifest, rank.retired} == {rank.staging}]
