"""Raw memory, and the collector that would slow down making many objects for it."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def memory_at(address: int, size: int, owner: object) -> memoryview:
    """CPU memory as bytes. The view keeps `owner`, and so the memory, alive."""
    if not size:
        return memoryview(bytearray())
    memory = (ctypes.c_char * size).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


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
