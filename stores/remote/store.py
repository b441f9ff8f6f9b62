"""The `Store` protocol on top of a driver: retries, plain errors and one client for each process."""

from __future__ import annotations

import errno
import functools
import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from stores.chunks import byte_views, exactly, scatter, spans
from stores.protocol import Entry, Stat
from stores.remedy import with_remedy
from stores.remote.credentials import redact_url
from stores.remote.driver import CONNECTIONS, PART_SIZE, Address, Driver
from stores.remote.faults import LastingError, SourceError, http_status, is_passing, with_plain_errors
from stores.remote.parallel import Budget, run_all
from stores.remote.patience import Patience
from stores.remote.threads import is_thread_safe, lock_of

Item = TypeVar("Item")
Result = TypeVar("Result")

REFUSALS, COPY_PAUSE = 3, 3600.0
"""After so many refused copies in a row, none is tried for so many seconds. A run outlasts a wrong policy."""


@dataclass
class _Client:
    """What cannot cross a fork: connections, event loops, and locks that other threads may hold."""

    driver: Driver | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)
    downloads: Budget = field(default_factory=lambda: Budget(CONNECTIONS * PART_SIZE))


class RemoteStore:
    def __init__(self, address: Address, driver: type[Driver], prefix: str) -> None:
        self._address, self._connect, self._prefix = address, driver, prefix
        self._serial = not is_thread_safe(address)
        self._patience = Patience(driver.read_timeout(address))
        self._refusals, self._refused_at = 0, 0.0
        self._clients: dict[int, _Client] = {}  # a child keeps its parent's, so as not to close it
        self.threads = 1 if self._serial else CONNECTIONS
        self.read_size = PART_SIZE

    def __repr__(self) -> str:
        return f"RemoteStore({self._prefix!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStore) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._prefix)

    def describe(self, path: str) -> str:
        return redact_url(path) if "://" in path else self._prefix + path.lstrip("/")

    def local_path(self, path: str) -> Path | None:
        return None

    def list(self, folder: str) -> Sequence[Entry]:
        return sorted(set(self._run("list", folder, lambda driver: driver.list(folder))))

    def list_trees(self, folder: str, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        return self._run("list", folder, lambda driver: driver.list_trees(folder, names)) if names else {}

    def stat(self, path: str) -> Stat:
        return self._run("read", path, lambda driver: driver.stat(path))

    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        def fill(span: tuple[int, Sequence[memoryview]]) -> None:
            start, views = offset + span[0], span[1]
            end = start + sum(map(len, views))
            scatter(self._run("read", path, lambda driver: _read_range(driver, path, start, end)), views)

        if requests := [*spans(byte_views(buffers), PART_SIZE)]:
            self._for_each(fill, requests)
        else:
            self.stat(path)  # S3 answers an empty range with the whole object

    def peek(self, path: str) -> bytes:
        return self._run("read", path, lambda driver: driver.peek(path))

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        self._create(path, lambda driver: driver.write(path, size, _from_caller(size, chunks)))

    def publish(self, path: str, data: bytes) -> None:
        self._create(path, lambda driver: driver.publish(path, bytes(data)))

    def duplicate(self, source: str, target: str) -> bool:
        def copy(driver: Driver) -> bool:
            try:
                driver.copy(source, target)
            except Exception as error:
                if is_passing(error) or isinstance(error, FileNotFoundError | LastingError):
                    raise
                return False  # a policy, a key or a server that allows no copy; a write reports the rest
            return True

        if source == target:
            self.stat(source)
            return True
        if self._refusals >= REFUSALS and time.monotonic() < self._refused_at + COPY_PAUSE:
            return False
        if self._run("copy", source, copy):
            self._refusals = 0
            return True
        self._refusals, self._refused_at = self._refusals + 1, time.monotonic()
        return False

    def delete(self, path: str) -> None:
        self._run("delete", path, lambda driver: driver.delete(path))

    def delete_file(self, path: str) -> None:
        self._run("delete", path, lambda driver: driver.remove_file(path))

    def delete_tree(self, folder: str, files: Sequence[str] | None = None) -> None:
        if files is None:
            files = self._run("list", folder, lambda driver: [*driver.files_below(folder)])
        # One request for each file: the clients' bulk deletes expand patterns and hide failures.
        removals = [functools.partial(self.delete_file, f"{folder}/{name}") for name in files]
        cancel = functools.partial(self.cancel_uploads, folder, lambda path: True)
        self._for_each(operator.call, [cancel, *removals])
        self._run("delete", folder, lambda driver: driver.clear_folders(folder))

    def cancel_uploads(self, folder: str, is_dead: Callable[[str], bool]) -> None:
        self._run("cancel the uploads in", folder, lambda driver: driver.cancel_uploads(folder, is_dead))

    def make_folder(self, folder: str) -> None:
        self._run("create", folder, lambda driver: driver.make_folder(folder))

    def sync(self, folder: str) -> None:
        """An object is durable once it is acknowledged, and fsspec offers nothing more."""

    def lock(self, folder: str) -> AbstractContextManager[bool]:
        return nullcontext(False)

    def move(self, source: str, target: str) -> None:
        raise OSError(errno.ENOTSUP, f"cannot move {self.describe(source)}: this store has no atomic rename")

    def _identity(self) -> object:
        return self._prefix, self._address.options, self._address.url.partition("::")[2]

    def _client(self) -> _Client:
        return self._clients.get(os.getpid()) or self._clients.setdefault(os.getpid(), _Client())

    def _run(self, verb: str, path: str, action: Callable[[Driver], Result]) -> Result:
        client = self._client()

        def attempt() -> Result:
            if (driver := client.driver) is None:
                with client.lock:
                    driver = client.driver = client.driver or self._open()
            with lock_of(driver.fs) if self._serial else nullcontext():
                try:
                    return action(driver)
                except FileNotFoundError:
                    driver.check_bucket(path)
                    raise

        doing = f"cannot {verb} {self.describe(path)}"
        return with_plain_errors(lambda: self._patience.persist(attempt), doing, self._address.secrets)

    def _open(self) -> Driver:
        try:
            return self._connect(self._address, self._patience)
        except FileNotFoundError as error:  # a key file, say, which must not pass for a missing checkpoint
            failure = LastingError(f"its file system cannot start without a file: {error}")
            raise with_remedy(failure, "Check the paths in storage_options.") from None

    def _create(self, path: str, action: Callable[[Driver], None]) -> None:
        def attempt(driver: Driver) -> None:
            try:
                action(driver)
            except Exception as error:
                if not isinstance(error, FileNotFoundError) and http_status(error) != 410:
                    raise
                driver.check_bucket(path)
                # An upload that expired, or that was completed by an attempt whose answer got lost.
                raise OSError("the upload, or its folder, is gone") from None

        self._run("write", path, attempt)

    def _for_each(self, action: Callable[[Item], None], items: Sequence[Item]) -> None:
        if len(items) > 1 and not self._serial:
            run_all(action, items, self._client().downloads, PART_SIZE)
        else:
            for item in items:
                action(item)


def _read_range(driver: Driver, path: str, start: int, end: int) -> bytes:
    data = driver.read_up_to(path, start, end)
    if len(data) == end - start:
        return data
    if driver.stat(path).size < end:
        raise EOFError(f"it ends before byte {end}")
    raise OSError(f"{len(data)} bytes came in place of {end - start}, so the server may not serve ranges")


def _from_caller(size: int, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    try:
        yield from exactly(size, chunks)
    except Exception as error:
        raise SourceError(error) from None
