"""Copy one checkpoint, for `recordable copy` and for a mirror. It is a commit of files that were read back."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

from recordable.checkpoint.commit import Transaction
from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint, Commit
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import File, WritePlan
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.checkpoint.writer import Reuse
from recordable.errors import CorruptError, MismatchError, StorageError, problem_of
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.history import History
from recordable.runs.step import Step
from stores import Entry, Location


def begin_copy(folder: Location, sequence: int) -> Transaction:
    """For a step's copy, in the folder of that step."""
    entries = folder.list()
    return Transaction(folder, _save_id_for(folder, entries, sequence), folder_is_new=not entries)


def _save_id_for(folder: Location, entries: Sequence[Entry], sequence: int) -> SaveId:
    """The number has to stay, since it is the step's place in the run. So a retry gets ahead by its id."""
    highest = max(layout.all_saves(entries), default=None)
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


def transfer(
    checkpoint: Checkpoint,
    transaction: Transaction,
    reuse: Reuse | None = None,
    before_commit: Callable[[], object] = lambda: None,
) -> None:
    """Reading checks the source, and reading back checks the copy. Only then is it committed."""
    files, manifest, staging = checkpoint.files, checkpoint.manifest, transaction.staging
    # Killed copies have any sequence numbers, and without this would pass for steps that lost their manifest.
    draft = transaction.folder / transaction.save_id.draft
    planned = [
        File(path, [StoredBytes(files, path, 0, size)], size) for path, (size, _) in files.listing.items()
    ]
    with transaction.cleared_on_failure():
        files.find_all(files.listing)
        staging.store.make_folder(transaction.folder.path)
        staging.store.write(draft.path, 0, [])
        staging.store.make_folder(staging.path)
        transaction.write(WritePlan(planned, manifest), reuse)
        # The files that were taken over have been read back already.
        written = manifest.files.keys() - (reuse.taken if reuse else ())
        try:
            Files(staging.store, [staging.path], manifest.files).check(written)
        except CorruptError as error:
            raise StorageError(
                f"{transaction.folder} did not give back what was written to it: {problem_of(error)}",
                file=transaction.folder,
                remedy="Copy again. If it recurs, that storage is faulty.",
            ) from None
        before_commit()
        transaction.commit(manifest, manifest.files)
    with suppress(OSError):
        draft.store.delete(draft.path)
    is_ours = layout.committed_save(transaction.folder.list()) == transaction.save_id
    if not (is_ours or twin_of(checkpoint, transaction.folder)):
        raise MismatchError(
            f"Another save to {transaction.folder} overtook the copy.",
            file=transaction.folder,
            remedy="Copy to a folder of its own.",
        )


def twin_of(checkpoint: Checkpoint, folder: Location) -> Checkpoint | None:
    """The checkpoint in a folder, if it has the same manifest."""
    if save_id := layout.committed_save(folder.list()):
        with suppress(CorruptError):
            found = Commit(folder, save_id).open()
            return found if found.manifest.to_bytes() == checkpoint.manifest.to_bytes() else None
    return None


def is_sound(checkpoint: Checkpoint, reads_bytes: bool) -> bool:
    """Sizes usually suffice, since the bytes were checked when they were copied."""
    files = checkpoint.files
    try:
        (files.check if reads_bytes else files.find_all)(files.listing)
    except CorruptError:
        return False
    return True


def shared_steps(source: History, target: History) -> dict[int, bool | None]:
    """Whether the source has each step of the target. None if it is at the same place in the run, but damaged."""

    def is_shared(step: Step) -> bool | None:
        if (other := source.steps.get(step.number)) is None or other.sequence != step.sequence:
            return False
        try:
            return other.open().manifest.to_bytes() == step.open().manifest.to_bytes()
        except CorruptError:
            return None

    return dict(
        zip(
            target.steps,
            in_parallel(is_shared, target.steps.values(), target.folder.store.threads),
            strict=True,
        )
    )
