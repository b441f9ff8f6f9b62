"""The elements of stored tensors and arrays, read without torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from recordable.checkpoint.files import Files
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.format.arrays import Box, ReadBatch, StoredArray, Target
from recordable.outline.items import Item
from recordable.progress import progress

_BATCH = 16 << 20


@dataclass
class Gathered:
    """Elements that are not stored in one row-major run, as a `LazyPart`. One slab is in memory at a time."""

    stored: StoredArray
    files: Files
    nbytes: int
    _start: int = 0
    _slab: memoryview | None = None

    def copy_to(self, target: memoryview, start: int) -> None:
        while target:
            if self._slab is None or not 0 <= start - self._start < len(self._slab):
                self._slab = None
                self._start, self._slab = self._slab_around(start)
            count = min(len(target), self._start + len(self._slab) - start)
            target[:count] = self._slab[start - self._start :][:count]
            target, start = target[count:], start + count
        if start == self.nbytes:
            self._slab = None

    def _slab_around(self, position: int) -> tuple[int, memoryview]:
        """Read a box whose elements follow each other in row-major order. Return it with its first byte's place."""
        shape, strides = self.stored.shape, self.stored.strides or ()
        starts, sizes, first, size = [0] * len(shape), [*shape], 0, self.nbytes
        # Each slab of a transposed view would take a pass over all of it.
        is_in_order = [*strides] == sorted(strides, reverse=True)
        for axis, length in enumerate(shape):
            if size <= _BATCH or not is_in_order:
                break
            step = size // length
            starts[axis] = (position - first) // step
            sizes[axis] = min(max(_BATCH // step, 1), length - starts[axis])
            first, size = first + starts[axis] * step, sizes[axis] * step
        batch, slab = ReadBatch(self.files), memoryview(bytearray(size))
        self.stored.read_box(batch, slab, Box(starts, sizes))
        batch.run()
        return first, slab


def elements_of(stored: StoredArray, files: Files) -> StoredBytes | Gathered:
    """Return an array's bytes, in row-major order."""
    run = stored.run
    if run:
        return StoredBytes(files, run.file, run.offset, stored.nbytes)
    return Gathered(stored, files, stored.nbytes)


def unequal_tensors(
    pairs: list[tuple[Item, Item]], first: Files, second: Files, measure: bool
) -> dict[Item, float | None]:
    """The first of each pair whose bits differ, with the largest difference if asked to `measure`.

    They are read a batch at a time, so that neither many small tensors nor a huge one cost much.
    """
    unequal: dict[Item, float | None] = {}
    batch: list[tuple[Item, bytearray, bytearray]] = []
    wanted: tuple[dict[str, list[Target]], ...] = ({}, {})

    def request(part: StoredBytes | Gathered, start: int, count: int, side: int) -> bytearray:
        data = bytearray(count)
        if isinstance(part, StoredBytes):
            wanted[side].setdefault(part.path, []).append((part.offset + start, memoryview(data)))
        else:
            part.copy_to(memoryview(data), start)
        return data

    def flush() -> None:
        for files, targets in zip((first, second), wanted, strict=True):
            files.read(targets)
            targets.clear()
        for item, a, b in batch:
            if a != b:
                found = _largest_difference(a, b, item.tensor.get("dtype")) if measure else None
                so_far = unequal.get(item) or 0.0
                unequal[item] = (
                    found if found is None or not (found < so_far or math.isnan(so_far)) else so_far
                )
        batch.clear()

    parts = [
        (a, a.stored.itemsize, elements_of(a.stored, first), elements_of(b.stored, second))
        for a, b in pairs
        if a.stored and b.stored
    ]
    held = 0
    with progress("Comparing", sum(part.nbytes for *_, part in parts)) as advance:
        for item, size, ours, theirs in parts:
            step = _BATCH + -_BATCH % max(size, 1)
            for start in range(0, ours.nbytes, step):
                count = min(step, ours.nbytes - start)
                batch.append((item, request(ours, start, count, 0), request(theirs, start, count, 1)))
                if (held := held + count) >= _BATCH:
                    flush()
                    advance(held)
                    held = 0
        flush()
    return unequal


def _largest_difference(first: bytearray, second: bytearray, dtype: Any) -> float | None:
    """Between elements whose bits differ. None for a dtype that NumPy cannot subtract."""
    import numpy as np

    if dtype == "bfloat16":
        a, b = ((np.frombuffer(each, "<u2").astype("<u4") << 16).view("<f4") for each in (first, second))
    elif isinstance(dtype, str) and (dtype in np.sctypeDict or dtype[0] in "<>|"):
        a, b = np.frombuffer(first, dtype), np.frombuffer(second, dtype)
    else:
        return None
    if a.dtype.kind not in "biufc":
        return None
    changed = a.view(f"V{a.itemsize}") != b.view(f"V{a.itemsize}")
    a, b = a[changed], b[changed]
    with np.errstate(all="ignore"):
        if a.dtype.kind in "fc":
            wide = np.result_type(a.dtype, np.float64)
            return float(np.abs(a.astype(wide) - b.astype(wide)).max(initial=0))
        # Unsigned subtraction is exact even where the difference overflows the signed type.
        return float((np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).max(initial=0))
