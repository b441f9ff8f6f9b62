"""`verify`: check every byte of a checkpoint or a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from recordable.api.open import read
from recordable.check import hooks
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.where import locate
from recordable.errors import CorruptError, NotFoundError, problem_of, storage_errors
from recordable.runs.history import History, is_run
from recordable.runs.timeline import loss
from recordable.settings import Where, resolve
from recordable.tracebacks import short_traceback
from stores import Location


@dataclass(frozen=True)
class Verdict:
    """On one checkpoint. Where the manifest itself is damaged, it counts no files."""

    folder: Location
    step: int | None
    files: int = 0
    size: int = 0
    faults: Sequence[CorruptError] = ()


@short_traceback
def verify(where: Where, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Check the integrity of every byte of a checkpoint, or of all steps of a run.

    Args:
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        storage_options: Passed to the fsspec file system of a URL.

    Raises:
        CorruptError: Files are missing or damaged. The message names them all.
        NotFoundError: The folder holds no checkpoint.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save({"weight": torch.ones(2)}, "exp")
        >>> recordable.verify("exp")
    """
    location = locate(where, resolve(storage_options=storage_options).storage_options)
    if faults := [fault for verdict in verdicts(location) for fault in verdict.faults]:
        raise CorruptError("\n".join(map(problem_of, faults)), file=faults[0].file, remedy=faults[0].remedy)


def verdicts(location: Location) -> Iterator[Verdict]:
    """On a checkpoint, or on each step of a run in turn."""
    location = hooks.source(location)
    with storage_errors(f"read {location}"):
        if not is_run(location):
            yield _verdict(location, None)
            return
        history = History(location).refreshed()
    is_checked = False
    for number in sorted({*history.steps, *history.lost}):
        folder = history.location(number)
        with suppress(NotFoundError):  # The job has pruned it meanwhile.
            yield (
                Verdict(folder, number, faults=[loss(folder)])
                if number in history.lost
                else _verdict(folder, number)
            )
            is_checked = True
    if not is_checked:
        yield _verdict(location, None)


def _verdict(folder: Location, step: int | None) -> Verdict:
    found = Verdict(folder, step)

    def check(checkpoint: Checkpoint) -> None:
        nonlocal found
        manifest = checkpoint.manifest
        found = Verdict(folder, step, len(manifest.files), manifest.size, checkpoint.files.faults())
        if found.faults:  # If a save has replaced these files meanwhile, `read` starts again.
            raise found.faults[0]

    try:
        read(folder, check)
    except NotFoundError:
        raise
    except CorruptError as error:
        return found if error in found.faults else Verdict(folder, step, faults=[error])
    return found
