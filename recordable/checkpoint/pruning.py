"""Remove the steps of a run that are no longer wanted.

A job's save has a higher sequence number than every finished step. Nothing here deletes such a rank,
so it is safe beside a running job.
"""

from __future__ import annotations

from collections.abc import Iterable

from recordable.checkpoint import commit, layout
from recordable.checkpoint.steps import History


def dead_attempts(history: History) -> list[int]:
    """Steps that never finished, or were being removed, and that a later save has passed."""
    ranks = {
        number: layout.all_ranks(history.location(number).list()) for number in sorted(history.unfinished)
    }
    return [
        number for number, found in ranks.items() if all(r.number <= history.last_sequence for r in found)
    ]


def remove_steps(history: History, numbers: Iterable[int]) -> None:
    last_sequence = history.last_sequence
    for number in numbers:
        commit.remove(history.location(number), up_to=last_sequence)
        history.ranks.pop(number, None)
        history.unfinished.discard(number)
