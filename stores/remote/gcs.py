"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import fsspec
from fsspec.asyn import sync

from stores.chunks import MIB
from stores.protocol import Stat
from stores.remote.bucket import BucketDriver, Page
from stores.remote.driver import PART_SIZE, Address
from stores.remote.parallel import run_all
from stores.remote.traffic import observed_loop

COMPOSE_FROM = 80 * MIB
"""From this size, parts go up at once as objects, which the server joins. A bucket with soft delete or
a cold storage class bills for those objects too, so smaller files take one resumable upload."""

MAX_SOURCES = 32

_LISTED = "items(name),prefixes,nextPageToken"
"""The fields of a listing. All of an object's metadata would take ten times as much as its name."""


class GcsDriver(BucketDriver):
    @staticmethod
    def read_timeout(address: Address) -> float | None:
        return getattr(_given_timeout(address), "sock_read", None)

    def connect(self, address: Address) -> Any:
        from aiohttp import ClientTimeout

        # The store watches for silence in place of the read timeout, which also ends slow uploads.
        timeout = _given_timeout(address) or ClientTimeout(sock_connect=30)
        if isinstance(timeout, ClientTimeout):
            timeout = ClientTimeout(timeout.total, timeout.connect, sock_connect=timeout.sock_connect)
        fixed = {
            "asynchronous": False,
            "finalize_on_close": True,  # until then, an object in a zonal bucket reports a stale size
            "requests_timeout": timeout,
            "use_listings_cache": False,
            "version_aware": False,
        }
        return fsspec.filesystem(address.schemes[0], **{"loop": observed_loop(), **address.options, **fixed})

    def page(
        self, bucket: str, prefix: str, *, deep: bool, size: int, start: str = "", token: str = ""
    ) -> Page:
        query = {"prefix": prefix, "startOffset": start, "pageToken": token, "delimiter": "" if deep else "/"}
        if not deep and self._has_real_folders(bucket):
            query["includeFoldersAsPrefixes"] = "true"
        query = {name: value for name, value in query.items() if value}
        found = self.fs.call("GET", "b/{}/o", bucket, json_out=True, maxResults=size, fields=_LISTED, **query)
        keys = [*(item["name"] for item in found.get("items", ())), *found.get("prefixes", ())]
        return Page(keys, found.get("nextPageToken") or None)

    def stat(self, path: str) -> Stat:
        bucket, key = self.split(path)
        if not key:
            raise FileNotFoundError(path)
        # `info` adds a listing to every call, and can turn a refusal into "not found".
        found = self.fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        return Stat(int(found["size"]), str(found["generation"]))

    def write_large(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        if size < COMPOSE_FROM or self._is_zonal(self.split(path)[0]):
            self.stream(path, chunks, block_size=PART_SIZE, content_type="application/octet-stream")
        else:
            self._compose(path, size, chunks)

    def copy(self, source: str, target: str) -> None:
        self.fs.cp_file(source, target)

    def delete(self, path: str) -> None:
        super().delete(path)
        self._remove_real_folder(path)

    def clear_folders(self, folder: str) -> None:
        if self._has_real_folders(self.split(folder)[0]):
            for entry in self.list(folder):
                if entry.is_folder:
                    self.clear_folders(f"{folder}/{entry.name}")
            self._remove_real_folder(folder)

    def _remove_real_folder(self, folder: str) -> None:
        """In a bucket with a hierarchical namespace, a folder outlives its content."""
        bucket, key = self.split(folder)
        if key and self._has_real_folders(bucket) and not self.list(folder):
            with suppress(FileNotFoundError):
                self.fs.rmdir(folder)

    def _compose(self, path: str, size: int, chunks: Iterable[memoryview]) -> None:
        stem, numbers = f"{path}.part-{secrets.token_hex(4)}", count()
        made: list[str] = []

        def new_name() -> str:
            name = f"{stem}-{next(numbers)}"
            made.append(name)
            return name

        def upload(part: bytes) -> str:
            name = new_name()
            self.persist(lambda: self.fs.pipe_file(name, part))
            return name

        def join(sources: Sequence[str], target: str | None = None) -> str:
            name = target or new_name()
            self.persist(lambda: self.fs.merge(name, sources))
            return name

        def remove(name: str) -> None:
            self.persist(lambda: self.remove_file(name))

        try:
            # A part counts twice, since gcsfs copies it into the body of its request.
            names = run_all(upload, self.parts(chunks, size, PART_SIZE), self.uploads, 2 * PART_SIZE)
            while len(names) > MAX_SOURCES:
                groups = [names[at : at + MAX_SOURCES] for at in range(0, len(names), MAX_SOURCES)]
                names = run_all(join, groups, self.uploads, PART_SIZE)
            join(names, path)
        finally:
            with suppress(Exception):  # a part that stays goes with its folder
                run_all(remove, made, self.uploads, PART_SIZE)

    def _has_real_folders(self, bucket: str) -> bool:
        return self._ask("_is_bucket_hns_enabled", bucket)

    def _is_zonal(self, bucket: str) -> bool:
        """Zonal buckets can neither compose nor copy."""
        return self._ask("_is_zonal_bucket", bucket)

    def _ask(self, question: str, bucket: str) -> bool:
        """Only gcsfs's extended class knows the kinds of bucket, and it has no public way to tell."""
        return hasattr(self.fs, question) and bool(sync(self.fs.loop, getattr(self.fs, question), bucket))


def _given_timeout(address: Address) -> Any:
    """An `aiohttp.ClientTimeout`, or a number that limits a whole request, from where gcsfs would take it."""
    options = {**fsspec.config.conf.get("gs", {}), **fsspec.config.conf.get("gcs", {}), **address.options}
    return options.get("requests_timeout") or (options.get("session_kwargs") or {}).get("timeout")
