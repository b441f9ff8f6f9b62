"""Folders in the style of the `codenets` project: class folders, with no manifest and no checksums."""

from __future__ import annotations

import re
from collections.abc import Sequence

from recordable.checkpoint import folders
from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.errors import CorruptError, damaged
from recordable.format import layout
from recordable.logs import warn
from stores import Entry, Location

_WRITTEN_BY_US = re.compile(r"(.*/)?((recordable|builtins)\.\w+/.*|tensors-\d{3,}\.safetensors)")


def open_legacy(location: Location) -> Checkpoint | None:
    """Only the class folders are looked at: such programs also keep datasets and other saves beside them."""
    classes = [each.name for each in location.list() if each.is_folder and layout.is_class_folder(each.name)]
    if not classes:
        return None
    found = {name: folders.unverified(location / name) for name in classes}
    listing = {f"{name}/{path}": info for name, each in found.items() for path, info in each.listing.items()}
    empty = [*classes, *(f"{name}/{path}" for name, each in found.items() for path in each.empty_folders)]
    if any(layout.is_record(path) or _WRITTEN_BY_US.fullmatch(path) for path in listing):
        raise partly_copied(location)
    warn(f"{location} is from an older program: it has no checksums, so it is unverified. Save it anew.")
    return Checkpoint.of(Files(location.store, [location.path], listing, empty))


def has_records(folder: Location, entries: Sequence[Entry]) -> bool:
    """Whether this library's records lie in a folder, whatever became of their manifest."""
    own = [entry for entry in entries if not layout.belongs_to_a_save(entry.name)]
    inside = (below for entry in own if entry.is_folder for below in (folder / entry.name).list())
    return any(layout.is_record(each.name) for each in own) or any(e.name == layout.RECORD for e in inside)


def partly_copied(folder: Location) -> CorruptError:
    return damaged(folder, "has records but no manifest-*.json, so it was only partly copied")
