"""What the disk can take: parallel direct writes with nothing else to do, as a control for the saves."""

from __future__ import annotations

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.states import Tensors
from benchmarks.timing import fsync

THREADS, FILE_BYTES, WRITE_BYTES = 4, 32 << 20, 8 << 20
_HUGE_PAGE = 2 << 20


def staged(tensors: Tensors) -> memoryview:
    """Copy the bytes into huge pages, padded to whole ones, so that the writes have nothing to copy or align."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    size += -size % _HUGE_PAGE
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % _HUGE_PAGE
    memory.seek(start)
    for tensor in tensors.values():
        memory.write(tensor.numpy().data)
    return memoryview(memory)[start : start + size]


def write(data: memoryview, folder: Path) -> None:
    def write_file(start: int) -> None:
        left = data[start : start + FILE_BYTES]
        descriptor = os.open(folder / str(start), os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        try:
            os.posix_fallocate(descriptor, 0, len(left))
            while left:
                left = left[os.write(descriptor, left[:WRITE_BYTES]) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    folder.mkdir()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(write_file, range(0, len(data), FILE_BYTES)))
    fsync(folder)
