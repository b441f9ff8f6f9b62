"""The store for local disks.

Every change is a plain `os` call on a whole path, so that a test can watch them and model a power cut.
"""

from __future__ import annotations

import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from stores import system
from stores.chunks import MIB, byte_views, exactly
from stores.pages import read_ahead_in_huge_pages
from stores.protocol import Entry, Stat
from stores.remedy import with_remedy
from stores.system import native

_NO_FILE_THERE = {errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO}
_NO_RENAME = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV}


@dataclass(unsafe_hash=True)
class LocalStore:
    threads: int = 4
    read_size: int = 2 * MIB  # one huge page, which is then hashed from the processor's cache

    def describe(self, path: str) -> str:
        return str(Path(path))

    def local_path(self, path: str) -> Path | None:
        return Path(path)

    def list(self, folder: str) -> Sequence[Entry]:
        try:
            with _missing_as_not_found(folder), os.scandir(native(folder)) as entries:
                return sorted(Entry(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
        except FileNotFoundError:
            return []

    def list_trees(self, folder: str, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        return {}

    def peek(self, path: str) -> bytes:
        return b""

    def stat(self, path: str) -> Stat:
        with _missing_as_not_found(path):
            return Stat(_regular(os.stat(native(path)), path).st_size)

    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        views = [*byte_views(buffers)]
        with _missing_as_not_found(path):
            fd = system.open_to_read(path)
        try:
            size = _regular(os.fstat(fd), path).st_size
            end = offset + sum(map(len, views))
            read_ahead_in_huge_pages(fd, offset, end - offset)
            if views and (end > size or not system.read_into(fd, offset, views)):
                raise EOFError(f"{path} ends before byte {end}")
        finally:
            os.close(fd)

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        os.makedirs(native(os.path.dirname(path)), exist_ok=True)
        _write_file(path, size, chunks)

    def publish(self, path: str, data: bytes) -> None:
        draft = path + ".tmp"
        _write_file(draft, len(data), [memoryview(data)])
        with _removed_on_failure(draft):
            _replace(draft, path)
        self.sync(os.path.dirname(path))

    def duplicate(self, source: str, target: str) -> bool:
        self.stat(source)
        if source == target:
            return True
        os.makedirs(native(os.path.dirname(target)), exist_ok=True)
        with suppress(FileNotFoundError):
            os.unlink(native(target))
        try:
            os.link(os.path.realpath(native(source)), native(target))
        except FileNotFoundError:
            raise
        except OSError:  # another device, too many links, or no links at all; a write reports the rest
            return False
        return True

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), _missing_as_not_found(path):
            if not stat.S_ISDIR(os.lstat(native(path)).st_mode):
                os.unlink(native(path))
                return
            try:
                os.rmdir(native(path))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def delete_file(self, path: str) -> None:
        self.delete(path)

    def delete_tree(self, folder: str, files: Sequence[str] | None = None) -> None:
        if os.path.islink(native(folder)):
            self.delete(folder)
        elif os.path.isdir(native(folder)):
            for name, is_folder in self.list(folder):
                (self.delete_tree if is_folder else self.delete)(f"{folder}/{name}")
            self.delete(folder)

    def cancel_uploads(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        """An unfinished file is an ordinary one here."""

    def make_folder(self, folder: str) -> None:
        made = self._make_folders(folder)
        if made and system.is_shared_mount(folder) and not _can_rename_in(folder):
            for each in reversed(made):
                with suppress(OSError):
                    self.delete(each)
            raise _no_rename(folder)

    def sync(self, folder: str) -> None:
        system.flush_folder(folder)

    def lock(self, folder: str) -> AbstractContextManager[bool]:
        return system.lock_folder(folder)

    def move(self, source: str, target: str) -> None:
        os.rename(native(source), native(target))

    def _make_folders(self, folder: str) -> Sequence[str]:
        """Return those that were missing, outermost first."""
        parent = os.path.dirname(folder)
        if os.path.isdir(native(folder)) or parent == folder:
            return []
        above = [] if os.path.exists(native(parent)) else self._make_folders(parent)
        try:
            os.mkdir(native(folder))
        except FileExistsError:
            if not os.path.isdir(native(folder)):
                raise
        self.sync(parent)
        return [*above, folder]


def _can_rename_in(folder: str) -> bool:
    """Found out with an empty file, since `publish` would tell only after everything was written."""
    probe = f"{folder}/rename-{secrets.token_hex(4)}"
    try:
        os.close(system.create(f"{probe}.tmp"))
        _replace(f"{probe}.tmp", probe)
    except OSError as error:
        return error.errno != errno.ENOTSUP  # a write reports the rest
    finally:
        for path in (f"{probe}.tmp", probe):
            with suppress(OSError):
                os.unlink(native(path))
    return True


def _replace(draft: str, path: str) -> None:
    try:
        os.replace(native(draft), native(path))
    except OSError as error:
        if error.errno in _NO_RENAME:
            raise _no_rename(os.path.dirname(path)) from None
        raise


def _no_rename(folder: str) -> OSError:
    return with_remedy(
        OSError(errno.ENOTSUP, f"the file system of {folder} cannot rename files, which a safe save needs"),
        "If it is a mounted bucket, use the bucket's URL instead, such as s3://bucket/folder.",
    )


def _write_file(path: str, size: int, chunks: Iterable[memoryview]) -> None:
    try:
        fd = system.create(path)
    except FileExistsError:
        os.unlink(native(path))  # truncating would reach every name that is linked to it
        fd = system.create(path)
    with _removed_on_failure(path):
        try:
            system.write_all(fd, path, size, exactly(size, chunks))
            system.flush(fd)
        finally:
            os.close(fd)


def _regular(status: os.stat_result, path: str) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "Not a regular file", path)
    return status


@contextmanager
def _missing_as_not_found(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_FILE_THERE:
            raise FileNotFoundError(errno.ENOENT, error.strerror, path) from None
        raise


@contextmanager
def _removed_on_failure(path: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        with suppress(OSError):
            os.unlink(native(path))
        raise
