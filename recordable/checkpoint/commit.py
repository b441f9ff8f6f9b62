"""The one way that a checkpoint comes into a folder, and leaves it.

1. Take a save id: one more than the highest number in the folder, and random digits.
2. Write everything under `save-<id>/`, durably.
3. Publish `manifest-<id>.json` in one atomic step. This is the commit.
4. Delete the earlier saves: their manifests first, then their files.
5. On a local disk, hold a lock from step 3 on, and move the files up beside the manifest.

Three invariants give that order:

- A manifest is published only when all its files are durable, and is never rewritten.
- The manifest of the highest id is the checkpoint, and a writer deletes only saves with lower ids.
- Files beside the manifests are deleted only by name, while a manifest that lists them still exists.

So after a crash at any point, a reader finds the whole old or the whole new checkpoint, and the
next save can tell what is left to clear.
"""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from recordable.checkpoint.cleanup import delete_below, move_up
from recordable.checkpoint.overlap import both
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import Watcher, WritePlan
from recordable.checkpoint.task import shielded
from recordable.checkpoint.writer import Reuse, sync_folders, write_files
from recordable.errors import CorruptError, MismatchError, StorageError
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import FileInfo, Manifest
from recordable.logs import log, warn
from stores import Entry, Location


class _WithdrawnError(OSError):
    pass


@dataclass
class Transaction:
    """One save into a folder, from taking a save id to the commit."""

    folder: Location
    save_id: SaveId
    folder_is_new: bool = False
    may_be_committed: bool = False
    guarded: Manifest | None = None
    """The manifest that it will supersede, if it was told to look at that."""

    @classmethod
    def begin(cls, folder: Location, root_class: str | None, lowest_number: int = 1) -> Transaction:
        """Step 1: take a save id. A checkpoint of another class than `root_class`, if given, is left alone."""
        entries, guarded = folder.list(), None
        if committed := layout.committed_save(entries):
            if root_class is not None:
                guarded = _check_same_class(folder / committed.manifest, root_class)
        elif layout.step_numbers(entries):
            raise MismatchError(
                f"{folder} holds the steps of a Run.",
                file=folder,
                remedy="Use `Run.save`, or another folder.",
            )
        numbers = [save_id.number + 1 for save_id in layout.all_saves(entries)]
        if not entries:
            _check_no_file_in_the_way(folder)
        is_new = not entries and not (folder.local_path and os.path.lexists(folder.local_path))
        transaction = cls(folder, SaveId.new(max([lowest_number, *numbers])), is_new, guarded=guarded)
        folder.store.make_folder(transaction.staging.path)
        return transaction

    @property
    def staging(self) -> Location:
        return self.folder / self.save_id.staging

    def write(
        self, plan: WritePlan, reuse: Reuse | None = None, watch: Watcher = lambda *_: None
    ) -> dict[str, FileInfo]:
        """Step 2: write everything, durably, where no reader looks."""
        try:
            files = write_files(plan.files, self.staging, reuse, watch)
        except OSError as error:
            if not self._make_room(error):
                raise
            files = write_files(plan.files, self.staging, reuse, watch)
        for name in plan.manifest.empty_folders:
            self.folder.store.make_folder((self.staging / name).path)
        sync_folders(self.staging, files)
        return files

    def commit(self, manifest: Manifest, files: Mapping[str, FileInfo]) -> Manifest:
        """Steps 3 to 5, under the folder's lock if it has one."""
        manifest = dataclasses.replace(manifest, files=files)
        data = manifest.to_bytes()
        with self.folder.store.lock(self.folder.path) as locked:
            entries, missing = both(self.folder, self.folder.list, lambda: self._missing(files))
            if self._is_superseded(entries):
                self._give_way()
                return manifest
            if missing:
                raise OSError(f"{self.staging / missing[0]} was removed or changed during the save")
            self._publish(data, locked)
            try:
                self._clean_up(files, locked)
            except _WithdrawnError:
                raise
            except (OSError, EOFError) as error:
                warn(f"Saved {self.folder}, but older files remain until the next save: {error}")
        return manifest

    def _make_room(self, error: BaseException) -> bool:
        """On a full disk, delete what killed saves have left. Return whether there was anything."""
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            return False
        with suppress(OSError):
            before = self.folder.list()
            clear_attempts(self.folder, lambda save_id: save_id.number < self.save_id.number)
            with self.folder.store.lock(self.folder.path) as locked:
                entries = self.folder.list()
                if (committed := layout.committed_save(entries)) and committed < self.save_id:
                    delete_below(self.folder, entries, committed, locked)
            return self.folder.list() != before
        return False

    def _missing(self, files: Mapping[str, FileInfo]) -> list[str]:
        """Someone who makes room by deleting `save-*` during a long save must not lose the old checkpoint."""

        def is_there(path: str) -> bool:
            with suppress(FileNotFoundError):
                return self.folder.store.stat((self.staging / path).path).size == files[path].size
            return False

        found = in_parallel(is_there, files, self.folder.store.threads)
        return [path for path, is_found in zip(files, found, strict=True) if not is_found]

    def _publish(self, data: bytes, locked: bool) -> None:
        """Step 3: the commit."""
        self.may_be_committed = True
        try:
            self.folder.store.publish((self.folder / self.save_id.manifest).path, data)
        except OSError:
            if locked:  # On a local disk nothing takes effect later, so a full one can have its room back.
                self.may_be_committed = Entry(self.save_id.manifest, False) in self.folder.list()
            raise

    def _clean_up(self, files: Mapping[str, FileInfo], locked: bool) -> None:
        """Step 4: delete the earlier saves. Step 5: move the files up, which only the lock makes safe."""
        if locked:
            entries = self.folder.list()
        else:  # Requests may have stalled for minutes since the files were last seen.
            entries, are_there = both(self.folder, self.folder.list, lambda: self._are_there(files))
            if self._is_superseded(entries):
                self._give_way()
                return
            is_retired = Entry(self.save_id.retired, False) in entries
            if are_there is False or is_retired or Entry(self.save_id.staging, True) not in entries:
                self._withdraw()
            if isinstance(are_there, OSError):
                raise are_there
        delete_below(self.folder, entries, self.save_id, locked)
        if locked and (collisions := move_up(self.staging, self.folder)):
            warn(
                f"Saved {self.folder}, but {collisions[0]} is no part of a checkpoint and has the name of a new "
                f"file, which therefore stays in {self.save_id.staging}. `load` finds it there; other tools will "
                "not. Move what is in the way elsewhere."
            )

    def _are_there(self, files: Mapping[str, FileInfo]) -> bool | OSError:
        """It returns an error, which must not hide a listing that shows that they are gone."""
        try:
            return not self._missing(files)
        except OSError as error:
            return error

    def _withdraw(self) -> None:
        """Its files went while its manifest was on the way, as when another writer calls `clear_attempts`."""
        with suppress(OSError):
            self.folder.store.delete((self.folder / self.save_id.manifest).path)
            self.may_be_committed = False
        raise _WithdrawnError(f"{self.staging} was removed during the save")

    def _give_way(self) -> None:
        log(f"A later save to {self.folder} overtook this one.")
        self.folder.store.delete((self.folder / self.save_id.manifest).path)
        _delete_attempt(self.folder, self.save_id)

    def _is_superseded(self, entries: Sequence[Entry]) -> bool:
        committed = layout.committed_save(entries)
        return committed is not None and committed > self.save_id

    @contextmanager
    def cleared_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            shielded(functools.partial(self._make_room, error))
            shielded(self.discard)
            raise

    def discard(self) -> None:
        # A publish that reported failure may have taken effect, or may yet. Then the files must stay.
        if not self.may_be_committed:
            with suppress(OSError):
                _delete_attempt(self.folder, self.save_id)
                if self.folder_is_new:
                    self.folder.store.delete(self.folder.path)

    @contextmanager
    def unless_superseded(self) -> Iterator[None]:
        """A later save deletes this one's files under it. That is no failure: this one came first."""
        try:
            yield
        except OSError:
            with suppress(OSError):
                if self._is_superseded(self.folder.list()):
                    self._give_way()
                    return
            raise


def remove(folder: Location, up_to: int | None = None) -> None:
    """Delete the checkpoint in a folder, and the folder if that is all it held. Of a link, just the link.

    Saves with a higher number than `up_to`, which began after the caller looked, are spared.
    """
    local = folder.local_path
    if local and local.is_file():
        return
    if not (local and local.is_symlink()) and (save_ids := layout.all_saves(entries := folder.list())):
        keep = SaveId((save_ids[-1].number if up_to is None else up_to) + 1, "")
        with suppress(FileNotFoundError), folder.store.lock(folder.path) as locked:
            delete_below(folder, folder.list() if locked else entries, keep, locked)
    folder.store.delete(folder.path)


def attempts(entries: Sequence[Entry]) -> list[SaveId]:
    """The saves in a listing that never published anything."""
    names = {entry.name for entry in entries}
    return [each for each in layout.all_saves(entries) if names.isdisjoint([each.manifest, each.retired])]


def clear_attempts(folder: Location, is_dead: Callable[[SaveId], bool]) -> None:
    """Delete the `attempts` in a folder that `is_dead` accepts, although one may be alive, and about to commit.

    A lock keeps that apart from its commit. With none, each side writes before it looks: this one retires the save
    and then looks for its manifest, and that one publishes and then looks whether it was retired. So one sees the
    other, and no writer deletes an older checkpoint for the sake of one whose files are going.
    """
    store = folder.store
    with suppress(FileNotFoundError), store.lock(folder.path) as locked:
        for save_id in filter(is_dead, attempts(folder.list())):
            if locked:
                _delete_attempt(folder, save_id)
                continue
            store.write((folder / save_id.retired).path, 0, [])
            if Entry(save_id.manifest, False) not in folder.list():
                _delete_attempt(folder, save_id)
            store.delete((folder / save_id.retired).path)


def _delete_attempt(folder: Location, save_id: SaveId) -> None:
    folder.store.delete_tree((folder / save_id.staging).path)
    folder.store.delete((folder / save_id.draft).path)


def _check_no_file_in_the_way(folder: Location) -> None:
    if (path := folder.local_path) and (file := next(filter(os.path.isfile, (path, *path.parents)), None)):
        error = StorageError(
            f"Could not save {folder}: {file} is a file, and a checkpoint is a folder.",
            file=file,
            remedy="Save under another name, or remove that file first.",
        )
        error.errno = errno.ENOTDIR
        raise error


def _check_same_class(file: Location, root_class: str) -> Manifest | None:
    try:
        stored = Manifest.read(file)
    except (CorruptError, FileNotFoundError, EOFError):
        return None
    if stored.root_class != root_class:
        raise MismatchError(
            f"{file.parent} holds a {stored.root_class}, and a folder holds one checkpoint.",
            file=file.parent,
            remedy=f"Save this {root_class} elsewhere, or pass replace=True to overwrite it.",
        )
    return stored
