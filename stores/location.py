"""A path together with the store that it lies in."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from stores.protocol import Entry, Store


@dataclass(frozen=True)
class Location:
    store: Store
    path: str

    def __str__(self) -> str:
        return self.store.describe(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"  # the path of an HTTP file system is a URL, password and all

    def __truediv__(self, name: str) -> Location:
        return Location(self.store, f"{self.path.rstrip('/')}/{name}") if name else self

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location | None:
        above = posixpath.dirname(self.path)
        return Location(self.store, above) if above and above != self.path else None

    @property
    def local_path(self) -> Path | None:
        return self.store.local_path(self.path)

    def list(self) -> Sequence[Entry]:
        return self.store.list(self.path)

    def walk(self) -> Iterator[Entry]:
        """Everything below this folder, named relative to it, each folder before its content."""
        for entry in self.list():
            yield entry
            if entry.is_folder:
                for below in (self / entry.name).walk():
                    yield Entry(f"{entry.name}/{below.name}", below.is_folder)

    def read_bytes(self, size: int) -> bytearray:
        data = bytearray(size)
        self.store.read(self.path, 0, [memoryview(data)])
        return data
