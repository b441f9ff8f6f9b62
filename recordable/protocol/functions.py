"""Load records by the class that their folder names, and save and load mappings of them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from recordable.api.arguments import check_order, is_path
from recordable.api.load import rebuild
from recordable.api.open import IncompleteError, context_for, read, sole_root
from recordable.api.save import save_content
from recordable.check import hooks
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.where import locate
from recordable.codecs.python.custom_save import has_save_and_load
from recordable.engine import nested_calls
from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.engine.encode import BARE_MAPPING, Content
from recordable.errors import MismatchError, NotFoundError, storage_errors
from recordable.format import layout
from recordable.format.nodes import container_base, entries, has_field, walk
from recordable.protocol.base import StorageOptions, load_checked, read_record
from recordable.settings import Where, options, passed_on, resolve
from recordable.tracebacks import short_traceback
from recordable.trust.importer import Importer
from stores import Location

IsWanted: TypeAlias = Callable[[Any], bool]

_BARE_RECORD = re.compile(rf"{BARE_MAPPING}(-\d+)?{re.escape(layout.RECORD_SUFFIX)}")


@short_traceback
def runtime_import(name: str) -> Any:
    """Import a class or function by its dotted name, following the `aliases` of any `options` block.

    Args:
        name: Such as "package.module.Class".

    Returns:
        The class or function.

    Raises:
        RebuildError: Nothing can be imported under this name.
        UntrustedError: This is called inside a `load`, and the name is not trusted.

    Example:
        >>> recordable.runtime_import("torch.nn.Linear") is torch.nn.Linear
        True
    """
    if running := nested_calls.loading.get():
        return running.context.importer.renewed(resolve()).resolve(name)
    importer = Importer(resolve())
    return importer.aliased(name) or importer.import_name(name)


@short_traceback
def runtime_load_recordable(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the Recordable in a folder, whatever its class.

    Args:
        dir: A local path or an fsspec URL.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A new instance of the class that was saved.

    Raises:
        MismatchError: The folder holds something that is not a Recordable.
        NotFoundError: The folder holds no checkpoint.
        CorruptError: A file is missing or damaged.
        UntrustedError: Loading would run code that you have not allowed.

    Example:
        >>> recordable.save(recordable.NoneRecordable(), "exp")
        >>> recordable.runtime_load_recordable("exp")
        NoneRecordable()
    """
    with options(storage_options=storage_options):
        return load_checked(dir, has_save_and_load, "Recordable")


@short_traceback
def runtime_load_recordable_module(dir: Where, *, storage_options: StorageOptions = None) -> Any:
    """Load the `nn.Module` in a folder, whatever its class.

    Args:
        dir: A local path or an fsspec URL.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A new module of the class that was saved.

    Raises:
        MismatchError: The folder holds something that is not a module.
        NotFoundError: The folder holds no checkpoint.
        CorruptError: A file is missing or damaged.
        UntrustedError: Loading would run code that you have not allowed.

    Example:
        >>> recordable.save(torch.nn.Linear(4, 2), "exp")
        >>> recordable.runtime_load_recordable_module("exp")
        Linear(in_features=4, out_features=2, bias=True)
    """
    from torch import nn

    with options(storage_options=storage_options):
        return load_checked(dir, lambda cls: issubclass(cls, nn.Module), "torch.nn.Module")


@short_traceback
def save_recordable_mapping(
    output_dir: Where, records: Mapping[Any, Any], *, storage_options: StorageOptions = None
) -> bool:
    """Save each record in a subfolder named after its key, all in one commit.

    Args:
        output_dir: A local path or an fsspec URL.
        records: The objects to save, by key.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        True. A failure raises.

    Raises:
        UnsupportedError: A value cannot be stored.
        MismatchError: The folder holds another kind of checkpoint.
        StorageError: The disk or the service failed.

    Example:
        >>> recordable.save_recordable_mapping("exp", {"encoder": torch.nn.Linear(4, 2)})
        True
        >>> recordable.load("exp/encoder")
        Linear(in_features=4, out_features=2, bias=True)
    """
    check_order("save_recordable_mapping(output_dir, records)", records, output_dir, is_path)
    save_content(Content(records, bare_name=BARE_MAPPING), output_dir, storage_options=storage_options)
    return True


@short_traceback
def runtime_load_recordable_mapping(
    restore_dir: Where, accepted_keys: Iterable[Any] = (), *, storage_options: StorageOptions = None
) -> dict[Any, Any]:
    """Load the records in a folder's subfolders, whether they were saved together or one by one.

    Args:
        restore_dir: A local path or an fsspec URL.
        accepted_keys: Load just the records with these keys. If it is empty, load all.
        storage_options: Passed to the fsspec file system of a URL.

    Returns:
        A dict of new objects, by key.

    Raises:
        MismatchError: The folder holds a checkpoint that is not a mapping.
        NotFoundError: There is no such folder.
        CorruptError: A file is missing or damaged.
        UntrustedError: Loading would run code that you have not allowed.

    Example:
        >>> recordable.save_recordable_mapping("exp", {"encoder": torch.nn.ReLU(), "head": torch.nn.Tanh()})
        True
        >>> recordable.runtime_load_recordable_mapping("exp", ["head"])
        {'head': Tanh()}
    """
    accepted = [accepted_keys] if isinstance(accepted_keys, str) else list(accepted_keys)

    def is_wanted(key: Any) -> bool:
        return not accepted or key in accepted

    def use(checkpoint: Checkpoint) -> dict[Any, Any]:
        return _records_at(context_for(checkpoint, chosen), is_wanted)

    with passed_on(resolve(storage_options=storage_options)) as chosen:
        folder = locate(restore_dir, chosen.storage_options)
        if _holds_separate_saves(folder):
            return {
                name: read_record(folder / name, rebuild) for name in filter(is_wanted, _subfolders(folder))
            }
        return read(folder, use, unchecked=chosen.mmap, any_folder=True)


def _holds_separate_saves(folder: Location) -> bool:
    """Whether it is an ordinary folder, which no one save wrote, with a save or an older folder for each key."""
    try:
        return read(folder, lambda _: False, any_folder=True)
    except IncompleteError:
        raise
    except NotFoundError:
        if _subfolders(folder) or (folder.local_path and folder.local_path.is_dir()):
            return True
        raise


def _subfolders(folder: Location) -> list[str]:
    with storage_errors(f"read {folder}"):
        listing = {*folder.list(), *hooks.written_in(folder)}
    return sorted(entry.name for entry in listing if entry.is_folder and entry.name[0] != ".")


def _records_at(context: LoadContext, is_wanted: IsWanted) -> dict[Any, Any]:
    """A user's `save` may write several mappings into one folder, and single records beside them."""
    here = context.checkpoint
    mappings = [here.choose(path) for path in _mappings_at(here)]
    records = {
        key: value
        for mapping in mappings
        for key, value in _entries(context.nested(mapping, context.options), is_wanted)
    }
    if not here.is_top:
        links = (node for mapping in mappings for node in walk(mapping.root) if node.tag == "record")
        taken = {link["record"].partition("/")[0] for link in links}
        for name in here.subfolders():
            is_stray = name.startswith(".") and not (here / name).records_here()
            if is_wanted(name) and name not in taken and not is_stray:
                records[name] = rebuild(sole_root(context.nested(here / name, context.options)))
    return records


def _mappings_at(here: Checkpoint) -> list[str]:
    """The records that describe this folder's subfolders, in the order in which they were saved."""
    if here.is_top:
        return here.records_here()
    bare = [path for path in here.records_here() if _BARE_RECORD.fullmatch(posixpath.basename(path))]
    around = f"{here.within}/{layout.RECORD}"  # A mapping keeps its entries in its own class folder.
    return [around] * (around in here.records) + sorted(bare, key=lambda path: (len(path), path))


def _entries(context: LoadContext, is_wanted: IsWanted) -> list[tuple[Any, Any]]:
    """The mapping itself is not built: its constructor may need entries that are not wanted."""
    mapping, root = context.checkpoint, context.checkpoint.root
    if container_base(root) != "dict" and not has_field(root, "modules"):
        file = mapping.files.describe(mapping.root_path)
        raise MismatchError(f"{file} holds no mapping.", file=file, remedy="Use `recordable.load`.")
    pairs = entries(root["modules"] if has_field(root, "modules") else root)
    decoder = TreeDecoder(context, device=context.options.device, mapped=context.options.mmap)
    keys = decoder.load([key for key, _ in pairs])
    wanted = {key: node for key, (_, node) in zip(keys, pairs, strict=True) if is_wanted(key)}
    values = decoder.load(list(wanted.values()))
    if len(wanted) == len(pairs):
        mapping.check_the_rest()
    return list(zip(wanted, values, strict=True))
