"""Arrays as raw memory."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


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
