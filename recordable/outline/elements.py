"""The elements of stored tensors and arrays, read without torch."""

from __future__ import annotations

from dataclasses import dataclass

from recordable.checkpoint.files import Files
from recordable.checkpoint.stored_bytes import StoredBytes
from recordable.format.arrays import Box, ReadBatch, StoredArray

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
        shape, strides = self.stored.shape, [abs(each) for each in self.stored.strides or () if each]
        starts, sizes, first, size = [0] * len(shape), [*shape], 0, self.nbytes
        # Each slab of a transposed view would take a pass over all of it.
        is_in_order = strides == sorted(strides, reverse=True)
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
