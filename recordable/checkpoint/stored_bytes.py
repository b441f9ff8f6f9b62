"""Bytes of one checkpoint as a part of another file."""

from __future__ import annotations

from dataclasses import dataclass

from recordable.checkpoint.files import Files


@dataclass(frozen=True)
class StoredBytes:
    """A `LazyPart` that is checked against its checksums as it is read."""

    files: Files
    path: str
    offset: int
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        self.files.read({self.path: [(self.offset + start, target)]})

    def read(self) -> bytearray:
        data = bytearray(self.nbytes)
        self.copy_to(memoryview(data), 0)
        return data
