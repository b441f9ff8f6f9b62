"""Find the root node that a location means: in a checkpoint, inside a user's `load`, or in an older folder."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from recordable.checkpoint import folders, layout, reader
from recordable.checkpoint.files import Files
from recordable.checkpoint.manifest import Manifest, damaged
from recordable.checkpoint.reader import Checkpoint, NoManifestError, storage_errors
from recordable.checkpoint.records import Node, Record, Records, class_folder
from recordable.engine import joining
from recordable.engine.decoder import Source
from recordable.errors import MismatchError, NotFoundError
from recordable.feedback import warn
from recordable.names import full_classname
from recordable.trust.importer import Importer
from stores import Location, locate

T = TypeVar("T")

_CLASS_FOLDER = re.compile(r"[\w-]+(\.[\w<>-]+)+")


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

    def with_root(self, path: str) -> Opened:
        return replace(self, path=path, root=self.source.records[path].root)

    def check_the_rest(self) -> None:
        """After a full read, check what it had no use for, so that no damaged file goes unnoticed."""
        if self.is_whole:
            self.source.records.files.check_unread()


def open_checkpoint(checkpoint: Checkpoint) -> Opened:
    files, manifest = checkpoint.files, checkpoint.manifest
    importer = Importer(manifest.packages, files.store.local_path(files.roots[-1]))
    source, path = Source(Records(files), importer, manifest.packages), checkpoint.root
    return Opened(source, path, source.records[path].root, manifest, is_whole=path == manifest.root)


def read(
    location: Location,
    use: Callable[[Opened], T],
    *,
    prefer: type | str | None = None,
    unchecked: bool = False,
) -> T:
    """Call `use` on what lies at a location. Of several records there, take that of the class to `prefer`."""

    def guarded(opened: Opened) -> T:
        with opened.source.parsing(opened.path):
            return use(opened)

    with storage_errors(f"read {location}"):
        if joined := _joined(location):
            return guarded(_open_loose(*joined, prefer))
        try:
            return reader.read(location, lambda found: guarded(open_checkpoint(found)), unchecked=unchecked)
        except NoManifestError:
            if len(classes := _class_folders(e.name for e in location.list() if e.is_folder)) != 1:
                raise
        return guarded(_open_older(location, classes[0]))


def is_joined(location: Location) -> bool:
    return _joined(location) is not None


def _joined(location: Location) -> tuple[Source, str] | None:
    """A folder that a user's `load` was given has no manifest of its own, and has been checked."""
    if (local := location.local_path) is None:
        return None
    path, outer = local.resolve(), joining.loading.get()
    if outer and path == outer.base.resolve():
        return source_within(outer), ""
    if outer and path.is_relative_to((outer.base / outer.name).resolve()):
        source, base = source_within(outer), outer.base.resolve()
    elif download := folders.download_around(path):
        source, base = (
            Source(Records(folders.unverified(locate(download))), Importer(None, download)),
            download,
        )
    else:
        return None
    if layout.committed_rank(location.list()):
        return None
    return source, "/".join(path.relative_to(base).parts)


def source_within(outer: joining.Loading) -> Source:
    source = outer.source
    importer = Importer(source.packages, source.importer.checkpoint)
    importer.scripts = source.importer.scripts
    return Source(
        Records(outer.files), importer, source.packages, (), source.ties, source.devices, source.warned
    )


def _open_loose(source: Source, within: str, prefer: type | str | None) -> Opened:
    files = source.records.files
    paths = layout.records_in(within, files.listing)
    if not paths:
        inside = (posixpath.split(folder) for folder in _folders(files))
        classes = _class_folders(name for parent, name in inside if parent == within)
        wanted = [
            name for name in classes if isinstance(prefer, type) and source.importer.means(name, prefer)
        ] or classes
        if len(wanted) != 1:
            raise NotFoundError(
                f"{files.describe(within)} holds no record. Check what the `save` wrote there."
            )
        return _as_own_record(source, posixpath.join(within, wanted[0]))
    name = layout.folder_name(full_classname(prefer), longest=200) if isinstance(prefer, type) else prefer
    path = next((path for path in paths if posixpath.basename(class_folder(path)) == name), paths[0])
    if prefer is None and len(set(map(class_folder, paths))) > 1:
        raise MismatchError(
            f"{files.describe(within)} holds several records. Call the `load` of one's class."
        )
    return Opened(source, path, source.records[path].root)


def _folders(files: Files) -> set[str]:
    return layout.folders_above([*files.listing, *files.empty_folders]) | {*files.empty_folders}


def _class_folders(names: Iterable[str]) -> list[str]:
    return sorted(filter(_CLASS_FOLDER.fullmatch, names))


def _open_older(location: Location, name: str) -> Opened:
    inner = folders.unverified(location / name)
    listing = {f"{name}/{path}": info for path, info in inner.listing.items()}
    if any(map(layout.is_record, listing)):
        raise damaged(location, "has records but no manifest-*.json, so it was only partly copied")
    files = Files(
        location.store, [location.path], listing, [f"{name}/{path}" for path in inner.empty_folders]
    )
    warn(f"{location} is from an older program: it has no checksums, so it is unverified. Save it anew.")
    return _as_own_record(Source(Records(files), Importer(None, location.local_path)), name)


def _as_own_record(source: Source, folder: str) -> Opened:
    """A class folder with no description holds what that class's own `save` wrote."""
    record = Record(folder + layout.RECORD_SUFFIX)
    record.root = {"$": "own", "class": posixpath.basename(folder), "given": "parent", "$in": record}
    return Opened(source, record.path, record.root, is_older=True)
