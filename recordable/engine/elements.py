"""Where the elements of arrays lie in memory, and which arrays overlap."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from recordable.format.arrays import StoredArray, reach

T = TypeVar("T")

_AS_IN_MEMORY = False, False


class Layout(NamedTuple):
    device: str
    dtype: Any
    shape: Sequence[int]
    strides: Sequence[int]
    """In bytes."""
    reach: tuple[int, int]
    may_repeat: bool
    """Whether two elements could be at one address, as in an expanded tensor or the windows of an `unfold`."""
    signs: tuple[bool, bool]
    """Whether the values are the conjugates, and the negatives, of what is in memory. torch has such views."""


class Elements(NamedTuple):
    """Equal for two live arrays over the same memory. Many arrays share one layout."""

    address: int
    layout: Layout

    @classmethod
    def at(cls, address: int, device: Hashable, array: Any, strides: tuple[int, ...], unit: int) -> Elements:
        """The strides count in `unit` bytes."""
        signs = (array.is_conj(), array.is_neg()) if hasattr(array, "is_conj") else _AS_IN_MEMORY
        return cls(address, _layout(device, array.dtype, array.shape, strides, unit, signs))

    def bounds(self) -> tuple[int, int]:
        low, high = self.layout.reach
        return self.address + low, self.address + high

    def likeness_to(self, other: Elements) -> Hashable:
        """Return a key that views share if they overlap just as their `other`s do. None if the layouts differ."""
        is_alike = (other.layout.strides, other.layout.signs) == (self.layout.strides, self.layout.signs)
        return (other.layout.device, other.address - self.address) if is_alike else None

    def likeness_to_stored(self, stored: StoredArray) -> Hashable:
        """The same against a stored array."""
        steps = zip(stored.shape, stored.strides_in_memory, self.layout.strides, strict=True)
        is_alike = self.layout.signs == _AS_IN_MEMORY and all(
            was == now for length, was, now in steps if length > 1
        )
        return (stored.view or stored, stored.chunks[0].offset - self.address) if is_alike else None


@functools.lru_cache(maxsize=256)
def _layout(
    device: Hashable,
    dtype: Any,
    shape: Sequence[int],
    steps: Sequence[int],
    unit: int,
    signs: tuple[bool, bool],
) -> Layout:
    strides = tuple(step * unit for step in steps)
    may_repeat, covered = False, dtype.itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        may_repeat |= length > 1 and stride < covered
        covered += stride * (length - 1)
    return Layout(
        str(device), dtype, shape, strides, reach(shape, strides, dtype.itemsize), may_repeat, signs
    )


def runs(placed: Iterable[tuple[int, int, str, T]]) -> list[list[T]]:
    """Group the things whose ranges of memory overlap. Each comes after its start, its end and its device."""
    ordered = sorted(placed, key=itemgetter(0))
    ordered.sort(key=itemgetter(2))
    found: list[list[T]] = []
    last_device, last_end = "", 0
    for start, end, device, thing in ordered:
        if start >= last_end or device != last_device:
            found.append([thing])
            last_device, last_end = device, end
        else:
            found[-1].append(thing)
            last_end = max(last_end, end)
    return found
