"""The one way that a checkpoint comes into a folder, and leaves it.

Three invariants give the order of everything below:

- A manifest is published only when all its files are durable, and is never rewritten.
- The manifest of the highest rank is the checkpoint, and a writer deletes only lower ranks.
- Files beside the manifests are deleted only by name, while a manifest that lists them still exists.

So after a crash at any point, a reader finds the whole old or the whole new checkpoint, and the
next save can tell what is left to clear.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from recordable.checkpoint import layout
from recordable.checkpoint.layout import Rank
from recordable.checkpoint.manifest import FileInfo, Manifest
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import Plan
from recordable.checkpoint.writer import Reuse, sync_folders, write_files
from recordable.errors import CorruptError, MismatchError, UnsupportedError
from recordable.feedback import log, warn
from stores import Entry, Location


@dataclass
class Attempt:
    """One save into a folder, from taking a rank to the commit."""

    folder: Location
    rank: Rank
    folder_is_new: bool = False
    may_be_committed: bool = False

    @classmethod
    def begin(cls, folder: Location, root_class: str | None, lowest_number: int = 1) -> Attempt:
        """Step 1: take a rank. A checkpoint of another class than `root_class`, if given, is left alone."""
        entries = folder.list()
        if committed := layout.committed_rank(entries):
            if root_class is not None:
                _check_same_class(folder / committed.manifest, root_class)
        elif layout.step_numbers(entries):
            raise MismatchError(f"{folder} holds the steps of a Run. Use `Run.save`, or another folder.")
        numbers = [rank.number + 1 for rank in layout.all_ranks(entries)]
        is_new = not entries and not (folder.local_path and os.path.lexists(folder.local_path))
        attempt = cls(folder, Rank.new(max([lowest_number, *numbers])), is_new)
        folder.store.make_folder(attempt.staging.path)
        return attempt

    @property
    def staging(self) -> Location:
        return self.folder / self.rank.staging

    def write(self, plan: Plan, reuse: Reuse | None = None) -> dict[str, FileInfo]:
        """Step 2: write everything, durably, where no reader looks."""
        files = write_files(plan.files, self.staging, reuse)
        for name in plan.manifest.empty_folders:
            self.folder.store.make_folder((self.staging / name).path)
        sync_folders(self.staging, files)
        return files

    def commit(self, manifest: Manifest, files: Mapping[str, FileInfo]) -> Manifest:
        """Steps 3 to 5: publish the manifest, delete lower ranks, and move the files up beside it."""
        manifest = dataclasses.replace(manifest, files=files)
        data = manifest.to_bytes()
        with self.folder.store.lock(self.folder.path) as locked:
            if not self._is_superseded():
                self._publish(data, locked)
            try:
                self._tidy(locked)
            except (OSError, EOFError) as error:
                warn(f"Saved {self.folder}, but older files remain until the next save: {error}")
        return manifest

    def _publish(self, data: bytes, locked: bool) -> None:
        self.may_be_committed = True
        try:
            self.folder.store.publish((self.folder / self.rank.manifest).path, data)
        except OSError:
            if locked:  # On a local disk nothing takes effect later, so a full one can have its room back.
                self.may_be_committed = Entry(self.rank.manifest, False) in self.folder.list()
            raise

    def _tidy(self, locked: bool) -> None:
        if self._is_superseded():
            self._give_way()
            return
        _clear(self.folder, self.rank, locked)
        if locked:
            _move_up(self.staging, self.folder)

    def _give_way(self) -> None:
        log(f"A later save to {self.folder} overtook this one.")
        self.folder.store.delete((self.folder / self.rank.manifest).path)
        self.folder.store.delete_tree(self.staging.path)

    def _is_superseded(self) -> bool:
        committed = layout.committed_rank(self.folder.list())
        return committed is not None and committed > self.rank

    @contextmanager
    def cleared_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A publish that reported failure may have taken effect, or may yet. Then the files must stay.
            if not self.may_be_committed:
                with suppress(OSError):
                    self.folder.store.delete_tree(self.staging.path)
                    if self.folder_is_new:
                        self.folder.store.delete(self.folder.path)
            raise

    @contextmanager
    def unless_superseded(self) -> Iterator[None]:
        """A later save deletes this one's files under it. That is no failure: this one came first."""
        try:
            yield
        except OSError:
            with suppress(OSError):
                if self._is_superseded():
                    self._give_way()
                    return
            raise


def remove(folder: Location, up_to: int | None = None) -> None:
    """Delete the checkpoint in a folder, and the folder if that is all it held. Of a link, just the link.

    Ranks with a higher number than `up_to`, which began after the caller looked, are spared.
    """
    local = folder.local_path
    if local and local.is_file():
        return
    if not (local and local.is_symlink()) and (ranks := layout.all_ranks(folder.list())):
        with suppress(FileNotFoundError), folder.store.lock(folder.path) as locked:
            _clear(folder, Rank((ranks[-1].number if up_to is None else up_to) + 1, ""), locked)
    folder.store.delete(folder.path)


def clear_debris(folder: Location) -> None:
    """Delete what ranks below the checkpoint's have left behind."""
    with folder.store.lock(folder.path) as locked:
        if committed := layout.committed_rank(folder.list()):
            folder.store.sync(folder.path)  # Its writer may have died before doing so.
            listed = Manifest.read(folder / committed.manifest).files
            _clear(folder, committed, locked, listed.keys() - _staged(folder, committed))


def _check_same_class(file: Location, root_class: str) -> None:
    try:
        stored = Manifest.read(file).root_class
    except (CorruptError, FileNotFoundError, EOFError):
        return
    if stored != root_class:
        raise MismatchError(
            f"{file.parent} holds a {stored}, and a folder holds one checkpoint. Save this {root_class} "
            "elsewhere, or pass replace=True to overwrite it."
        )


def _clear(folder: Location, keep: Rank, locked: bool, in_use: Set[str] = frozenset()) -> None:
    """Step 4: delete the ranks below `keep`, their manifests first."""
    store, entries = folder.store, folder.list()
    names = {entry.name for entry in entries}
    lower = [rank for rank in layout.all_ranks(entries) if rank < keep]
    if not lower:
        return
    has_moved_files = not all(map(layout.is_ranked, names))
    for rank in lower:
        if rank.manifest in names:
            if has_moved_files:
                _retire(folder / rank.manifest, folder / rank.retired, locked and rank.retired not in names)
            store.delete((folder / rank.manifest).path)
    store.sync(folder.path)
    for rank in lower:
        if has_moved_files or rank.retired in names:
            _delete_listed(folder, rank, in_use)
        store.delete_tree((folder / rank.staging).path)
        for name in {f"{rank.manifest}.tmp", f"{rank.retired}.tmp"} & names:
            store.delete((folder / name).path)
    store.sync(folder.path)


def _retire(manifest: Location, retired: Location, can_move: bool) -> None:
    store = manifest.store
    with suppress(FileNotFoundError):
        if can_move:
            store.move(manifest.path, retired.path)
        else:
            store.publish(retired.path, bytes(manifest.read_bytes(store.stat(manifest.path).size)))


def _staged(folder: Location, rank: Rank) -> set[str]:
    return {entry.name for entry in (folder / rank.staging).walk()}


def _delete_listed(folder: Location, rank: Rank, in_use: Set[str]) -> None:
    """Delete the files that a retired manifest moved up. One that is still staged has a stranger's name."""
    store, retired, staged = folder.store, folder / rank.retired, _staged(folder, rank)
    with suppress(FileNotFoundError, CorruptError, UnsupportedError):
        manifest = Manifest.read(retired)
        files = manifest.files.keys() - staged - in_use
        folders = layout.folders_above([*manifest.files, *manifest.empty_folders]) | {*manifest.empty_folders}
        found = set(_entries_within(folder, folders))
        paths = [(folder / name).path for name, is_folder in found if name in files and not is_folder]
        in_parallel(store.delete, paths, store.threads)
        # Once the list is gone, a file that a power cut brought back would pass for a stranger's.
        for name in sorted((name for name in folders if Entry(name, True) in found), reverse=True):
            store.sync((folder / name).path)
            store.delete((folder / name).path)
        store.sync(folder.path)
    store.delete(retired.path)
    store.sync(folder.path)


def _entries_within(folder: Location, subfolders: Set[str], prefix: str = "") -> Iterator[Entry]:
    """What lies in a folder and in some of its subfolders. A link is no folder, so none is followed."""
    for name, is_folder in (folder / prefix.rstrip("/")).list():
        yield Entry(prefix + name, is_folder)
        if is_folder and prefix + name in subfolders:
            yield from _entries_within(folder, subfolders, f"{prefix}{name}/")


def _move_up(source: Location, target: Location) -> None:
    """Step 5. A file whose name a stranger has taken stays where it is; readers look there first."""
    taken = {entry.name.casefold(): entry for entry in target.list()}
    for entry in source.list():
        other = taken.get(entry.name.casefold())
        if other is None:
            source.store.move((source / entry.name).path, (target / entry.name).path)
        elif other == entry and entry.is_folder:
            _move_up(source / entry.name, target / entry.name)
    source.store.sync(target.path)
    source.store.delete(source.path)
