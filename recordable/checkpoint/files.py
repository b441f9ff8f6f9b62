"""Checked reading of a checkpoint's files, straight into the memory that wants them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, damaged
from recordable.format.arrays import Target
from recordable.format.manifest import BLOCK, FileInfo, block_count
from stores import Stat
from stores.pages import aligned_buffer, map_copy_on_write
from stores.system import native

T = TypeVar("T")

_BLOCKS_PER_TASK = 8


class ReadableStore(Protocol):
    """The reading half of a `Store`."""

    threads: int
    read_size: int

    def describe(self, path: str) -> str: ...
    def local_path(self, path: str) -> Path | None: ...
    def stat(self, path: str) -> Stat: ...
    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None: ...


class Found(NamedTuple):
    path: str
    version: str | None


@dataclass(frozen=True)
class _BlockRun:
    """Consecutive blocks of one file. Each is a list of targets and of sizes that nobody asked for."""

    path: str
    first: int
    blocks: list[list[memoryview | int]]


class _Spare(threading.local):
    """Each thread's room for bytes that are read only to be hashed."""

    memory = memoryview(b"")


class Files:
    """The files of a listing. Each lies under the first of `roots` that has it."""

    def __init__(
        self,
        store: ReadableStore,
        roots: Sequence[str],
        listing: Mapping[str, FileInfo],
        empty_folders: Sequence[str] = (),
    ) -> None:
        self.store, self.roots, self.listing, self.empty_folders = store, roots, listing, empty_folders
        self.is_lent = False
        """Whether anything reads the files in place, where no checksum would notice a replacement."""
        self._found: dict[str, Found] = {}
        self._checked: dict[str, set[int]] = {}
        self._maps: dict[str, memoryview] = {}
        self._lent_places: list[str] = []

    def describe(self, path: str) -> str:
        found = self._found.get(path)
        return self.store.describe(found.path if found else f"{self.roots[0]}/{path}")

    def size(self, path: str) -> int:
        if path not in self.listing:
            raise damaged(self.describe(path), "is referred to, but is not part of the checkpoint")
        return self.listing[path].size

    def find(self, path: str) -> Found:
        """Where a file lies, once its real size is known to be the listed one."""
        if found := self._found.get(path):
            return found
        size = self.size(path)
        for place in (f"{root}/{path}" for root in self.roots):
            try:
                stat = self.store.stat(place)
            except FileNotFoundError:
                continue
            check_is_inside(self.store, place, self.roots[-1])
            if stat.size != size:
                raise damaged(self.store.describe(place), f"has {stat.size:,} bytes instead of {size:,}")
            found = self._found[path] = Found(place, stat.version)
            return found
        raise damaged(self.describe(path), "is missing")

    def find_all(self, paths: Iterable[str]) -> None:
        in_parallel(self.find, [path for path in paths if path not in self._found], self.store.threads)

    def read(self, wanted: Mapping[str, Sequence[Target]]) -> None:
        """Fill the targets, checking every block that they touch."""
        self.find_all(wanted)
        tasks = [
            task
            for path, targets in wanted.items()
            for layer in _without_overlaps(targets)
            for task in self._tasks(path, self._blocks(path, layer))
        ]
        self._run(tasks, "Loading")

    def read_whole(self, paths: Iterable[str]) -> dict[str, bytearray]:
        paths = list(paths)
        self.find_all(paths)
        contents = {path: bytearray(self.size(path)) for path in paths}
        self.read({path: [(0, memoryview(data))] for path, data in contents.items()})
        return contents

    def check(self, paths: Iterable[str]) -> None:
        """Check whichever blocks of these files have not been read yet."""
        paths = list(paths)
        self.find_all(paths)
        self._run([task for path in paths for task in self._unread(path)], "Checking")

    def check_on_this_thread(self, path: str, buffer: memoryview) -> None:
        """Like `check`, for a caller that is one of several threads itself, and has a buffer to lend."""
        self.find(path)
        spare = _Spare()
        spare.memory = buffer
        for task in self._unread(path):
            self._read_task(task, spare)

    def check_unread(self) -> None:
        self.check(path for path in self.listing if path not in self._maps)

    def faults(self) -> list[CorruptError]:
        """Check every byte, and return the error of each damaged file."""
        with suppress(CorruptError):  # All at once is the fast way, but it stops at the first fault.
            self.check_unread()
            return []
        found = []
        for path in self.listing:
            try:
                self.check([path])
            except CorruptError as error:
                found.append(error)
        return found

    def lend(self, paths: Iterable[str]) -> None:
        """Check files that other code is about to read in place."""
        self.is_lent = True
        paths = list(paths)
        self._lent_places += [self.find(path).path for path in paths]
        self.check(paths)

    def lent_files_stayed(self) -> bool:
        """A file moves only one way, so one that is still where it was lent was there all along."""
        try:
            for place in self._lent_places:
                self.store.stat(place)
        except FileNotFoundError:
            return False
        return True

    def map(self, path: str) -> memoryview | None:
        """A local file as unchecked copy-on-write memory."""
        if path not in self._maps:
            if self.store.local_path(self.roots[-1]) is None:
                return None
            self.is_lent = True
            self._maps[path] = self._using(path, lambda place: _map(place, self.size(path)))
        return self._maps[path]

    def _blocks(self, path: str, targets: Sequence[Target]) -> dict[int, list[memoryview | int]]:
        """Cut sorted, disjoint targets at the block boundaries, and pad them to whole blocks."""
        size = self.size(path)
        blocks: dict[int, list[memoryview | int]] = {}
        pieces: list[memoryview | int] = []
        position = end = 0
        for offset, memory in targets:
            if offset == position < (stop := offset + len(memory)) <= end:  # A small tensor after another.
                pieces.append(memory)
                position = stop
                continue
            if offset < 0 or offset + len(memory) > size:
                raise damaged(self.describe(path), "is smaller than its record says")
            while memory:
                if offset >= end:
                    if position < end:
                        pieces.append(end - position)
                    position = offset - offset % BLOCK
                    end = min(position + BLOCK, size)
                    pieces = blocks[position // BLOCK] = []
                if position < offset:
                    pieces.append(offset - position)
                count = min(len(memory), end - offset)
                pieces.append(memory[:count])
                memory = memory[count:]
                position = offset = offset + count
        if position < end:
            pieces.append(end - position)
        return blocks

    def _unread(self, path: str) -> list[_BlockRun]:
        size, checked = self.size(path), self._checked.get(path, ())
        unread = (index for index in range(block_count(size)) if index not in checked)
        return self._tasks(path, {index: [min(BLOCK, size - index * BLOCK)] for index in unread})

    def _tasks(self, path: str, blocks: Mapping[int, list[memoryview | int]]) -> list[_BlockRun]:
        most = max(_BLOCKS_PER_TASK, self.store.read_size // BLOCK)
        tasks: list[_BlockRun] = []
        for index, pieces in blocks.items():
            if not tasks or tasks[-1].first + len(tasks[-1].blocks) != index or len(tasks[-1].blocks) == most:
                tasks.append(_BlockRun(path, index, []))
            tasks[-1].blocks.append(pieces)
        return tasks

    def _run(self, tasks: Sequence[_BlockRun], label: str) -> None:
        spare, sizes = _Spare(), [BLOCK * len(task.blocks) for task in tasks]
        in_parallel(lambda task: self._read_task(task, spare), tasks, self.store.threads, (label, sizes))

    def _read_task(self, task: _BlockRun, spare: _Spare) -> None:
        """Read a little at a time, and hash it while it is still in the processor's cache."""
        info, step = self.listing[task.path], self.store.read_size // BLOCK
        for start in range(0, len(task.blocks), step):
            planned = task.blocks[start : start + step]
            unwanted = sum(piece for pieces in planned for piece in pieces if isinstance(piece, int))
            if unwanted > len(spare.memory):
                spare.memory = aligned_buffer(unwanted)
            blocks = list(_with_memory(planned, spare.memory))
            first = task.first + start
            self._read(task.path, first * BLOCK, [piece for pieces in blocks for piece in pieces])
            for index, pieces in enumerate(blocks, first):
                if not info.accepts(index, pieces):
                    raise damaged(self.describe(task.path), f"fails its checksum from byte {index * BLOCK:,}")
        self._checked.setdefault(task.path, set()).update(range(task.first, task.first + len(task.blocks)))

    def _read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._using(path, lambda place: self.store.read(place, offset, buffers))

    def _using(self, path: str, use: Callable[[str], T]) -> T:
        try:
            try:
                return use(self.find(path).path)
            except FileNotFoundError:  # Its writer may just have moved it up beside the manifest.
                self._found.pop(path, None)
                return use(self.find(path).path)
        except (FileNotFoundError, EOFError):
            raise damaged(self.describe(path), "was cut short or removed while it was being read") from None


def check_is_inside(store: ReadableStore, path: str, folder: str) -> None:
    file, around = store.local_path(path), store.local_path(folder)
    if file and around and not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(around)):
        raise CorruptError(
            f"{store.describe(path)} is a link out of the checkpoint.",
            file=store.describe(path),
            remedy="Copy it with `cp -rL`.",
        )


def _map(path: str, size: int) -> memoryview:
    with open(native(path), "rb") as file:
        if os.fstat(file.fileno()).st_size < size:
            raise EOFError
        return map_copy_on_write(file.fileno(), size)


def _with_memory(blocks: Iterable[list[memoryview | int]], spare: memoryview) -> Iterator[list[memoryview]]:
    for block in blocks:
        pieces = []
        for piece in block:
            if isinstance(piece, int):
                pieces.append(spare[:piece])
                spare = spare[piece:]
            else:
                pieces.append(piece)
        yield pieces


def _without_overlaps(targets: Sequence[Target]) -> list[list[Target]]:
    """Sort targets into layers that one pass can fill: nearly always a single one."""
    layers: list[list[Target]] = []
    for target in sorted(targets, key=itemgetter(0)):
        for layer in layers:
            if layer[-1][0] + len(layer[-1][1]) <= target[0]:
                layer.append(target)
                break
        else:
            layers.append([target])
    return layers
