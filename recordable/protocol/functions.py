"""Load records by the class that their folder names, and save and load mappings of them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from recordable import settings
from recordable.api import opening
from recordable.api.loading import rebuild
from recordable.api.opening import Opened, Site
from recordable.api.saving import BARE_MAPPING, Content, save_content
from recordable.checkpoint import layout
from recordable.checkpoint.access import location_of, storage_errors
from recordable.checkpoint.reader import IncompleteError
from recordable.checkpoint.records import tag_of, walk
from recordable.codecs.python.own import has_save_and_load
from recordable.engine import joining
from recordable.engine.decoder import Decoder
from recordable.engine.drafts import is_mapping
from recordable.errors import MismatchError, NotFoundError
from recordable.protocol.base import load_checked
from recordable.settings import Where, options
from recordable.trust.importer import Importer
from stores import Location

StorageOptions: TypeAlias = Mapping[str, Any] | None
IsWanted: TypeAlias = Callable[[Any], bool]

_BARE_RECORD = re.compile(rf"{BARE_MAPPING}(-\d+)?{re.escape(layout.RECORD_SUFFIX)}")


def runtime_import(name: str) -> Any:
    """The class or function of a dotted name. Inside a `load`, the name is subject to the trust rules."""
    if running := joining.loading.get():
        return opening.source_within(running).importer.resolve(name)
    importer = Importer()
    return importer.aliased(name) or importer.import_name(name)


def runtime_load_recordable(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the Recordable in a folder, whatever its class."""
    with options(storage_options=storage_options):
        return load_checked(dir, has_save_and_load, "Recordable")


def runtime_load_recordable_module(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the `nn.Module` in a folder, whatever its class."""
    from torch import nn

    with options(storage_options=storage_options):
        return load_checked(dir, lambda cls: issubclass(cls, nn.Module), "torch.nn.Module")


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

    def is_wanted(key: Any) -> bool:
        return not accepted or key in accepted

    with options(storage_options=storage_options):
        folder, mapped = location_of(restore_dir), settings.current().mmap
        if _holds_separate_saves(folder):
            names = filter(is_wanted, _subfolders(folder))
            return {name: opening.read(folder / name, rebuild, unchecked=mapped) for name in names}
        return opening.visit(folder, lambda site: _records_at(site, is_wanted), unchecked=mapped)


def _holds_separate_saves(folder: Location) -> bool:
    """Whether it is an ordinary folder, which no one save wrote, with a save or an older folder for each key."""
    try:
        return opening.visit(folder, lambda _: False)
    except IncompleteError:
        raise
    except NotFoundError:
        if _subfolders(folder) or (folder.local_path and folder.local_path.is_dir()):
            return True
        raise


def _subfolders(folder: Location) -> list[str]:
    with storage_errors(f"read {folder}"):
        return sorted(entry.name for entry in folder.list() if entry.is_folder and entry.name[0] != ".")


def _records_at(site: Site, is_wanted: IsWanted) -> dict[Any, Any]:
    """A user's `save` may write several mappings into one folder, and single records beside them."""
    mappings = [site.open_record(path) for path in _mappings_at(site)]
    records = {key: value for mapping in mappings for key, value in _entries(mapping, is_wanted)}
    if not site.is_checkpoint:
        links = (node for mapping in mappings for node in walk(mapping.root) if node["$"] == "record")
        taken = {link["record"].partition("/")[0] for link in links}
        for name in site.subfolders():
            is_stray = name.startswith(".") and not (site / name).records()
            if is_wanted(name) and name not in taken and not is_stray:
                opened = (site / name).open()
                with site.source.parsing(opened.path):
                    records[name] = rebuild(opened)
    return records


def _mappings_at(site: Site) -> list[str]:
    """The records that describe this folder's subfolders, in the order in which they were saved."""
    if site.is_checkpoint:
        return site.records()
    bare = [path for path in site.records() if _BARE_RECORD.fullmatch(posixpath.basename(path))]
    around = f"{site.path}/{layout.RECORD}"  # A mapping keeps its entries in its own class folder.
    return [around] * (around in site.source.records.files.listing) + sorted(
        bare, key=lambda path: (len(path), path)
    )


def _entries(mapping: Opened, is_wanted: IsWanted) -> list[tuple[Any, Any]]:
    """The mapping itself is not built: its constructor may need entries that are not wanted."""
    source, root, chosen = mapping.source, mapping.root, settings.current()
    with source.parsing(mapping.path):
        if not (is_mapping(root) or (tag_of(root) and "modules" in root)):
            raise MismatchError(
                f"{source.records.files.describe(mapping.path)} holds no mapping. Use `recordable.load`."
            )
        pairs = source.records.children(
            root.get("items", root.get("modules", root)) if tag_of(root) else root
        )
        decoder = Decoder(source, device=chosen.device, mapped=chosen.mmap)
        keys = decoder.load([key for key, _ in pairs])
        wanted = {key: node for key, (_, node) in zip(keys, pairs, strict=True) if is_wanted(key)}
        values = decoder.load(list(wanted.values()))
        if len(wanted) == len(pairs):
            mapping.check_the_rest()
    return list(zip(wanted, values, strict=True))
