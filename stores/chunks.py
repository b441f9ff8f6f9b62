"""Runs of bytes that lie in several buffers."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator

MIB = 1 << 20


def byte_views(buffers: Iterable[memoryview]) -> Iterator[memoryview]:
    """The buffers that hold anything, as views whose length is their size in bytes."""
    return (buffer.cast("B") for buffer in buffers if buffer.nbytes)


def exactly(size: int, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
    """The chunks as bytes, or an error in place of a file of another size than was announced."""
    seen = 0
    for chunk in byte_views(chunks):
        seen += len(chunk)
        if seen > size:
            break
        yield chunk
    if seen != size:
        amount = "more" if seen > size else f"only {seen}"
        raise OSError(errno.EINVAL, f"a file of {size} bytes was announced, but {amount} came")
