"""Memory that is quick to fill and to write from. Only Linux takes advice; elsewhere it is ordinary."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18


def aligned_buffer(size: int) -> memoryview:
    """Aligned for direct I/O, which is twice as fast from huge pages since it makes fewer, larger requests."""
    if sys.platform != "linux" or size < _HUGE_PAGE:
        return memoryview(mmap.mmap(-1, max(size, 1)))
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _advise(address, len(memory), _MADV_HUGEPAGE)
    _advise(address, len(memory), _MADV_WIPEONFORK)  # Or a forked data loader would keep a second copy.
    return memoryview(memory)[-address % _HUGE_PAGE :][:size]


def ask_for_huge_pages(address: int, size: int) -> None:
    """Filling new memory mostly costs page faults, and this makes them 512 times fewer."""
    if size >= _HUGE_PAGE and sys.platform == "linux":
        start = address + -address % mmap.PAGESIZE
        _advise(start, (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE, _MADV_HUGEPAGE)


def _advise(address: int, size: int, advice: int) -> None:
    """A kernel that lacks the feature refuses, which only costs speed."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
