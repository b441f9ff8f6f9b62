"""Write a plan's files, or take them over from an earlier checkpoint."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recordable.checkpoint.files import Files
from recordable.checkpoint.parallel import in_parallel
from recordable.checkpoint.plan import CHUNK, File, HashedChunks, Watcher
from recordable.errors import CorruptError
from recordable.format import layout
from recordable.format.manifest import FileInfo
from recordable.progress import progress
from stores import Location
from stores.pages import aligned_buffer

_SMALLEST_REUSED = 16 << 10  # Below this, a link saves less than the shared fate costs.
_LARGEST_CHECKED_BY_ONE = 64 << 20  # On a local disk, more threads and buffers would cost more.


@dataclass
class Reuse:
    """The previous step's files, to be linked or copied in the store where their content is unchanged."""

    previous: Files
    sound: set[tuple[FileInfo, str]] = field(default_factory=set)
    """Contents and store versions that were read back and found intact, so need not be again."""
    needs_watching: bool = False
    """Whether a watcher has to be shown the files that are taken over, too."""
    taken: set[str] = field(default_factory=set)
    """The paths of the files that were taken over."""

    def __post_init__(self) -> None:
        self._by_size: dict[int, dict[str, FileInfo]] = {}
        for path, info in self.previous.listing.items():
            if info.size >= _SMALLEST_REUSED:
                self._by_size.setdefault(info.size, {})[path] = info

    def take_over(self, file: File, target: Location, buffer: memoryview) -> FileInfo | None:
        source = self._twin(file, buffer)
        if source is None:
            return None
        info = self.previous.listing[source]
        try:
            found = self.previous.find(source)
            if not target.store.duplicate(found.path, target.path):
                return None
            copy = Files(target.store, [target.path.removesuffix(f"/{file.path}")], {file.path: info})
            if found.version is None or (info, found.version) not in self.sound:
                if target.local_path and file.size <= _LARGEST_CHECKED_BY_ONE:
                    copy.check_on_this_thread(file.path, buffer)
                else:
                    copy.check([file.path])
            if version := copy.find(file.path).version:
                self.sound.add((info, version))
        except (CorruptError, FileNotFoundError):
            return None
        self.taken.add(file.path)
        return info

    def _twin(self, file: File, buffer: memoryview) -> str | None:
        """A file that changed nearly always shows it in its first block, so this costs it little."""
        candidates = self._by_size.get(file.size, {})
        digests = enumerate(file.checksums(buffer))
        while candidates and (numbered := next(digests, None)):
            index, digest = numbered
            candidates = {path: info for path, info in candidates.items() if info.block(index) == digest}
        return next(iter(candidates), None)


def write_files(
    files: Sequence[File], folder: Location, reuse: Reuse | None = None, watch: Watcher = lambda *_: None
) -> dict[str, FileInfo]:
    """Write in parallel. The files' content is durable on return; their names need `sync_folders`."""
    per_thread = threading.local()

    def show(file: File, offset: int, block: memoryview) -> None:
        watch(file, offset, block)
        advance(len(block))

    def write(file: File) -> FileInfo:
        if not hasattr(per_thread, "buffer"):
            per_thread.buffer = aligned_buffer(CHUNK)
        target, chunks = folder / file.path, HashedChunks(file, per_thread.buffer, show)
        if reuse and (info := reuse.take_over(file, target, per_thread.buffer)):
            if reuse.needs_watching:
                deque(chunks, maxlen=0)
            else:
                advance(file.size)
            return info
        target.store.write(target.path, file.size, chunks)
        return chunks.info

    largest_first = sorted(files, key=lambda file: -file.size)
    with progress("Saving", sum(file.size for file in files)) as advance:
        infos = in_parallel(write, largest_first, folder.store.threads)
    return dict(sorted(zip((file.path for file in largest_first), infos, strict=True)))


def sync_folders(folder: Location, files: Mapping[str, FileInfo]) -> None:
    below = [(folder / name).path for name in layout.folders_above(files)]
    in_parallel(folder.store.sync, [*below, folder.path], folder.store.threads)
