"""What the store needs from one kind of fsspec file system."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import fsspec
from fsspec.asyn import get_loop

from stores.chunks import MIB
from stores.protocol import Entry, Stat
from stores.remote.credentials import find_secrets
from stores.remote.faults import http_status
from stores.remote.jitter import leave_global_generator_alone
from stores.remote.parallel import Budget
from stores.remote.patience import Patience
from stores.remote.traffic import observe

PART_SIZE = 8 * MIB
"""The most that one request carries. The clients hold two or three copies of it meanwhile."""

CONNECTIONS = 16


@dataclass(frozen=True)
class Address:
    """All that a process needs to open a file system of its own."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False, hash=False)

    @cached_property
    def schemes(self) -> list[str]:
        """The URL's scheme, or those of its chain, outermost first."""
        return [*self.url.partition("://")[0].split("::"), *re.findall(r"/.*?::(\w+)://", self.url)]

    @cached_property
    def secrets(self) -> frozenset[str]:
        return find_secrets(self.url, self.options)

    def open(self) -> tuple[Any, str]:
        if any(fsspec.get_filesystem_class(scheme).async_impl for scheme in self.schemes):
            observe(get_loop())  # first, since an archive is read as it is opened
        # url_to_fs changes the options of a chain's links in place.
        options = {key: dict(value) if type(value) is dict else value for key, value in self.options.items()}
        for scheme in {"http", "https"} & {*self.schemes}:
            _lift_total_timeout(options if len(self.schemes) == 1 else options.setdefault(scheme, {}))
        fs, path = fsspec.url_to_fs(self.url, **options)
        return fs, path


class Driver(ABC):
    """Single attempts, each safe to repeat. They fail with whatever the client raises."""

    def __init__(self, address: Address, patience: Patience) -> None:
        self.fs = self.connect(address)
        leave_global_generator_alone()
        self.persist = patience.persist
        self.uploads = Budget(CONNECTIONS * PART_SIZE)

    @staticmethod
    def read_timeout(address: Address) -> float | None:
        """The seconds of silence that the user allows the client, if the options say."""
        return None

    @abstractmethod
    def connect(self, address: Address) -> Any: ...

    @abstractmethod
    def list(self, folder: str) -> Sequence[Entry]: ...

    @abstractmethod
    def files_below(self, folder: str) -> Iterator[str]:
        """The files at any depth, named relative to the folder, placeholders of folders included."""

    @abstractmethod
    def stat(self, path: str) -> Stat: ...

    @abstractmethod
    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None: ...

    @abstractmethod
    def publish(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Copy on the server, or raise `NotImplementedError`."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file or an empty folder, if there is one."""

    @abstractmethod
    def make_folder(self, folder: str) -> None: ...

    @abstractmethod
    def check_bucket(self, path: str) -> None:
        """Raise if it is not just the path that is missing, but its bucket."""

    def cancel_uploads(self, folder: str, is_dead: Callable[[str], bool]) -> None:  # noqa: B027
        """Most services cannot list their unfinished uploads, and drop them in time."""

    def clear_folders(self, folder: str) -> None:  # noqa: B027
        """Remove what remains of a tree once its files are gone, where folders exist."""

    def list_trees(self, folder: str, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        return {}

    def peek(self, path: str) -> bytes:
        """fsspec does not say what becomes of a range that ends past the file."""
        return b""

    def read_up_to(self, path: str, start: int, end: int) -> bytes:
        try:
            return self.read(path, start, end)
        except Exception as error:
            if http_status(error) != 416:  # the range starts past the end
                raise
            return b""

    def read(self, path: str, start: int, end: int) -> bytes:
        data: bytes = self.fs.cat_file(path, start=start, end=end)  # by keyword: s3fs has another order
        return data

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(path)  # rm would read "w[0]" as a pattern

    def stream(self, path: str, chunks: Iterable[memoryview], **options: Any) -> None:
        """Write through one fsspec file, from start to end."""
        with self.uploads.holding(PART_SIZE):
            file = self.fs.open(path, "wb", **options)
            try:
                for chunk in chunks:
                    for at in range(0, len(chunk), MIB):
                        file.write(bytes(chunk[at : at + MIB]))
                file.close()
            except BaseException:
                _abandon(file)
                raise


def _lift_total_timeout(options: dict[str, Any]) -> None:
    """By default aiohttp ends a request after 300 s, even one that makes progress."""
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(sock_connect=30, sock_read=300)
    options["client_kwargs"] = {"timeout": timeout, **(options.get("client_kwargs") or {})}


def _abandon(file: Any) -> None:
    """Closing a buffered file, even by collecting it, would publish the part that it has."""
    if isinstance(file, fsspec.spec.AbstractBufferedFile):
        with suppress(Exception):
            file.discard()
        file.closed = True
    else:
        with suppress(Exception):
            file.close()
