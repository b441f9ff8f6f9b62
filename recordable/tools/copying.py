"""Copy a checkpoint or a run. Each copy is an ordinary commit, of files that were read back first."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from recordable.checkpoint import layout, reader
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.commit import Attempt
from recordable.checkpoint.files import Files
from recordable.checkpoint.layout import Rank
from recordable.checkpoint.manifest import damaged
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import File, Plan
from recordable.checkpoint.reader import Checkpoint, Pin
from recordable.checkpoint.steps import History, is_run
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.checkpoint.writer import Reuse
from recordable.errors import CorruptError, MismatchError, NotFoundError, StorageError
from stores import Location


@dataclass(frozen=True)
class Copied:
    step: int | None
    outcome: Literal["copied", "skipped", "damaged", "gone"]
    """A step is "skipped" if the target has it already, and "gone" if a running job has just removed it."""
    size: int = 0
    fault: str | None = None


def copy(
    source: Location, target: Location, *, replace: bool = False, recheck: bool = False
) -> Iterator[Copied]:
    """Copy a checkpoint, or a run's steps one by one.

    Args:
        replace: Go ahead although the target holds something else.
        recheck: Read what the target has already, and not just its sizes, before skipping it.
    """
    with storage_errors(f"copy {source} to {target}"):
        if is_run(source):
            yield from _copy_run(History(source), History(target), replace, recheck)
        else:
            yield reader.read(source, lambda found: _copy_single(found, source, target, replace, recheck))


def check_is_free(target: Location) -> None:
    if layout.committed_rank(target.list()):
        raise MismatchError(f"{target} already holds a checkpoint. Use another folder, or pass --replace.")


def _copy_single(
    checkpoint: Checkpoint, source: Location, target: Location, replace: bool, recheck: bool
) -> Copied:
    if checkpoint.within:
        raise MismatchError(
            f"{source} is only a part of a checkpoint. Copy the folder that has the manifest."
        )
    twin = _twin(checkpoint, target)
    if twin and _is_sound(twin, recheck):
        return Copied(None, "skipped", checkpoint.manifest.size)
    if not (twin or replace):
        check_is_free(target)
    # A step keeps its sequence number where it can, so that it fits back into a copy of its run.
    rank = layout.committed_rank(source.list())
    _transfer(checkpoint, Attempt.begin(target, None, rank.number if rank else 1))
    return Copied(None, "copied", checkpoint.manifest.size)


def _copy_run(source: History, target: History, replace: bool, recheck: bool) -> Iterator[Copied]:
    """Oldest first, so that a copy that stops halfway is the run as it once was."""
    source.refresh()
    if not (source.ranks or source.orphaned):
        raise NotFoundError(f"The run in {source.folder} has no finished step yet.")
    if layout.committed_rank(target.folder.list()):
        raise MismatchError(f"{target.folder} holds a single checkpoint, so a run cannot be copied into it.")
    target.refresh()
    _check_is_earlier_copy(source, target, replace)

    reuse, steps = None, source.steps()
    for step in steps:
        folder, rank = source.location(step.number), source.ranks[step.number]
        try:
            copied, files = _copy_step(
                Pin(folder, rank).open(), step.number, rank.number, target, reuse, recheck
            )
        except CorruptError as error:
            if layout.committed_rank(folder.list()) == rank:
                yield Copied(step.number, "damaged", fault=str(error))
            elif step is steps[-1]:
                raise StorageError(f"{folder} was removed while it was being copied. Copy again.") from None
            else:
                yield Copied(step.number, "gone")
        else:
            reuse = Reuse(files)
            yield copied
    for number in sorted(source.orphaned):
        yield Copied(number, "damaged", fault=str(damaged(source.location(number), "has lost its manifest")))


def _copy_step(
    checkpoint: Checkpoint, step: int, sequence: int, target: History, reuse: Reuse | None, recheck: bool
) -> tuple[Copied, Files]:
    """What was done, and the step's files in the target."""
    folder, manifest = target.location(step), checkpoint.manifest
    if (twin := _twin(checkpoint, folder)) and _is_sound(twin, recheck):
        return Copied(step, "skipped", manifest.size), twin.files
    attempt = Attempt(folder, _rank_for(folder, sequence), folder_is_new=not folder.list())
    folder.store.make_folder(attempt.staging.path)
    _transfer(checkpoint, attempt, reuse)
    files = Files(folder.store, [attempt.staging.path, folder.path], manifest.files)
    return Copied(step, "copied", manifest.size), files


def _rank_for(folder: Location, sequence: int) -> Rank:
    """The number has to stay, since it is the step's place in the run. So a retry gets ahead by its id."""
    highest = max(layout.all_ranks(folder.list()), default=None)
    if highest is None or highest.number < sequence:
        return Rank.new(sequence)
    if highest.number > sequence:
        raise MismatchError(f"Something else is saving to {folder}, or was. Copy to a folder of its own.")
    ahead = f"{int(highest.id, 16) + 1 + secrets.randbelow(1 << 20):0{len(highest.id)}x}"
    return Rank(sequence, ahead if len(ahead) == len(highest.id) else highest.id[:28] + secrets.token_hex(2))


def _transfer(checkpoint: Checkpoint, attempt: Attempt, reuse: Reuse | None = None) -> None:
    """Reading checks the source, and reading back checks the copy. Only then is it committed."""
    files, manifest, staging = checkpoint.files, checkpoint.manifest, attempt.staging
    planned = [
        File(path, [StoredBytes(files, path, 0, size)], size) for path, (size, _) in files.listing.items()
    ]
    with attempt.cleared_on_failure():
        files.find_all(files.listing)
        attempt.write(Plan(planned, manifest), reuse)
        try:
            Files(staging.store, [staging.path], manifest.files).check_unread()
        except CorruptError as error:
            raise StorageError(
                f"{attempt.folder} did not give back what was written to it: {error}"
            ) from None
        attempt.commit(manifest, manifest.files)
    if layout.committed_rank(attempt.folder.list()) != attempt.rank and not _twin(checkpoint, attempt.folder):
        raise MismatchError(
            f"Another save to {attempt.folder} overtook the copy. Copy to a folder of its own."
        )


def _twin(checkpoint: Checkpoint, folder: Location) -> Checkpoint | None:
    """The checkpoint in a folder, if it has the same manifest."""
    if rank := layout.committed_rank(folder.list()):
        with suppress(CorruptError):
            found = Pin(folder, rank).open()
            return found if found.manifest.to_bytes() == checkpoint.manifest.to_bytes() else None
    return None


def _is_sound(checkpoint: Checkpoint, reads_bytes: bool) -> bool:
    """Sizes usually suffice, since the bytes were checked when they were copied."""
    files = checkpoint.files
    try:
        (files.check if reads_bytes else files.find_all)(files.listing)
    except CorruptError:
        return False
    return True


def _check_is_earlier_copy(source: History, target: History, replace: bool) -> None:
    """Steps of two runs in one folder would pass for one run."""

    def is_shared(step: int) -> bool | None:
        """None if the two have it at the same place in the run, but a manifest is damaged."""
        if step not in source.ranks or source.ranks[step].number != target.ranks[step].number:
            return False
        try:
            first, second = (Pin(each.location(step), each.ranks[step]).open() for each in (source, target))
        except CorruptError:
            return None
        return first.manifest.to_bytes() == second.manifest.to_bytes()

    shared = dict(
        zip(target.ranks, in_parallel(is_shared, target.ranks, target.folder.store.threads), strict=True)
    )
    taken = {rank.number for rank in source.ranks.values()}
    for step in (step for step, verdict in shared.items() if verdict is False):
        sequence, limit = target.ranks[step].number, source.ranks.get(step)
        if sequence in taken or sequence > (limit.number if limit else source.last_sequence):
            raise MismatchError(
                f"{target.location(step)} is not from {source.folder}, so the two runs have different "
                "histories. Copy to a folder of its own."
            )
    if shared and not any(shared.values()) and not replace:
        raise MismatchError(
            f"{target.folder} has no step in common with {source.folder}, so it may be another run. If it is an "
            "earlier copy of this one, pass --replace."
        )
