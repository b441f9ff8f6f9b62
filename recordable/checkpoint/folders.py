"""Real local folders, for the `save` and `load` methods that users write, and for libraries that read files."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from recordable.checkpoint.files import Files, check_is_inside
from recordable.checkpoint.plan import File, LocalFile
from recordable.errors import UnsupportedError
from recordable.format import layout
from recordable.format.manifest import BLOCK, FileInfo
from stores import Entry, Location
from stores.pages import aligned_buffer

_BATCH = 64 * BLOCK
downloads: set[Path] = set()
"""The folders that `lasting_folder` has made."""


def collect(folder: Path, prefix: str) -> tuple[list[File], list[str]]:
    """The files below `folder` as part of a plan, and its empty folders. Links count as what they lead to."""
    files, empty_folders = [], []
    for parent, subfolders, names in os.walk(folder, followlinks=True, onerror=_raise):
        here = Path(prefix, Path(parent).relative_to(folder)).as_posix()
        if not subfolders and not names:
            empty_folders.append(here)
        for name in sorted(names):
            path = Path(parent, name)
            if not path.is_file():
                path.lstat()  # If a later save has cleared it, that is no fault of the user's.
                raise UnsupportedError(
                    f"{here}/{name} is neither a file nor a link to one.",
                    file=f"{here}/{name}",
                    remedy="Do not write it.",
                )
            status = path.stat()
            is_shared = status.st_nlink > 1 or not path.resolve().is_relative_to(folder.resolve())
            files.append(File(f"{here}/{name}", [LocalFile(path, status.st_size)], status.st_size, is_shared))
    for stored in (*empty_folders, *(file.path for file in files)):
        if not layout.is_safe_path(stored):
            raise UnsupportedError(
                f"{stored!r} is not a name that other systems can hold.", file=stored, remedy="Rename it."
            )
    return files, empty_folders


def _raise(error: OSError) -> None:
    raise error


def unverified(folder: Location) -> Files:
    """Whatever lies in a folder, with no checksums to hold it against."""
    entries = list(folder.walk())
    names = [entry.name for entry in entries if not entry.is_folder and layout.is_safe_path(entry.name)]
    listing = {}
    for name in names:
        try:
            listing[name] = FileInfo(folder.store.stat((folder / name).path).size, None)
        except FileNotFoundError:  # A link to a folder, or to nothing.
            continue
    occupied = layout.folders_above(entry.name for entry in entries)
    empty = {entry.name for entry in entries if entry.is_folder} - occupied
    return Files(folder.store, [folder.path], listing, sorted(filter(layout.is_safe_path, empty)))


def local_folder(files: Files, folder: str, name: str) -> Path:
    """A checked local folder called `name` that holds just the files below `folder`.

    That is the folder itself if it fits, and otherwise a copy that lasts until the process exits.
    """
    prefix = f"{folder}/"
    paths = [path for path in files.listing if path.startswith(prefix)]
    empty = [path for path in files.empty_folders if path.startswith(prefix)]
    expected = {path.removeprefix(prefix) for path in (*paths, *empty)}
    expected |= layout.folders_above(expected)
    files.find_all(paths)
    for root in files.roots:
        local = files.store.local_path(f"{root}/{folder}")
        if (
            local is not None
            and local.name == name
            and all(files.find(path).path == f"{root}/{path}" for path in paths)
            and _holds_just(local, expected)
        ):
            check_is_inside(files.store, f"{root}/{folder}", files.roots[-1])
            files.lend(path for path in paths if files.listing[path].checksums)
            return local

    copy = lasting_folder() / name
    try:
        copy.mkdir()
        for each in layout.folders_above(expected) | {path.removeprefix(prefix) for path in empty}:
            (copy / each).mkdir(parents=True, exist_ok=True)
        download(files, {path: copy / path.removeprefix(prefix) for path in paths})
    except BaseException:
        shutil.rmtree(copy.parent, ignore_errors=True)
        raise
    return copy


def _holds_just(folder: Path, expected: set[str]) -> bool:
    """A link never counts: one in place of an empty folder would show the user's `load` what it leads to."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return folder.is_dir() and found.keys() == expected and not any(map(Path.is_symlink, found.values()))


def safe_from_pruning(folder: Path) -> Path:
    """The same files for as long as this process lasts, if they lie in a step that its run may delete."""
    if not layout.step_numbers(Entry(name, True) for name in folder.parts):
        return folder
    kept = lasting_folder() / folder.name
    try:
        kept.mkdir()
        for file in folder.iterdir():
            try:
                os.link(file, kept / file.name)
            except OSError:  # Another file system, or one without links.
                shutil.copyfile(file, kept / file.name)
    except BaseException:
        shutil.rmtree(kept.parent, ignore_errors=True)
        raise
    return kept


def lasting_folder() -> Path:
    """A new folder that is removed when this process, and not a forked child, exits."""
    folder, owner = tempfile.mkdtemp(prefix="recordable-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    downloads.add(resolved := Path(folder).resolve())
    return resolved


def download(files: Files, targets: dict[str, Path]) -> None:
    """Fetch a buffer's worth at a time, so that both many small files and one large one go in parallel."""
    buffer, used = aligned_buffer(_BATCH), 0
    batch: dict[str, list[tuple[int, memoryview]]] = {}

    def flush() -> None:
        files.read(batch)
        for path, ((_, memory),) in batch.items():
            with targets[path].open("ab") as file:
                file.write(memory)
        batch.clear()

    for path in targets:
        size = files.size(path)
        for offset in range(0, max(size, 1), _BATCH):
            count = min(_BATCH, size - offset)
            if used + count > _BATCH:
                flush()
                used = 0
            batch[path] = [(offset, buffer[used : used + count])]
            used += count
    flush()
