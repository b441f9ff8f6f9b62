"""Copy a checkpoint or a run. Each copy is an ordinary commit, of files that were read back first."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from recordable.api.open import read
from recordable.check import hooks
from recordable.checkpoint.commit import Transaction
from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint, Commit
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import File, WritePlan
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.checkpoint.writer import Reuse
from recordable.errors import (
    CorruptError,
    MismatchError,
    NotFoundError,
    StorageError,
    damaged,
    storage_errors,
)
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.history import History, is_run
from stores import Location


@dataclass(frozen=True)
class Copied:
    step: int | None
    outcome: Literal["copied", "skipped", "damaged", "gone"]
    """A step is "skipped" if the target has it already, and "gone" if a running job has just removed it."""
    size: int = 0
    fault: CorruptError | None = None


def copy(
    source: Location, target: Location, *, replace: bool = False, recheck: bool = False
) -> Iterator[Copied]:
    """Copy a checkpoint, or a run's steps one by one.

    Args:
        replace: Go ahead although the target holds something else.
        recheck: Read what the target has already, and not just its sizes, before skipping it.
    """
    source, target = hooks.source(source), hooks.destination(target)
    with storage_errors(f"copy {source} to {target}"):
        if is_run(source):
            yield from _copy_run(History(source), History(target), replace, recheck)
        else:
            yield read(source, lambda found: _copy_single(found, source, target, replace, recheck))


def check_is_free(target: Location) -> None:
    if layout.committed_save(target.list()):
        raise MismatchError(
            f"{target} already holds a checkpoint.",
            file=target,
            remedy="Use another folder, or pass --replace.",
        )


def _copy_single(
    checkpoint: Checkpoint, source: Location, target: Location, replace: bool, recheck: bool
) -> Copied:
    if checkpoint.within:
        raise MismatchError(
            f"{source} is only a part of a checkpoint.",
            file=source,
            remedy="Copy the folder that has the manifest.",
        )
    twin = _twin(checkpoint, target)
    if twin and _is_sound(twin, recheck):
        return Copied(None, "skipped", checkpoint.manifest.size)
    if not (twin or replace):
        check_is_free(target)
    # A step keeps its sequence number where it can, so that it fits back into a copy of its run.
    save_id = layout.committed_save(source.list())
    _transfer(checkpoint, Transaction.begin(target, None, save_id.number if save_id else 1))
    return Copied(None, "copied", checkpoint.manifest.size)


def _copy_run(source: History, target: History, replace: bool, recheck: bool) -> Iterator[Copied]:
    """Oldest first, so that a copy that stops halfway is the run as it once was."""
    source.refresh()
    if not (source.save_ids or source.orphaned):
        raise NotFoundError(f"The run in {source.folder} has no finished step yet.", file=source.folder)
    if layout.committed_save(target.folder.list()):
        raise MismatchError(
            f"{target.folder} holds a single checkpoint, so a run cannot be copied into it.",
            file=target.folder,
        )
    target.refresh()
    _check_is_earlier_copy(source, target, replace)

    reuse, steps = None, source.steps()
    for step in steps:
        folder, save_id = source.location(step.number), source.save_ids[step.number]
        try:
            checkpoint = Commit(folder, save_id).open()
            copied, files = _copy_step(checkpoint, step.number, save_id.number, target, reuse, recheck)
        except CorruptError as error:
            if layout.committed_save(folder.list()) == save_id:
                yield Copied(step.number, "damaged", fault=error)
            elif step is steps[-1]:
                raise StorageError(
                    f"{folder} was removed while it was being copied.", file=folder, remedy="Copy again."
                ) from None
            else:
                yield Copied(step.number, "gone")
        else:
            reuse = Reuse(files)
            yield copied
    for number in sorted(source.orphaned):
        yield Copied(number, "damaged", fault=damaged(source.location(number), "has lost its manifest"))


def _copy_step(
    checkpoint: Checkpoint, step: int, sequence: int, target: History, reuse: Reuse | None, recheck: bool
) -> tuple[Copied, Files]:
    """What was done, and the step's files in the target."""
    folder, manifest = target.location(step), checkpoint.manifest
    if (twin := _twin(checkpoint, folder)) and _is_sound(twin, recheck):
        return Copied(step, "skipped", manifest.size), twin.files
    transaction = Transaction(folder, _save_id_for(folder, sequence), folder_is_new=not folder.list())
    folder.store.make_folder(transaction.staging.path)
    _transfer(checkpoint, transaction, reuse)
    files = Files(folder.store, [transaction.staging.path, folder.path], manifest.files)
    return Copied(step, "copied", manifest.size), files


def _save_id_for(folder: Location, sequence: int) -> SaveId:
    """The number has to stay, since it is the step's place in the run. So a retry gets ahead by its id."""
    highest = max(layout.all_saves(folder.list()), default=None)
    if highest is None or highest.number < sequence:
        return SaveId.new(sequence)
    if highest.number > sequence:
        raise MismatchError(
            f"Something else is saving to {folder}, or was.",
            file=folder,
            remedy="Copy to a folder of its own.",
        )
    ahead = f"{int(highest.id, 16) + 1 + secrets.randbelow(1 << 20):0{len(highest.id)}x}"
    return SaveId(
        sequence, ahead if len(ahead) == len(highest.id) else highest.id[:28] + secrets.token_hex(2)
    )


def _transfer(checkpoint: Checkpoint, transaction: Transaction, reuse: Reuse | None = None) -> None:
    """Reading checks the source, and reading back checks the copy. Only then is it committed."""
    files, manifest, staging = checkpoint.files, checkpoint.manifest, transaction.staging
    planned = [
        File(path, [StoredBytes(files, path, 0, size)], size) for path, (size, _) in files.listing.items()
    ]
    with transaction.cleared_on_failure():
        files.find_all(files.listing)
        transaction.write(WritePlan(planned, manifest), reuse)
        try:
            Files(staging.store, [staging.path], manifest.files).check_unread()
        except CorruptError as error:
            raise StorageError(
                f"{transaction.folder} did not give back what was written to it: {error}",
                file=transaction.folder,
            ) from None
        transaction.commit(manifest, manifest.files)
    is_ours = layout.committed_save(transaction.folder.list()) == transaction.save_id
    if not (is_ours or _twin(checkpoint, transaction.folder)):
        raise MismatchError(
            f"Another save to {transaction.folder} overtook the copy.",
            file=transaction.folder,
            remedy="Copy to a folder of its own.",
        )


def _twin(checkpoint: Checkpoint, folder: Location) -> Checkpoint | None:
    """The checkpoint in a folder, if it has the same manifest."""
    if save_id := layout.committed_save(folder.list()):
        with suppress(CorruptError):
            found = Commit(folder, save_id).open()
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
        if step not in source.save_ids or source.save_ids[step].number != target.save_ids[step].number:
            return False
        try:
            first, second = (
                Commit(each.location(step), each.save_ids[step]).open() for each in (source, target)
            )
        except CorruptError:
            return None
        return first.manifest.to_bytes() == second.manifest.to_bytes()

    verdicts = in_parallel(is_shared, target.save_ids, target.folder.store.threads)
    shared = dict(zip(target.save_ids, verdicts, strict=True))
    taken = {save_id.number for save_id in source.save_ids.values()}
    for step in (step for step, verdict in shared.items() if verdict is False):
        sequence, limit = target.save_ids[step].number, source.save_ids.get(step)
        if sequence in taken or sequence > (limit.number if limit else source.last_sequence):
            raise MismatchError(
                f"{target.location(step)} is not from {source.folder}, so the two runs have different "
                "histories.",
                file=target.location(step),
                remedy="Copy to a folder of its own.",
            )
    if shared and not any(shared.values()) and not replace:
        raise MismatchError(
            f"{target.folder} has no step in common with {source.folder}, so it may be another run.",
            file=target.folder,
            remedy="If it is an earlier copy of this one, pass --replace.",
        )
