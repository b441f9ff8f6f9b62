"""Find the root node that a location means: in a checkpoint, inside a user's `load`, or in an older folder."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from recordable.checkpoint import folders, layout, reader
from recordable.checkpoint.access import storage_errors
from recordable.checkpoint.files import Files
from recordable.checkpoint.manifest import Manifest, damaged
from recordable.checkpoint.reader import Checkpoint, NoManifestError
from recordable.checkpoint.records import Node, Record, Records, class_folder
from recordable.engine import joining
from recordable.engine.decoder import Source
from recordable.errors import MismatchError, NotFoundError
from recordable.feedback import warn
from recordable.names import full_classname
from recordable.trust.importer import Importer
from stores import Entry, Location, locate

T = TypeVar("T")

_CLASS_FOLDER = re.compile(r"([\w<>-]+\.)+[^\W\da-z]\w*")
_WRITTEN_BY_US = re.compile(r"(.*/)?((recordable|builtins)\.\w+/.*|tensors-\d{3,}\.safetensors)")


@dataclass(frozen=True)
class Opened:
    source: Source
    path: str
    """The root record's."""
    root: Node
    manifest: Manifest | None = None
    is_whole: bool = False
    """Whether the root is that of a whole checkpoint."""
    is_older: bool = False

    def check_the_rest(self) -> None:
        """After a full read, check what it had no use for, so that no damaged file goes unnoticed."""
        if self.is_whole:
            self.source.records.files.check_unread()


@dataclass(frozen=True)
class Site:
    """A folder among the files of a source, where records may lie."""

    source: Source
    path: str
    manifest: Manifest | None = None

    def __str__(self) -> str:
        return self.source.records.files.describe(self.path)

    def __truediv__(self, name: str) -> Site:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def is_checkpoint(self) -> bool:
        return self.manifest is not None and not self.path

    def records(self) -> list[str]:
        """The records whose class folder lies here."""
        if self.manifest and self.is_checkpoint:
            return [self.manifest.root]
        return layout.records_in(self.path, self.source.records.files.listing)

    def own_record(self) -> list[str]:
        """The record whose class folder this is, if any."""
        return layout.records_of(self.path, self.source.records.files.listing)

    def subfolders(self) -> list[str]:
        files = self.source.records.files
        every = layout.folders_above([*files.listing, *files.empty_folders]) | {*files.empty_folders}
        return sorted(name for parent, name in map(posixpath.split, every) if parent == self.path)

    def open(self, prefer: type | None = None) -> Opened:
        """The one record that this folder means. Of several, take that of the class to `prefer`."""
        paths, own = self.records(), self.own_record()
        # To a user's `load`, its own class folder is just a place where it put other records.
        usual = (own or paths) if self.manifest else (paths or own)
        if usual:
            return self.open_record(self._preferred([*paths, *own], prefer) or self._sole(usual))
        classes = [posixpath.join(self.path, name) for name in self.subfolders() if is_class_folder(name)]
        if self.manifest or not classes:
            raise NotFoundError(
                f"{self} is not a record. Load the checkpoint's own folder, and choose a part of it with `at`."
            )
        # A class folder with no description holds what that class's own `save` wrote.
        described = [folder + layout.RECORD_SUFFIX for folder in classes]
        record = Record(self._preferred(described, prefer) or self._sole(described))
        record.root = {"$": "own", "class": _class_name(record.path), "given": "parent", "$in": record}
        return Opened(self.source, record.path, record.root, is_older=True)

    def open_record(self, path: str) -> Opened:
        is_whole = self.manifest is not None and path == self.manifest.root
        return Opened(self.source, path, self.source.records[path].root, self.manifest, is_whole)

    def _preferred(self, paths: list[str], cls: type | None) -> str | None:
        if cls is None:
            return None
        name = layout.folder_name(full_classname(cls), longest=200)
        exact = [path for path in paths if _class_name(path) == name]
        renamed = [path for path in paths if self.source.importer.means(_class_name(path), cls)]
        return next(iter(exact or renamed), None)

    def _sole(self, paths: list[str]) -> str:
        if len(names := sorted(set(map(_class_name, paths)))) > 1:
            raise MismatchError(
                f"{self} holds several records: {', '.join(names)}. Call the `load` of one's class."
            )
        return paths[0]


def _class_name(record: str) -> str:
    return posixpath.basename(class_folder(record))


def is_class_folder(name: str) -> bool:
    return _CLASS_FOLDER.fullmatch(name) is not None


def open_checkpoint(checkpoint: Checkpoint) -> Opened:
    return _in_checkpoint(checkpoint).open()


def read(
    location: Location, use: Callable[[Opened], T], *, prefer: type | None = None, unchecked: bool = False
) -> T:
    """Call `use` on the record at a location. Of several there, take that of the class to `prefer`."""

    def use_record(site: Site) -> T:
        opened = site.open(prefer)
        with opened.source.parsing(opened.path):
            return use(opened)

    return visit(location, use_record, unchecked=unchecked)


def visit(location: Location, use: Callable[[Site], T], *, unchecked: bool = False) -> T:
    """Call `use` on the files at a location, and again if a save replaced them meanwhile."""
    with storage_errors(f"read {location}"):
        if site := _handed_out(location):
            return use(site)
        try:
            return reader.read(location, lambda found: use(_in_checkpoint(found)), unchecked=unchecked)
        except NoManifestError:
            # The error may also be a user's `load` telling of another folder.
            entries = location.list()
            if layout.all_ranks(entries) or not (classes := _class_folders(location)):
                raise
        return use(_older(location, classes))


def source_within(outer: joining.Loading) -> Source:
    """For the calls that a user's `load` makes on its own folder."""
    return replace(
        outer.source, records=Records(outer.files), importer=outer.source.importer.renewed(), at=()
    )


def _in_checkpoint(checkpoint: Checkpoint) -> Site:
    files, manifest = checkpoint.files, checkpoint.manifest
    importer = Importer(manifest.packages, _with_its_run(files.store.local_path(files.roots[-1])))
    if any(path.endswith(layout.RECORD_SUFFIX) for path in files.listing):
        importer.expected = manifest.classes
    return Site(Source(Records(files), importer, manifest.packages), checkpoint.within, manifest)


def _with_its_run(folder: Path | None) -> Path | None:
    """What came with a step is as foreign as what lies in it."""
    return folder.parent if folder and layout.step_numbers([Entry(folder.name, True)]) else folder


def _handed_out(location: Location) -> Site | None:
    """A folder that a user's `load` was given has no manifest of its own, and has been checked."""
    if (local := location.local_path) is None:
        return None
    path, outer = local.resolve(), joining.loading.get()
    if outer and path == outer.base.resolve():
        return Site(source_within(outer), "")
    if outer and path.is_relative_to((outer.base / outer.name).resolve()):
        source, base = source_within(outer), outer.base.resolve()
    elif download := folders.download_around(path):
        source, base = (
            Source(Records(folders.unverified(locate(download))), Importer(None, download)),
            download,
        )
    else:
        return None
    if layout.committed_rank(location.list()):  # A save from another thread joins nothing.
        return None
    return Site(source, "/".join(path.relative_to(base).parts))


def _class_folders(location: Location) -> list[str]:
    return [entry.name for entry in location.list() if entry.is_folder and is_class_folder(entry.name)]


def _older(location: Location, classes: list[str]) -> Site:
    """Only the class folders are looked at: such programs also keep datasets and other saves beside them."""
    found = {name: folders.unverified(location / name) for name in classes}
    listing = {f"{name}/{path}": info for name, each in found.items() for path, info in each.listing.items()}
    empty = [*classes, *(f"{name}/{path}" for name, each in found.items() for path in each.empty_folders)]
    if any(layout.is_record(path) or _WRITTEN_BY_US.fullmatch(path) for path in listing):
        raise damaged(location, "has records but no manifest-*.json, so it was only partly copied")
    warn(f"{location} is from an older program: it has no checksums, so it is unverified. Save it anew.")
    files = Files(location.store, [location.path], listing, empty)
    return Site(Source(Records(files), Importer(None, location.local_path)), "")
