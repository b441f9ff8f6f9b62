"""Check every byte of a checkpoint or a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from recordable.checkpoint import reader
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.reader import Checkpoint
from recordable.checkpoint.steps import History, is_run
from recordable.errors import CorruptError, NotFoundError
from stores import Location


class DamageError(CorruptError):
    """All the damage in one place, a line for each file."""

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        return "\n".join(self.faults)


@dataclass(frozen=True)
class Verdict:
    """On one checkpoint. Where the manifest itself is damaged, it counts no files."""

    folder: Location
    step: int | None
    files: int = 0
    size: int = 0
    faults: Sequence[str] = ()


def verify_location(location: Location) -> None:
    """Raise a `DamageError` that names every damaged file: for a run, those of all its steps."""
    if faults := [fault for verdict in verdicts(location) for fault in verdict.faults]:
        raise DamageError(*faults)


def verdicts(location: Location) -> Iterator[Verdict]:
    """On a checkpoint, or on each step of a run in turn."""
    with storage_errors(f"read {location}"):
        if not is_run(location):
            yield _verdict(location, None)
            return
        history = History(location)
        history.refresh()
    is_checked = False
    for number in sorted({*history.ranks, *history.orphaned}):
        with suppress(NotFoundError):  # The job has pruned it meanwhile.
            yield _verdict(history.location(number), number)
            is_checked = True
    if not is_checked:
        yield _verdict(location, None)


def _verdict(folder: Location, step: int | None) -> Verdict:
    totals: tuple[int, int] = (0, 0)

    def check(checkpoint: Checkpoint) -> None:
        nonlocal totals
        totals = len(checkpoint.manifest.files), checkpoint.manifest.size
        _check_files(checkpoint)

    try:
        reader.read(folder, check)
    except NotFoundError:
        raise
    except CorruptError as error:
        return Verdict(
            folder, step, *totals, error.faults if isinstance(error, DamageError) else [str(error)]
        )
    return Verdict(folder, step, *totals)


def _check_files(checkpoint: Checkpoint) -> None:
    """All files at once is the fast way. It stops at the first fault, and then they are taken one by one."""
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
