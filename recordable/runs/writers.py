"""Who saved a step: this process, or another job."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Sequence

from recordable.errors import MismatchError
from recordable.format.manifest import WriterSpan
from recordable.runs.step import Step

_MOST_SPANS = 100


@functools.cache
def _process_id(pid: int) -> str:
    """How the id of each writer in this process begins. Jobs in containers all have the same pid."""
    return secrets.token_hex(4)


def is_from_this_process(step: Step) -> bool:
    return step.writer.startswith(_process_id(os.getpid()))


class Writer:
    """A `Run`, from one `resume` to the next."""

    def __init__(self) -> None:
        self._id, self._first_process = secrets.token_hex(4), _process_id(os.getpid())

    def has_saved(self, step: Step) -> bool:
        """So has any `Run` of this process. Children that a job forks, one for each save, count as one process."""
        is_by_a_child = step.writer.endswith(self._id) and not step.writer.startswith(self._first_process)
        return is_from_this_process(step) or (
            is_by_a_child and _process_id(os.getpid()) != self._first_process
        )

    def sign(self, earlier: Sequence[WriterSpan], sequence: int) -> Sequence[WriterSpan]:
        """Return the `writers` of its step of this sequence number."""
        name, spans = _process_id(os.getpid()) + self._id, list(earlier)
        first = spans.pop().first if spans and spans[-1].writer == name else sequence
        return (*spans, WriterSpan(first, sequence, name))[-_MOST_SPANS:]


def another_writer(folder: object, step: int) -> MismatchError:
    return MismatchError(
        f"Another job has saved step {step} to {folder} since this one last saved or resumed, so this one has "
        "stopped writing there.",
        file=folder,
        remedy="If this job was requeued, let it end. To take over instead, stop the other and call `resume`.",
    )
