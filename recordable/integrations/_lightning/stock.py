"""What Lightning itself may have written at a checkpoint's path: a file, a link to one, or a folder of shards.

No store turns a file into a folder in one step. So it is first set aside, under a name that `ckpt_path="last"`
finds, and is deleted once the folder is committed. Until then, it stands in for the checkpoint.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from recordable.checkpoint import commit
from recordable.errors import UntrustedError, problem_of, storage_errors
from recordable.format import layout
from recordable.settings import Device, options
from recordable.tools.convert.torch_file import read_torch_file
from stores import Location

_BESIDE_SHARDS = ({"meta.pt", ".metadata"}, {"checkpoint", "latest", "zero_to_fp32.py"})
"""What else is in the folder of a strategy that uses torch.distributed.checkpoint, and in DeepSpeed's."""


def is_file(location: Location) -> bool:
    try:
        location.store.stat(location.path)
    except (FileNotFoundError, PermissionError):  # A policy may allow only the keys below this name.
        return False
    return True


def is_ours(location: Location) -> bool:
    return layout.committed_save(location.list()) is not None


def is_sharded(location: Location) -> bool:
    """Whether it holds a strategy's checkpoint and nothing else, so that it may be deleted whole."""
    return {each.name for each in location.list() if not each.name.endswith(".distcp")} in _BESIDE_SHARDS


def readable(location: Location) -> Location:
    """The location itself, unless a save over it was cut short."""
    if is_ours(location) or is_file(location) or is_sharded(location):
        return location
    return _left_aside(location) or location


def read_file(file: Location, device: Device, weights_only: bool | None) -> dict[str, Any]:
    allow_pickle = None if weights_only is None else not weights_only
    try:
        with options(allow_pickle=allow_pickle), storage_errors(f"read {file}"):
            checkpoint: dict[str, Any] = read_torch_file(file, device)
    except UntrustedError as error:
        remedy = (
            "If you trust its source, pass weights_only=False, or use recordable.options(allow_pickle=True)."
        )
        raise UntrustedError(problem_of(error), file=file, remedy=remedy) from None
    return checkpoint


@contextmanager
def replacing(location: Location) -> Iterator[None]:
    """Make room for the folder that the block commits."""
    aside = _aside(location)
    with storage_errors(f"save {location}"):
        if is_in_the_way := _is_in_the_way(location):
            _delete(aside)
            _move(location, aside)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if is_in_the_way and not location.list():
                _move(aside, location)
        raise
    with storage_errors(f"remove {aside}"):
        if _left_aside(location):
            _delete(aside)


def remove(location: Location) -> None:
    """Delete a checkpoint, whoever wrote it. Of a link, just the link."""
    with storage_errors(f"remove {location}"):
        if aside := _left_aside(location):
            _delete(aside)
        _delete(location)
        commit.remove(location)


def _aside(location: Location) -> Location:
    stem, suffix = posixpath.splitext(location.path)
    return Location(location.store, f"{stem}.being-replaced{suffix}")


def _left_aside(location: Location) -> Location | None:
    if location.parent is None:  # The neighbour of a bucket is someone else's.
        return None
    aside = _aside(location)
    return aside if is_file(aside) or (aside.local_path and os.path.lexists(aside.local_path)) else None


def _is_in_the_way(location: Location) -> bool:
    if (local := location.local_path) is None:
        return is_file(location)
    # To save through the link of `save_last="link"` would overwrite the checkpoint that it names.
    return _links_to_a_checkpoint(local) or is_file(location) or is_sharded(location)


def _links_to_a_checkpoint(link: Path) -> bool:
    """As Lightning's links do: by a relative path with the same suffix, in or below the link's folder."""
    if not link.is_symlink():
        return False
    target = link.readlink()
    return not target.is_absolute() and ".." not in target.parts and target.suffix == link.suffix != ""


def _delete(location: Location) -> None:
    if is_file(location) or ((local := location.local_path) and local.is_symlink()):
        location.store.delete(location.path)
    elif is_sharded(location):
        location.store.delete_tree(location.path)


def _move(source: Location, target: Location) -> None:
    store = source.store
    if source.local_path:
        store.move(source.path, target.path)
        store.sync(posixpath.dirname(source.path))
        return
    if not store.duplicate(source.path, target.path):
        data = source.read_bytes(store.stat(source.path).size)
        store.write(target.path, len(data), [memoryview(data)])
    store.delete(source.path)
