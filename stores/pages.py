"""Mapped files, and memory that is quick to fill and to write from. Only Linux takes advice on that."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref

_HUGE_PAGE = 2 << 20
_STRETCH = 4 * _HUGE_PAGE
_MADV_HUGEPAGE, _MADV_WIPEONFORK, _MADV_POPULATE_READ = 14, 18, 22
_MAP_FAILED = ctypes.c_void_p(-1).value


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


def read_ahead_in_huge_pages(fd: int, offset: int, size: int) -> None:
    """Before a large read: have what the page cache lacks come from the disk in few, large requests.

    Linux does so only for a fault in a map that asks for huge pages. Later reads carry on in the same way, so a
    fault in each stretch of the file is enough. This fault is made by a call, and so can raise no signal.
    """
    begins_a_stretch = size >= _HUGE_PAGE and offset % _STRETCH < _HUGE_PAGE
    if sys.platform != "linux" or not (begins_a_stretch and _is_on_a_disk(fd)):
        return
    start = offset - offset % _HUGE_PAGE
    if (address := _libc().mmap(None, _HUGE_PAGE, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)) != _MAP_FAILED:
        _advise(address, _HUGE_PAGE, _MADV_HUGEPAGE)
        _advise(address, mmap.PAGESIZE, _MADV_POPULATE_READ)
        _libc().munmap(address, _HUGE_PAGE)


def _is_on_a_disk(fd: int) -> bool:
    """On a network mount a fault would be one more round trip."""
    device = os.fstat(fd).st_dev
    return os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def map_copy_on_write(fd: int, size: int) -> memoryview:
    """The start of a file, mapped until the last view of it goes. It holds no descriptor.

    Python's own map of a file would keep one open.
    """
    if sys.platform == "win32":  # Its handles do not run out.
        return memoryview(mmap.mmap(fd, size, access=mmap.ACCESS_COPY))
    address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, 0)
    if address == _MAP_FAILED:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    memory = (ctypes.c_char * size).from_address(address)
    # Not at exit, when a last save may still be reading it.
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memoryview(memory).cast("B")


def _advise(address: int, size: int, advice: int) -> None:
    """A kernel that lacks the feature refuses, which only costs speed."""
    _libc().madvise(address, size, advice)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    memory, number = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_int
    libc.madvise.argtypes, libc.munmap.argtypes = (*memory, number), memory
    libc.mmap.argtypes, libc.mmap.restype = (*memory, number, number, number, ctypes.c_int64), ctypes.c_void_p
    return libc
