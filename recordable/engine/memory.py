"""Arrays as raw memory."""

from __future__ import annotations

import ctypes
import functools
import gc
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_HUGE_PAGE = 2 << 20


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """CPU memory as bytes. The view keeps `owner`, and so the memory, alive."""
    if not size:
        return memoryview(bytearray())
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array touches, relative to its first element."""
    if 0 in shape:
        return 0, 0
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + itemsize


def is_modest(extent: int, nbytes: int) -> bool:
    """Whether keeping the space between an array's elements costs little."""
    return extent <= 4 * nbytes + (64 << 10)


def ask_for_huge_pages(address: int, size: int) -> None:
    """Filling new memory mostly costs page faults, and on Linux this makes them 512 times fewer."""
    if size >= 2 * _HUGE_PAGE and sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        length = ctypes.c_size_t((address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE)
        _libc().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@contextmanager
def uncollected(applies: bool = True) -> Iterator[None]:
    """Around making many small objects that all stay alive, where the cycle collector would double the time."""
    pauses = applies and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
