"""Raw memory, and the collector that would slow down making many objects for it."""

from __future__ import annotations

import ctypes
import functools
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """CPU memory as bytes. The view keeps `owner`, and so the memory, alive."""
    if not size:
        return memoryview(bytearray())
    memory = _bytes_type(size).from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B")


@functools.lru_cache(maxsize=1024)
def _bytes_type(size: int) -> Any:
    """With a slot, since a `__dict__` for each would take as long as all the rest."""
    return type(
        "Bytes", (ctypes.Array,), {"_type_": ctypes.c_char, "_length_": size, "__slots__": ("owner",)}
    )


class _Pause(threading.local):
    is_ours = False


_pause = _Pause()


@contextmanager
def uncollected() -> Iterator[None]:
    """Around making many small objects that all stay alive, where the cycle collector would double the time."""
    pauses = gc.isenabled()
    try:
        if pauses:
            _pause.is_ours = True
            gc.disable()
        yield
    finally:
        if pauses:
            _pause.is_ours = False
            gc.enable()


@contextmanager
def collected() -> Iterator[None]:
    """Inside `uncollected`, around a user's `save` or `load`, which may take long and leave much garbage."""
    resumes = _pause.is_ours
    try:
        if resumes:
            _pause.is_ours = False
            gc.enable()
        yield
    finally:
        if resumes:
            _pause.is_ours = True
            gc.disable()
