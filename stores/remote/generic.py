"""Any fsspec file system, through the methods that they all have."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper

from stores.protocol import Entry, Stat
from stores.remedy import with_remedy
from stores.remote.driver import Address, Driver
from stores.remote.faults import LastingError
from stores.remote.patience import Patience
from stores.remote.threads import layers_of
from stores.remote.traffic import observe

ARCHIVES_ARE_READ_ONLY = (
    "An archive can only be read: save to a folder and pack that, or make one file with `recordable.dumps`."
)

# These offer mkdir, but a file needs no folder there, and making one may create a bucket.
_FLAT = {"memory", "s3", "gs", "gcs", "az", "abfs", "oci", "oss", "cos", "tos", "lakefs", "hf"}


class GenericDriver(Driver):
    def __init__(self, address: Address, patience: Patience) -> None:
        super().__init__(address, patience)
        self._layers = [*layers_of(self.fs)]
        backend = type(self._layers[-1])
        if backend.async_impl:
            observe(self._layers[-1].loop)
        self._is_archive = issubclass(backend, AbstractArchiveFileSystem)
        self._is_arrow = issubclass(backend, ArrowFSWrapper)
        self._has_folders = _FLAT.isdisjoint(_protocols(backend)) and _defines(backend, "mkdir", "makedirs")
        self._renames = self._has_folders and _defines(backend, "mv")  # the inherited mv copies

    def connect(self, address: Address) -> Any:
        return address.open()[0]

    def list(self, folder: str) -> Sequence[Entry]:
        self._forget()
        try:
            found = self.fs.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [
            Entry(posixpath.basename(info["name"].rstrip("/")), _is_folder(info))
            for info in found
            if info["name"].strip("/") != folder.strip("/")  # a file, or a placeholder, lists itself
        ]

    def files_below(self, folder: str) -> Iterator[str]:
        for name, is_folder in self.list(folder):
            if is_folder:
                yield from (f"{name}/{below}" for below in self.files_below(f"{folder}/{name}"))
            else:
                yield name

    def stat(self, path: str) -> Stat:
        info = self._info(path)
        if not info or info["type"] != "file":
            raise FileNotFoundError(path)
        return Stat(int(info["size"]))

    def read(self, path: str, start: int, end: int) -> bytes:
        self._forget()
        try:
            if self._is_arrow:  # Its own method cannot seek from byte 0, and older ones ignore the range.
                return bytes(AbstractFileSystem.cat_file(self.fs, path, start, end))
            return bytes(self.fs.cat_file(path, start=start, end=end))
        except OSError as error:
            # Not all of them raise IsADirectoryError for a folder.
            if isinstance(error, NotADirectoryError) or ((info := self._info(path)) and _is_folder(info)):
                raise FileNotFoundError(path) from None
            raise

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        self._make_room(path)
        try:
            self.stream(path, chunks)
        except BaseException:
            with suppress(Exception):
                self.remove_file(path)
            raise

    def publish(self, path: str, data: bytes) -> None:
        self._check_writable()
        if not self._renames:
            self.fs.pipe_file(path, data)
            return
        draft = path + ".tmp"
        self.fs.pipe_file(draft, data)
        try:
            self.fs.mv(draft, path)
        except FileExistsError:  # an earlier attempt may have worked after all
            self.remove_file(draft)
            if self.fs.cat_file(path) != data:
                raise

    def copy(self, source: str, target: str) -> None:
        self.stat(source)
        self._make_room(target)
        self.fs.cp_file(source, target)

    def delete(self, path: str) -> None:
        if not (info := self._info(path)):
            return
        if _is_folder(info):
            self._remove_if_empty(path)
        else:
            self.remove_file(path)

    def clear_folders(self, folder: str) -> None:
        for entry in self.list(folder):
            if entry.is_folder:
                self.clear_folders(f"{folder}/{entry.name}")
        self._remove_if_empty(folder)

    def make_folder(self, folder: str) -> None:
        self._check_writable()
        if self._has_folders and folder:
            try:
                self.fs.makedirs(folder, exist_ok=True)
            except FileExistsError:  # another thread made one of the parents meanwhile
                self.fs.makedirs(folder, exist_ok=True)

    def check_bucket(self, path: str) -> None:
        """fsspec has no general way to tell a missing bucket from a missing folder."""

    def remove_file(self, path: str) -> None:
        self._check_writable()
        super().remove_file(path)

    def _check_writable(self) -> None:
        if self._is_archive:
            raise with_remedy(LastingError("it is inside an archive"), ARCHIVES_ARE_READ_ONLY)

    def _make_room(self, path: str) -> None:
        self._check_writable()
        if self._has_folders:
            self.make_folder(posixpath.dirname(path))
            if self._info(path):
                self.remove_file(path)  # writing over it would reach every name that is linked to it

    def _remove_if_empty(self, folder: str) -> None:
        # On an object store, rmdir of a top folder removes the bucket.
        if (self._has_folders or "/" in folder) and (info := self._info(folder)) and _is_folder(info):
            with suppress(FileNotFoundError):
                if not self.list(folder):
                    self.fs.rmdir(folder)

    def _info(self, path: str) -> dict[str, Any] | None:
        self._forget()
        try:
            return dict(self.fs.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _forget(self) -> None:
        """Drop cached listings. Not every file system accepts, or survives, `use_listings_cache=False`."""
        for layer in self._layers:
            layer.dircache.clear()


def _is_folder(info: dict[str, Any]) -> bool:
    return info["type"] == "directory" and not info.get("islink")


def _protocols(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        protocol = vars(base).get("protocol", ())
        if isinstance(protocol, str | tuple | list):
            yield from [protocol] if isinstance(protocol, str) else protocol


def _defines(cls: type, *methods: str) -> bool:
    """Whether the class has its own version of one of the methods, be it plain or a coroutine."""
    own = [base for base in cls.__mro__ if base.__module__ not in ("fsspec.spec", "fsspec.asyn")]
    return any(name in vars(base) or f"_{name}" in vars(base) for base in own for name in methods)
