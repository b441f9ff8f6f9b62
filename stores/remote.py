"""The store for fsspec file systems."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import fsspec

from stores.chunks import MIB, byte_views, exactly
from stores.location import Location
from stores.protocol import Entry, Stat


def locate_url(url: str, options: Mapping[str, Any]) -> Location:
    fs, path = fsspec.url_to_fs(url, **options)
    return Location(RemoteStore(url.partition("://")[0], fs), path)


class RemoteStore:
    threads = 8
    read_size = 8 * MIB

    def __init__(self, scheme: str, fs: Any) -> None:
        self._scheme, self._fs = scheme, fs

    def describe(self, path: str) -> str:
        return f"{self._scheme}://{path.lstrip('/')}"

    def local_path(self, path: str) -> Path | None:
        return None

    def list(self, folder: str) -> Sequence[Entry]:
        with suppress(FileNotFoundError):
            found = [info for info in self._fs.ls(folder, detail=True) if info["name"] != folder]
            return sorted(Entry(posixpath.basename(i["name"]), i["type"] == "directory") for i in found)
        return []

    def stat(self, path: str) -> Stat:
        info = self._fs.info(path)
        if info["type"] != "file":
            raise FileNotFoundError(path)
        return Stat(info["size"])

    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        for view in byte_views(buffers):
            data = self._fs.cat_file(path, start=offset, end=offset + len(view))
            if len(data) < len(view):
                raise EOFError(path)
            view[:] = data
            offset += len(view)

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        self.publish(path, b"".join(map(bytes, exactly(size, chunks))))

    def publish(self, path: str, data: bytes) -> None:
        self._fs.pipe_file(path, data)

    def duplicate(self, source: str, target: str) -> bool:
        self._fs.cp_file(source, target)
        return True

    def delete(self, path: str) -> None:
        if self._fs.isfile(path):
            self._fs.rm_file(path)

    def delete_tree(self, folder: str) -> None:
        for name, is_folder in self.list(folder):
            (self.delete_tree if is_folder else self.delete)(f"{folder}/{name}")

    def make_folder(self, folder: str) -> None:
        pass

    def sync(self, folder: str) -> None:
        pass

    def lock(self, folder: str) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def move(self, source: str, target: str) -> None:
        raise OSError("this store cannot move")
