import ctypes
import mmap
import os
import sys

import pytest

from stores.pages import aligned_buffer


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
@pytest.mark.parametrize("size", [1, 4 << 20, (2 << 20) + 1])
def test_a_buffer_is_aligned_and_writable_on_every_platform(monkeypatch, platform, size):
    monkeypatch.setattr(sys, "platform", platform)
    buffer = aligned_buffer(size)
    buffer[:] = b"x" * size
    assert ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % mmap.PAGESIZE == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's advice")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_holds_no_copy_of_a_large_buffer():
    buffer = aligned_buffer(4 << 20)
    buffer[-1] = 7
    if (child := os.fork()) == 0:
        os._exit(buffer[-1])
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), buffer[-1]) == (0, 7)
