"""Where an export may go, and how it gets there whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from recordable.api.open import find
from recordable.checkpoint.plan import CHUNK, File, HashedChunks
from recordable.errors import MismatchError, NotFoundError
from recordable.format import layout
from recordable.progress import progress
from recordable.tools.export.names import ADAPTER_CONFIG, CONFIG, OF_A_MODEL, OF_A_PROCESSOR, OF_A_TOKENIZER
from stores import Location
from stores.pages import aligned_buffer
from stores.system import native

_DRAFT = "unfinished-export-"


def is_folder(location: Location) -> bool:
    return bool(location.list() or (location.local_path and location.local_path.is_dir()))


def is_file(location: Location) -> bool:
    try:
        location.store.stat(location.path)
    except FileNotFoundError:
        return False
    return True


def check_is_usable(target: Location, as_folder: bool, replace: bool) -> None:
    if as_folder and is_file(target):
        raise MismatchError(f"{target} is a file, not a folder.", file=target, remedy="Use another name.")
    entries = [entry for entry in target.list() if not entry.name.startswith(_DRAFT)]
    if not (entries or is_file(target)):
        return
    if layout.all_saves(entries) or layout.step_numbers(entries):
        raise MismatchError(f"{target} holds a checkpoint.", file=target, remedy="Use another folder.")
    with suppress(NotFoundError):
        find(target)
        raise MismatchError(f"{target} is part of a checkpoint.", file=target, remedy="Use another name.")
    if not replace:
        problem = f"{target} is a folder that is not empty." if entries else f"{target} exists."
        raise MismatchError(problem, file=target, remedy="Use another name, or pass `replace=True`.")


def write_file(file: File, target: Location) -> None:
    """An object in a bucket appears only once its upload is complete, so a new one needs no draft."""
    with progress("Exporting", file.size) as advance:
        if not (target.local_path or is_file(target)):
            _write(file, target, advance)
            return
        draft = Location(target.store, f"{target.path}.{secrets.token_hex(4)}.tmp")
        try:
            _write(file, draft, advance)
            _promote(file, draft, target)
        finally:
            draft.store.delete(draft.path)


def write_folder(files: Sequence[File], folder: Location) -> None:
    """What the folder holds is touched only once all the files are written, and so checked."""
    store, is_new = folder.store, not is_folder(folder)
    files = sorted(files, key=lambda file: _is_config(file.path))
    draft = folder / f"{_DRAFT}{secrets.token_hex(4)}"
    store.make_folder(folder.path)
    try:
        with store.lock(folder.path), progress("Exporting", sum(file.size for file in files)) as advance:
            outdated = _outdated(folder, {file.path for file in files})
            for name, _ in folder.list():
                if name.startswith(_DRAFT):  # Of an export that was killed.
                    store.delete_tree((folder / name).path)
            for file in files:
                _write(file, draft / file.path, advance)
            for name in outdated:
                store.delete((folder / name).path)
            for file in files:
                _promote(file, draft / file.path, folder / file.path)
    finally:
        with suppress(OSError):
            store.delete_tree(draft.path)
            if is_new:
                store.delete(folder.path)  # Only if it is empty.


def _outdated(folder: Location, names: Collection[str]) -> list[str]:
    """The files of an earlier export that `from_pretrained` would mix with the new ones, its config first."""
    held = [name for name, is_subfolder in folder.walk() if not is_subfolder]
    other, kind = (ADAPTER_CONFIG, "an adapter") if CONFIG in names else (CONFIG, "a whole model")
    if other in held and other not in names:
        raise MismatchError(
            f"{folder} holds {kind}, and this export is not one.",
            file=folder,
            remedy="Use another folder.",
        )
    patterns = [
        each for each in (OF_A_MODEL, OF_A_PROCESSOR, OF_A_TOKENIZER) if any(map(each.fullmatch, names))
    ]
    outdated = [name for name in held if name in names or any(each.fullmatch(name) for each in patterns)]
    return sorted(outdated, key=_is_config, reverse=True)


def _is_config(path: str) -> bool:
    """By these files `from_pretrained` knows a folder, so they are the first to go and the last to come."""
    return os.path.basename(path) in (CONFIG, ADAPTER_CONFIG)


def _write(file: File, place: Location, advance: Callable[[int], None] = lambda _: None) -> None:
    chunks = HashedChunks(file, aligned_buffer(CHUNK), lambda _file, _offset, block: advance(len(block)))
    place.store.write(place.path, file.size, chunks)


def _promote(file: File, draft: Location, place: Location) -> None:
    store, parent = place.store, os.path.dirname(place.path)
    if place.local_path:
        store.make_folder(parent)
        os.replace(native(draft.path), native(place.path))
        store.sync(parent)
    elif not store.duplicate(draft.path, place.path):
        _write(file, place)
