"""A plan: the files of a checkpoint, described without copying their bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from recordable.format.manifest import BLOCK, FileInfo, Manifest, checksum

CHUNK = 4 * BLOCK
_WORTH_RELEASING_THE_GIL = 128 << 10


class LazyPart(Protocol):
    """Bytes that do not lie ready in this process's memory."""

    @property
    def nbytes(self) -> int: ...

    def copy_to(self, target: memoryview, start: int) -> None:
        """Fill `target` with the bytes from `start` on."""


Part: TypeAlias = memoryview | LazyPart


@dataclass(frozen=True)
class LocalFile:
    path: Path
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(target) != len(target):
                raise OSError(f"{self.path} shrank while it was being saved")


class DeviceReader(Protocol):
    def copy(self, pieces: Sequence[Piece]) -> None:
        """Fill the targets of all the pieces."""


@dataclass(slots=True, eq=False)
class DevicePart:
    """Bytes on an accelerator. Waiting for it takes longer than a small copy, so many are copied at a time."""

    reader: DeviceReader
    source: Any
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        self.reader.copy([Piece(self.source, start, target)])


class Piece(NamedTuple):
    source: Any
    start: int
    target: memoryview


class Copies:
    """Copies into one buffer. They are complete only after `finish`."""

    def __init__(self) -> None:
        self._waiting: dict[DeviceReader, list[Piece]] = {}

    def add(self, part: Part, start: int, target: memoryview) -> None:
        if isinstance(part, DevicePart):
            self._waiting.setdefault(part.reader, []).append(Piece(part.source, start, target))
        else:
            copy_part(part, start, target)

    def finish(self) -> None:
        while self._waiting:
            reader, pieces = self._waiting.popitem()
            reader.copy(pieces)


class Span(NamedTuple):
    """Bytes of a file that hold elements of one dtype, as safetensors calls it."""

    start: int
    end: int
    dtype: str


class PlacedTensor(NamedTuple):
    start: int
    end: int
    dtype: str
    file: str
    name: str
    """In the file's header."""
    place: str
    """In the saved state."""
    is_parameter: bool


class Tensors(Protocol):
    """What lies where in a tensor file. It is worked out on request, since most saves never ask."""

    def spans(self) -> Sequence[Span]:
        """As few as will cover the tensors."""

    def each(self) -> Sequence[PlacedTensor]: ...


@dataclass(frozen=True)
class File:
    path: str
    parts: Sequence[Part]
    size: int
    is_live: bool = False
    """Whether the parts are the user's own memory, which can change once the save has returned."""
    tensors: Tensors | None = None

    @classmethod
    def of(cls, path: str, data: bytes | bytearray | memoryview) -> File:
        return cls(path, [part := memoryview(data).cast("B")], len(part))

    def chunks(self, buffer: memoryview) -> Iterator[memoryview]:
        """Pass the file through `buffer`, yielding it each time that it is full and at the end."""
        used, room, copies = 0, len(buffer), Copies()
        for part in self.parts:
            size, start = part.nbytes, 0
            if size < _WORTH_RELEASING_THE_GIL and used + size < room and type(part) is memoryview:
                buffer[used : (used := used + size)] = part
                continue
            while start < size:
                count = min(size - start, room - used)
                copies.add(part, start, buffer[used : used + count])
                start, used = start + count, used + count
                if used == room:
                    copies.finish()
                    yield buffer
                    used = 0
        if used:
            copies.finish()
            yield buffer[:used]

    def checksums(self, buffer: memoryview) -> Iterator[str]:
        """Of each block in turn. What lies in memory is hashed where it is."""
        pieces: list[memoryview] = []
        used, copies = 0, Copies()
        for part in self.parts:
            start = 0
            while count := min(part.nbytes - start, BLOCK - used):
                if isinstance(part, memoryview):
                    pieces.append(part[start : start + count])
                else:
                    pieces.append(buffer[used : used + count])
                    copies.add(part, start, pieces[-1])
                start, used = start + count, used + count
                if used == BLOCK:
                    copies.finish()
                    yield checksum(pieces)
                    pieces, used = [], 0
        if used:
            copies.finish()
            yield checksum(pieces)


@dataclass(frozen=True)
class WritePlan:
    files: Sequence[File]
    manifest: Manifest
    """Complete but for its `files`, whose checksums come from writing them."""


Watcher: TypeAlias = Callable[[File, int, memoryview], None]
"""Is shown each block of a file, with its offset. It may raise to stop the writing."""


def copy_part(part: Part, start: int, target: memoryview) -> None:
    if not isinstance(part, memoryview):
        part.copy_to(target, start)
    elif len(target) < _WORTH_RELEASING_THE_GIL:
        target[:] = part[start : start + len(target)]
    else:
        import numpy as np

        np.frombuffer(target, np.uint8)[:] = np.frombuffer(part, np.uint8, len(target), start)


class HashedChunks:
    """A file's bytes, hashed on their way to a store.

    What is hashed and written is one private copy, so the two agree even if the source changes meanwhile.
    """

    def __init__(self, file: File, buffer: memoryview, watch: Watcher) -> None:
        self._file, self._buffer, self._watch = file, buffer, watch
        self._checksums: list[str] = []

    def __iter__(self) -> Iterator[memoryview]:
        self._checksums = []
        for chunk in self._file.chunks(self._buffer):
            for block in (chunk[at : at + BLOCK] for at in range(0, len(chunk), BLOCK)):
                self._checksums.append(checksum([block]))
                self._watch(self._file, BLOCK * (len(self._checksums) - 1), block)
            yield chunk

    @property
    def info(self) -> FileInfo:
        return FileInfo(self._file.size, "".join(self._checksums))
