"""What follows a commit: delete the earlier saves, and move the new files up beside their manifest.

The user's own files may lie there too. So files outside a `save-*` folder are deleted only by name,
and the manifest that names them is *retired* rather than deleted until they are gone.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress

from recordable.checkpoint.overlap import both
from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, UnsupportedError
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import Manifest
from stores import Entry, Location


def delete_below(folder: Location, entries: Sequence[Entry], keep: SaveId, locked: bool) -> None:
    """Delete the listed saves with ids below `keep`: all their manifests first, then their files.

    Also cancel the uploads of such saves, listed or not.
    """

    def is_dead(path: str) -> bool:
        return any(save_id < keep for save_id in layout.all_saves([Entry(path.partition("/")[0], True)]))

    both(
        folder,
        lambda: _delete_listed(folder, entries, keep, locked),
        lambda: folder.store.cancel_uploads(folder.path, is_dead),
    )


def move_up(source: Location, target: Location) -> list[Location]:
    """Return the user's files whose names collide with checkpoint files.

    What they block stays where it is, and readers look there first.
    """
    taken = {entry.name.casefold(): entry for entry in target.list()}
    collisions = []
    for entry in source.list():
        other = taken.get(entry.name.casefold())
        if other is None:
            source.store.move((source / entry.name).path, (target / entry.name).path)
        elif other == entry and entry.is_folder:
            collisions += move_up(source / entry.name, target / entry.name)
        else:
            collisions.append(target / other.name)
    source.store.sync(target.path)
    source.store.delete(source.path)
    return collisions


def _delete_listed(folder: Location, entries: Sequence[Entry], keep: SaveId, locked: bool) -> None:
    store, names = folder.store, {entry.name for entry in entries}
    lower = [save_id for save_id in layout.all_saves(entries) if save_id < keep]
    if not lower:
        return
    may_have_moved_up = not all(map(layout.belongs_to_a_save, names))

    def delete_manifests() -> None:
        for save_id in (each for each in lower if each.manifest in names):
            manifest = folder / save_id.manifest
            if may_have_moved_up:
                _retire(manifest, folder / save_id.retired, locked and save_id.retired not in names)
            store.delete_file(manifest.path)
        store.sync(folder.path)

    stagings = [save_id.staging for save_id in lower]
    _, staged = both(folder, delete_manifests, lambda: store.list_trees(folder.path, stagings))
    for save_id in lower:
        if save_id.retired in names or (may_have_moved_up and save_id.manifest in names):
            _delete_moved_up(folder, save_id)
        store.delete_tree((folder / save_id.staging).path, staged.get(save_id.staging))
        for name in {save_id.draft, f"{save_id.retired}.tmp"} & names:
            store.delete((folder / name).path)
    store.sync(folder.path)


def _retire(manifest: Location, retired: Location, can_move: bool) -> None:
    store = manifest.store
    with suppress(FileNotFoundError):
        if can_move:
            store.move(manifest.path, retired.path)
        else:
            store.publish(retired.path, bytes(manifest.read_bytes(store.stat(manifest.path).size)))


def _delete_moved_up(folder: Location, save_id: SaveId) -> None:
    """A file that is still staged was never moved up, so whatever has its name there is the user's."""
    store, retired = folder.store, folder / save_id.retired
    staged = {entry.name for entry in (folder / save_id.staging).walk()}
    with suppress(FileNotFoundError, CorruptError, UnsupportedError):
        manifest = Manifest.read(retired)
        files = manifest.files.keys() - staged
        folders = layout.folders_above([*manifest.files, *manifest.empty_folders]) | {*manifest.empty_folders}
        found = set(_entries_within(folder, folders))
        paths = [(folder / name).path for name, is_folder in found if name in files and not is_folder]
        in_parallel(store.delete, paths, store.threads)
        # Once the list is gone, a file that a power cut brought back would pass for the user's.
        for name in sorted((name for name in folders if Entry(name, True) in found), reverse=True):
            store.sync((folder / name).path)
            store.delete((folder / name).path)
        store.sync(folder.path)
    store.delete(retired.path)
    store.sync(folder.path)


def _entries_within(folder: Location, subfolders: Set[str]) -> Iterator[Entry]:
    """What lies in a folder and in some of its subfolders. A link is no folder, so none is followed."""
    prefixes = [""]
    for prefix in prefixes:
        for name, is_folder in (folder / prefix.rstrip("/")).list():
            yield Entry(prefix + name, is_folder)
            if is_folder and prefix + name in subfolders:
                prefixes.append(f"{prefix}{name}/")
