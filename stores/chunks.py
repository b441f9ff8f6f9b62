"""Runs of bytes that lie in several buffers."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable, Iterable, Iterator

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


def spans(views: Iterable[memoryview], limit: int) -> Iterator[tuple[int, list[memoryview]]]:
    """Cut the views into runs of at most `limit` bytes, each with the offset at which it starts."""
    start, room = 0, limit
    run: list[memoryview] = []
    for view in views:
        while view:
            run.append(view[:room])
            view, room = view[room:], room - len(run[-1])
            if not room:
                yield start, run
                start, room, run = start + limit, limit, []
    if run:
        yield start, run


def scatter(data: bytes, views: Iterable[memoryview]) -> None:
    rest = memoryview(data)
    for view in views:
        view[:], rest = rest[: len(view)], rest[len(view) :]


def regroup(
    chunks: Iterable[memoryview], size: int, step: int, allocate: Callable[[int], io.BytesIO]
) -> Iterator[bytes]:
    """Copy chunks that add up to `size` into parts of `step` bytes and a shorter last one.

    The clients would copy a `bytearray` once more. A `BytesIO` gives up its memory as `bytes` without that.
    """
    source, chunk = iter(chunks), memoryview(b"")

    def take(count: int) -> bytes:
        nonlocal chunk
        part = allocate(count)
        while room := count - part.tell():
            chunk = chunk or next(source)
            chunk = chunk[part.write(chunk[:room]) :]
        return part.getvalue()

    for start in range(0, size, step):
        yield take(min(step, size - start))
    next(source, None)  # a source may have work, or an error, left after its last chunk
