"""Load records by the class that their folder names, and save and load mappings of them."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened
from recordable.api.saving import BARE_MAPPING, Content, save_content
from recordable.api.selecting import narrowed
from recordable.checkpoint import layout
from recordable.checkpoint.reader import IncompleteError, location_of, storage_errors
from recordable.checkpoint.records import walk
from recordable.codecs.python.own import has_save_and_load
from recordable.engine import joining
from recordable.errors import NotFoundError
from recordable.paths import Selector
from recordable.protocol.base import check_class
from recordable.settings import Where, options
from recordable.trust.importer import Importer
from stores import Location

StorageOptions = Mapping[str, Any] | None


def runtime_import(name: str) -> Any:
    """The class or function of a dotted name. Inside a `load`, the name is subject to the trust rules."""
    if running := joining.loading.get():
        return opening.source_within(running).importer.resolve(name)
    importer = Importer()
    return importer.aliased(name) or importer.import_name(name)


def _load_checked(folder: Location, fits: Callable[[type], bool], wanted: str) -> Any:
    def use(opened: Opened) -> Any:
        check_class(opened, fits, wanted)
        return rebuild(opened)

    return opening.read(folder, use)


def runtime_load_recordable(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the Recordable in a folder, whatever its class."""
    with options(storage_options=storage_options):
        return _load_checked(location_of(dir), has_save_and_load, "Recordable")


def runtime_load_recordable_module(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the `nn.Module` in a folder, whatever its class."""
    from torch import nn

    with options(storage_options=storage_options):
        return _load_checked(location_of(dir), lambda cls: issubclass(cls, nn.Module), "torch.nn.Module")


def save_recordable_mapping(
    output_dir: Where, records: Mapping[Any, Any], *, storage_options: StorageOptions = None
) -> bool:
    """Save each record in a subfolder named after its key, all in one commit."""
    with options(storage_options=storage_options):
        save_content(Content(records, is_bare=True), output_dir)
    return True


def runtime_load_recordable_mapping(
    restore_dir: Where, accepted_keys: Iterable[Any] = (), *, storage_options: StorageOptions = None
) -> dict[Any, Any]:
    """Load the records in a folder's subfolders: all of them, or those among `accepted_keys`."""
    accepted = [accepted_keys] if isinstance(accepted_keys, str) else list(accepted_keys)
    with (
        options(storage_options=storage_options),
        storage_errors(f"read {(folder := location_of(restore_dir))}"),
    ):
        entries = folder.list()
        is_checkpoint = bool(layout.all_ranks(entries)) and not opening.is_joined(folder)
        records: dict[Any, Any] = {}
        taken: set[str] = set()
        if is_checkpoint or not entries or any(layout.is_record(entry.name) for entry in entries):
            try:
                records, taken = opening.read(
                    folder, lambda opened: _load_entries(opened, accepted), prefer=BARE_MAPPING
                )
            except NotFoundError as error:
                if entries or isinstance(error, IncompleteError) or not _is_folder(folder):
                    raise
        if is_checkpoint:
            return records
        for name in sorted(entry.name for entry in entries if entry.is_folder and entry.name[0] != "."):
            if name not in taken and (not accepted or name in accepted):
                records[name] = opening.read(folder / name, rebuild)
        return records


def _is_folder(folder: Location) -> bool:
    return folder.local_path is not None and folder.local_path.is_dir()


def _load_entries(opened: Opened, accepted: list[Any]) -> tuple[dict[Any, Any], set[str]]:
    """The entries of the mappings that were saved in one folder, and the subfolders that they account for."""
    records, source = {}, opened.source
    folder = posixpath.dirname(opened.path)
    paths = [path for path in layout.records_in(folder, source.records.files.listing) if _is_bare(path)]
    taken = set()
    for path in paths or [opened.path]:
        root = source.records[path].root
        only = []
        for key in accepted:
            with suppress(NotFoundError):
                narrowed(root, [selector := Selector((key,), exact=True)], source)
                only.append(selector.parts)
        records.update(rebuild(opened.with_root(path), only=only if accepted else None))
        taken |= {node["record"].partition("/")[0] for node in walk(root) if node["$"] == "record"}
    return records, taken


def _is_bare(path: str) -> bool:
    return posixpath.basename(path).removesuffix(layout.RECORD_SUFFIX).partition("-")[0] == BARE_MAPPING
