"""Find the checkpoint that a location means, and read it as it was at one moment."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from recordable.checkpoint import layout
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.files import Files, check_is_inside
from recordable.checkpoint.layout import Rank
from recordable.checkpoint.manifest import Manifest, damaged
from recordable.checkpoint.steps import History, has_records
from recordable.errors import CorruptError, NotFoundError, RecordableError, StorageError
from stores import Entry, Location

T = TypeVar("T")

_MOST_RESTARTS = 100


class IncompleteError(NotFoundError, CorruptError):
    """Files without a manifest: a first save that never finished looks just like a copy that didn't."""


class NoManifestError(NotFoundError):
    """A folder that this library did not write. An older program may have."""


@dataclass(frozen=True)
class Checkpoint:
    manifest: Manifest
    files: Files
    within: str = ""
    """The subfolder that was asked for, if not the whole."""

    @property
    def root(self) -> str:
        """The record that was asked for."""
        if not self.within:
            return self.manifest.root
        listing = self.files.listing
        records = layout.records_of(self.within, listing) or layout.records_in(self.within, listing)
        if not records:
            raise NotFoundError(
                f"{self.files.describe(self.within)} is not a record. Load the checkpoint's own folder, "
                "and choose a part of it with `at`."
            )
        return records[0]


@dataclass(frozen=True)
class Pin:
    """One manifest in one folder."""

    folder: Location
    rank: Rank
    is_staged: bool = True
    within: str = ""

    def open(self) -> Checkpoint:
        file = self.folder / self.rank.manifest
        check_is_inside(file.store, file.path, self.folder.path)
        try:
            manifest = Manifest.read(file)
        except (FileNotFoundError, EOFError):
            raise damaged(file, "is missing or cut short") from None
        roots = [(self.folder / self.rank.staging).path] * self.is_staged + [self.folder.path]
        files = Files(self.folder.store, roots, manifest.files, manifest.empty_folders)
        return Checkpoint(manifest, files, self.within)

    def is_highest(self) -> bool:
        return layout.committed_rank(self.folder.list()) == self.rank

    def is_current(self) -> bool:
        """Whether no writer has replaced, removed or moved its files."""
        if self.is_staged:
            with suppress(OSError), self.folder.store.lock(self.folder.path):
                pass  # Its writer may be halfway through moving them up.
        return _pin(self.folder, self.folder.list(), self.within) == self


def read(location: Location, use: Callable[[Checkpoint], T], *, unchecked: bool = False) -> T:
    """Call `use` on the checkpoint, and again on its successor if a save replaced it meanwhile.

    Checksums reveal a replacement. Where `use` reads without them, the manifest is looked at once more.
    """
    with storage_errors(f"read {location}"):
        for _ in range(_MOST_RESTARTS):
            pin = find(location)
            try:
                checkpoint = pin.open()
                result = use(checkpoint)
            except Exception:
                if pin.is_current():
                    raise
            else:
                files = checkpoint.files
                if not (unchecked or files.is_lent) or (files.lent_files_stayed() and pin.is_highest()):
                    return result
    raise StorageError(f"{location} is replaced faster than it can be read. Save less often, or use a Run.")


def find(location: Location) -> Pin:
    """The checkpoint in a folder, the latest step of the run in it, or the checkpoint around it."""
    # A listing is no snapshot: one made during a commit can miss both the old and the new manifest.
    # So believe that there is none only when the same listing comes twice.
    previous = None
    for _ in range(_MOST_RESTARTS):
        entries = location.list()
        if pin := _pin(location, entries) or _latest_step(location, entries):
            return pin
        if entries == previous:
            break
        previous = entries
    if pin := _enclosing(location):
        return pin
    raise _why_not(location, entries)


def _latest_step(location: Location, entries: Sequence[Entry]) -> Pin | None:
    if not layout.step_numbers(entries):
        return None
    history = History(location)
    history.refresh()
    if not (history.ranks or history.orphaned):
        return None
    step = history.location(history.latest())
    return _pin(step, step.list())


def _pin(folder: Location, entries: Sequence[Entry], within: str = "") -> Pin | None:
    rank = layout.committed_rank(entries)
    return rank and Pin(folder, rank, any(entry.name == rank.staging for entry in entries), within)


def _enclosing(location: Location) -> Pin | None:
    """The nearest checkpoint above a location, if it has files there."""
    if local := location.local_path:
        location = Location(location.store, Path(os.path.realpath(local)).as_posix())
    for _ in range(_MOST_RESTARTS):
        if (pin := _pin_above(location)) is None:
            return None
        try:
            listing = pin.open().files.listing
        except CorruptError:
            if pin.is_current():
                raise
        else:
            prefix = posixpath.join(pin.within, "")
            return pin if any(f"{path}/".startswith(prefix) for path in listing) else None
    return None


def _pin_above(location: Location) -> Pin | None:
    within, folder = location.name, location.parent
    with suppress(PermissionError):
        while folder is not None:
            if pin := _pin(folder, folder.list()):
                first, _, rest = within.partition("/")
                return replace(pin, within=rest if first == pin.rank.staging else within)
            within, folder = f"{folder.name}/{within}", folder.parent
    return None


def _why_not(location: Location, entries: Sequence[Entry]) -> RecordableError:
    if layout.step_numbers(entries):
        return NotFoundError(f"The run in {location} has no finished step yet.")
    if layout.all_ranks(entries):
        return IncompleteError(
            f"{location} holds no finished checkpoint: a save into it never finished, or a copy left "
            "its manifest-*.json behind. Save again, or copy the whole folder."
        )
    if has_records(location, entries):
        return damaged(location, "has records but no manifest-*.json, so it was only partly copied")
    if entries:
        return NoManifestError(
            f"{location} holds no checkpoint: it has no manifest-*.json. Check the path, or, if an older "
            "program wrote it, use `recordable convert`."
        )
    if (local := location.local_path) and local.is_file():
        return NotFoundError(
            f"{location} is a file, and a checkpoint is a folder. Use `loads` on what `dump` wrote, "
            "and `recordable convert` on what `torch.save` wrote."
        )
    return NotFoundError(f"There is no checkpoint at {location}. Check the path.")
