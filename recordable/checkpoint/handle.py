"""`Checkpoint`: the one handle through which load, restore, show, diff and export read."""

from __future__ import annotations

import dataclasses
import functools
import posixpath
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from recordable.checkpoint.files import Files, check_is_inside
from recordable.checkpoint.task import shielded
from recordable.errors import NotFoundError, damaged
from recordable.format import layout
from recordable.format.arrays import Box, ReadBatch, StoredArray
from recordable.format.layout import SaveId
from recordable.format.manifest import Manifest
from recordable.format.nodes import children
from recordable.format.records import Node, Record, Records, Tagged, follow
from recordable.paths import Selector
from stores import Entry, Location


@dataclass(frozen=True)
class Commit:
    """One manifest in one folder, which a later save may replace at any moment."""

    folder: Location
    save_id: SaveId
    is_staged: bool = True
    within: str = ""
    """The subfolder that was asked for, if not the whole."""

    @classmethod
    def among(cls, folder: Location, entries: Sequence[Entry], within: str = "") -> Commit | None:
        """Return the one that counts, given the folder's listing."""
        save_id = layout.committed_save(entries)
        names = {entry.name for entry in entries}
        return save_id and cls(folder, save_id, save_id.staging in names, within)

    def open(self) -> Checkpoint:
        file = self.folder / self.save_id.manifest
        check_is_inside(file.store, file.path, self.folder.path)
        try:
            manifest = Manifest.read(file)
        except (FileNotFoundError, EOFError):
            raise damaged(file, "is missing or cut short") from None
        roots = [(self.folder / self.save_id.staging).path] * self.is_staged + [self.folder.path]
        files = Files(self.folder.store, roots, manifest.files, manifest.empty_folders)
        return Checkpoint.of(files, manifest, self.within)

    def is_highest(self) -> bool:
        return layout.committed_save(self.folder.list()) == self.save_id

    def is_current(self) -> bool:
        """Whether no writer has replaced, removed or moved its files."""
        if self.is_staged:
            shielded(self._wait_for_writer)
        return Commit.among(self.folder, self.folder.list(), self.within) == self

    def _wait_for_writer(self) -> None:
        """It may be halfway through moving the files up."""
        with suppress(OSError), self.folder.store.lock(self.folder.path):
            pass


ReadRequest: TypeAlias = tuple[StoredArray, memoryview, Box | None]
"""An array, the memory for its elements in row-major order, and the box to read, if not all of it."""


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint or a subfolder of one, whether it came from a folder, a stream or a legacy folder."""

    files: Files
    records: Records
    manifest: Manifest
    """An empty one for a legacy folder, and for the folder that a user's `load` is given."""
    within: str = ""
    chosen: str | None = None
    """The record to read, where the folder has several."""

    @classmethod
    def of(cls, files: Files, manifest: Manifest | None = None, within: str = "") -> Checkpoint:
        return cls(files, Records(files), manifest or Manifest("", ""), within)

    def __str__(self) -> str:
        return self.files.describe(self.within)

    def __truediv__(self, name: str) -> Checkpoint:
        return dataclasses.replace(self, within=posixpath.join(self.within, name), chosen=None)

    def choose(self, record: str) -> Checkpoint:
        return dataclasses.replace(self, chosen=record)

    @property
    def has_manifest(self) -> bool:
        return bool(self.manifest.root)

    @property
    def is_top(self) -> bool:
        """Whether this is the folder that holds the manifest."""
        return self.has_manifest and not self.within

    @property
    def local_folder(self) -> Path | None:
        return self.files.store.local_path(self.files.roots[-1])

    # Which record the folder means.

    def records_here(self) -> list[str]:
        """Return the records whose class folder lies directly in this folder."""
        return [self.manifest.root] if self.is_top else layout.records_in(self.within, self.files.listing)

    def subfolders(self) -> list[str]:
        files = self.files
        every = layout.folders_above([*files.listing, *files.empty_folders]) | {*files.empty_folders}
        return sorted(name for parent, name in map(posixpath.split, every) if parent == self.within)

    def candidates(self) -> tuple[list[str], list[str]]:
        """Return the records that this folder usually means, and all that a caller may name by their class."""
        inside, itself = self.records_here(), layout.records_of(self.within, self.files.listing)
        # To a user's `load`, its own class folder is just a place where it put other records.
        if usual := (itself or inside) if self.has_manifest else (inside or itself):
            return usual, [*inside, *itself]
        classes = [] if self.has_manifest else list(filter(layout.is_class_folder, self.subfolders()))
        if not classes:
            raise NotFoundError(
                f"{self} is not a record.",
                file=self,
                remedy="Load the checkpoint's own folder, and choose a part of it with `at`.",
            )
        legacy = [posixpath.join(self.within, name) + layout.RECORD_SUFFIX for name in classes]
        return legacy, legacy

    @functools.cached_property
    def root_path(self) -> str:
        return self.chosen or self.candidates()[0][0]

    @property
    def is_legacy(self) -> bool:
        """Whether the root is a class folder with no record, which holds what that class's own `save` wrote."""
        return self.root_path not in self.files.listing

    @functools.cached_property
    def root(self) -> Node:
        if not self.is_legacy:
            return follow(self.records[self.root_path].root)
        fields = {"class": layout.class_name(self.root_path), "given": "parent"}
        return Tagged("own", fields, Record(self.records, self.root_path))

    # Reading.

    def find(self, at: Selector, load_keys: Callable[[list[Node]], list[Any]]) -> tuple[Node, int]:
        """Follow a path from the root as far as nodes show it. Return the node, and how many steps that was.

        The rest of the path lies inside something that only loading can open, such as a record that saved itself.
        """
        node = self.root
        for depth in range(len(at.parts)):
            below = children(node)
            if not below and isinstance(node, Tagged):
                return node, depth
            keys = load_keys([key for key, _ in below])
            by_key = {key: child for key, (_, child) in zip(keys, below, strict=True)}
            node = follow(by_key[at.pick(depth, by_key)])
        return node, len(at.parts)

    def read(self, requests: Iterable[ReadRequest]) -> None:
        """Fill the targets together, checking every block that they touch."""
        batch = ReadBatch(self.files)
        for array, target, box in requests:
            array.read_box(batch, target, box)
        batch.run()

    def check_the_rest(self) -> None:
        """After a full read, check what it had no use for, so that no damaged file goes unnoticed."""
        if self.has_manifest and self.root_path == self.manifest.root:
            self.files.check_unread()
