"""Check every byte of a checkpoint or a run."""

from __future__ import annotations

from contextlib import suppress

from recordable.checkpoint import layout, reader
from recordable.checkpoint.reader import Checkpoint, storage_errors
from recordable.checkpoint.steps import History
from recordable.errors import CorruptError, NotFoundError
from stores import Location


class DamageError(CorruptError):
    """All the damage in one place, a line for each file."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(self.faults)


def verify_location(location: Location) -> None:
    """Raise a `DamageError` that names every damaged file: for a run, those of all its steps."""
    with storage_errors(f"read {location}"):
        entries = location.list()
        if layout.committed_rank(entries) or not layout.step_numbers(entries):
            _verify_one(location)
            return
        history = History(location)
        history.refresh()
    faults: list[str] = []
    for number in sorted({*history.ranks, *history.orphaned}) or [history.latest()]:
        with suppress(NotFoundError):  # The job has pruned it meanwhile.
            try:
                _verify_one(history.location(number))
            except DamageError as error:
                faults += error.faults
    if faults:
        raise DamageError(*faults)


def _verify_one(location: Location) -> None:
    try:
        reader.read(location, _check_files)
    except (DamageError, NotFoundError):
        raise
    except CorruptError as error:
        raise DamageError(str(error)) from None


def _check_files(checkpoint: Checkpoint) -> None:
    files = checkpoint.files
    with suppress(CorruptError):
        files.check_unread()
        return
    faults = []
    for path in files.listing:
        try:
            files.check([path])
        except CorruptError as error:
            faults.append(str(error))
    if faults:
        raise DamageError(*faults)
