"""A checkpoint as one stream: a signature, then its files end to end, then its manifest.

Each of the last two follows its own length, so a reader takes exactly one checkpoint from a pipe.
"""

from __future__ import annotations

import dataclasses
import errno
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from recordable.checkpoint.files import Files
from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import CHUNK, HashedChunks, WritePlan
from recordable.errors import CorruptError, damaged
from recordable.format import strict_json
from recordable.format.manifest import BLOCK, Manifest
from stores import Stat
from stores.pages import aligned_buffer

_SIGNATURE = b"\x89recordable\r\n\x1a\n\0"
_NAME = "the stream"
_DECOMPRESSORS = {"bz2", "compression", "gzip", "lzma", "tarfile", "zipfile"}
"""Their files claim to seek, but go back by starting over, or fail to on a pipe."""

_CONVERT = "run `recordable convert FILE NEW_FOLDER` and `load` that folder"
_OTHER_FORMATS = {
    rb".{4}\0{4}\{": f"It looks like a safetensors file, so {_CONVERT}.",
    rb"PK\x03\x04|\x80\x02\x8a\x0a": f"If `torch.save` wrote it, use `torch.load`, or {_CONVERT}.",
    rb"\x80[\x02-\x05]": "It looks like a pickle, so read it with `pickle.load`.",
    rb"\x1f\x8b": "It looks compressed, so open it with `gzip.open`.",
}
"""Remedies by a file's first bytes."""


class EndOfStreamError(CorruptError, EOFError):
    """Nothing is left. As with `pickle.load`, a loop over several checkpoints can catch `EOFError`."""


def write_stream(plan: WritePlan, stream: BinaryIO) -> None:
    def put(data: bytes | memoryview) -> None:
        while data:  # An unbuffered file may take only a part.
            written = stream.write(data)
            if written is None and isinstance(stream, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, "the file is non-blocking, and full")
            data = data[len(data) if written is None else written :]

    put(_SIGNATURE + sum(file.size for file in plan.files).to_bytes(8, "little"))
    buffer, infos = aligned_buffer(CHUNK), {}
    for file in plan.files:
        chunks = HashedChunks(file, buffer, lambda *_: None)
        for chunk in chunks:
            put(bytes(chunk))
        infos[file.path] = chunks.info
    manifest = dataclasses.replace(plan.manifest, files=infos).to_bytes()
    put(len(manifest).to_bytes(8, "little") + manifest)


@contextmanager
def open_stream(stream: BinaryIO) -> Iterator[Checkpoint]:
    """Afterwards the stream stands just past the checkpoint."""
    if not (first := _read(stream, 1)):
        raise EndOfStreamError(
            "The stream is at its end.", remedy="To read what was just written, `seek(0)` first."
        )
    _check_signature(stream, first)
    size = _take_length(stream)
    decompresses = type(stream).__module__.partition(".")[0] in _DECOMPRESSORS
    seekable = not decompresses and hasattr(stream, "seekable") and stream.seekable()
    if seekable:
        body, start = stream, stream.tell()
        stream.seek(min(start + size, stream.seek(0, io.SEEK_END)))
    else:
        body, start = _take(stream, size), 0
    length = _take_length(stream)
    if length > strict_json.MAX_BYTES + 64:
        raise damaged(_NAME, "declares too large a manifest")
    manifest = Manifest.from_bytes(_take(stream, length).getvalue(), f"The manifest of {_NAME}")
    if manifest.size != size:
        raise damaged(_NAME, "is not as long as its manifest says")
    end = stream.tell() if seekable else None
    files = Files(_Body(body, start, manifest), [""], manifest.files, manifest.empty_folders)
    try:
        yield Checkpoint.of(files, manifest)
    finally:
        if end is not None:
            stream.seek(end)


def _check_signature(stream: BinaryIO, start: bytes) -> None:
    while len(start) < len(_SIGNATURE) and (more := _read(stream, len(_SIGNATURE) - len(start))):
        start += more
    if not _SIGNATURE.startswith(start):  # If it is merely cut short, the next read says so.
        known = (remedy for pattern, remedy in _OTHER_FORMATS.items() if re.match(pattern, start, re.DOTALL))
        raise CorruptError(
            "The stream does not start like the output of `dump` or `dumps`.",
            file=_NAME,
            remedy=next(known, "Check that it is the right file, and that it is read from its start."),
        )


def _read(stream: BinaryIO, size: int) -> bytes:
    data: bytes | None = stream.read(size)
    if data is None:
        raise BlockingIOError(errno.EAGAIN, "the file is non-blocking, and empty")
    return data


def _take(stream: BinaryIO, size: int) -> io.BytesIO:
    """Read in pieces, so that a false size allocates nothing."""
    taken = io.BytesIO()
    while taken.tell() < size:
        if not taken.write(_read(stream, min(size - taken.tell(), CHUNK))):
            raise damaged(_NAME, "is cut short")
    return taken


def _take_length(stream: BinaryIO) -> int:
    return int.from_bytes(_take(stream, 8).getvalue(), "little")


class _Body:
    """The files in a stream, read as if from a store."""

    threads = 1
    read_size = BLOCK

    def __init__(self, stream: BinaryIO, start: int, manifest: Manifest) -> None:
        self._stream = stream
        self._sizes = {f"/{path}": info.size for path, info in manifest.files.items()}
        starts = itertools.accumulate(self._sizes.values(), initial=start)
        self._starts = dict(zip(self._sizes, starts, strict=False))

    def describe(self, path: str) -> str:
        return f"{path[1:]} in {_NAME}"

    def local_path(self, path: str) -> None:
        return None

    def stat(self, path: str) -> Stat:
        return Stat(self._sizes[path])

    def read(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._stream.seek(self._starts[path] + offset)
        for buffer in buffers:
            buffer[:] = _take(self._stream, len(buffer)).getbuffer()
