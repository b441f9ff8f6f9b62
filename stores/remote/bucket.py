"""What object stores share: a folder is only a prefix of keys."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fsspec.asyn import sync

from stores.chunks import MIB, regroup
from stores.protocol import Entry
from stores.remedy import with_remedy
from stores.remote.driver import PART_SIZE, Driver
from stores.remote.faults import LastingError, is_denied, is_refusal

PAGE_SIZE = 1000


class Page(NamedTuple):
    """The answer to one request for a listing."""

    keys: Sequence[str]
    next_token: str | None
    """None on the last page."""


class BucketDriver(Driver):
    """Lists by itself: the clients' `ls` gives the same error for a missing bucket as for a new folder."""

    @abstractmethod
    def page(
        self, bucket: str, prefix: str, *, deep: bool, size: int, start: str = "", token: str = ""
    ) -> Page:
        """Keys with this prefix, past `start`. Unless `deep`, each folder stands for its content, with a slash."""

    @abstractmethod
    def write_large(self, path: str, size: int, chunks: Iterable[memoryview]) -> None: ...

    def split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def list(self, folder: str) -> Sequence[Entry]:
        names = self._names(folder, deep=False, page_size=PAGE_SIZE)
        # Consoles and mounts leave an empty object named "folder/", which stands for the folder itself.
        return [Entry(name.rstrip("/"), name.endswith("/")) for name in names if name.rstrip("/")]

    def files_below(self, folder: str) -> Iterator[str]:
        return self._names(folder, deep=True, page_size=PAGE_SIZE)

    def list_trees(self, folder: str, names: Sequence[str]) -> Mapping[str, Sequence[str]]:
        try:
            page = self._page(folder, deep=True, size=PAGE_SIZE, start=min(names))
        except Exception as error:
            if not is_refusal(error):
                raise
            return {}  # not every server can begin in the middle
        if page.keys != sorted(page.keys):  # nor does every one keep a folder's keys together
            return {}
        trees: dict[str, list[str]] = {}
        for name, slash, below in (key.partition("/") for key in page.keys):
            if slash:
                trees.setdefault(name, []).append(below)
        if page.next_token and trees:
            trees.popitem()  # the rest of it may be on the next page
        return {name: trees[name] for name in names if name in trees}

    def peek(self, path: str) -> bytes:
        return self.read_up_to(path, 0, MIB)

    def write(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        if size > PART_SIZE:
            self.write_large(path, size, chunks)
        else:
            with self.uploads.holding(size):
                self.publish(path, b"".join(map(bytes, chunks)))

    def parts(self, chunks: Iterable[memoryview], size: int, step: int) -> Iterator[bytes]:
        """All are allocated on the client's thread: malloc keeps each thread's freed parts for that thread."""

        async def blank(count: int) -> io.BytesIO:
            return io.BytesIO(bytes(count))

        return regroup(chunks, size, step, lambda count: sync(self.fs.loop, blank, count))

    def publish(self, path: str, data: bytes) -> None:
        self.fs.pipe_file(path, data)

    def delete(self, path: str) -> None:
        self.remove_file(path)
        if [*islice(self._names(path, deep=True, page_size=2), 2)] == [""]:
            self.remove_file(path + "/")

    def remove_file(self, path: str) -> None:
        if self.split(path)[1]:  # given no key, gcsfs removes the bucket
            super().remove_file(path)

    def make_folder(self, folder: str) -> None:
        """Nothing to make, and `makedirs` would create a mistyped bucket."""

    def check_bucket(self, path: str) -> None:
        try:
            next(self._names(path, deep=True, page_size=1), None)
        except Exception as error:
            if not is_denied(error):  # one may be allowed to read but not to list
                raise

    def _names(self, folder: str, *, deep: bool, page_size: int) -> Iterator[str]:
        page = Page([], "")
        while page.next_token is not None:
            page = self._page(folder, deep=deep, size=page_size, token=page.next_token)
            yield from page.keys

    def _page(self, folder: str, *, deep: bool, size: int, start: str = "", token: str = "") -> Page:
        """Its keys, like `start`, are relative to the folder."""
        bucket, key = self.split(folder)
        prefix = key + "/" if key else ""
        with suppress(FileNotFoundError):
            page = self.page(
                bucket, prefix, deep=deep, size=size, start=start and prefix + start, token=token
            )
            return Page([key[len(prefix) :] for key in page.keys], page.next_token)
        raise with_remedy(
            LastingError(f"the bucket {bucket!r} does not exist"), "Check its name, or create it."
        )
