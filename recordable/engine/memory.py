"""CPU memory as bytes."""

from __future__ import annotations

import ctypes
import functools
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
