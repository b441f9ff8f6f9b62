"""Any range of a strided array's bytes in row-major order, at a cost that is in proportion to the range."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recordable.format.arrays import Box, row_major

if TYPE_CHECKING:
    import numpy as np

_TILE_BYTES = 256 << 10
_SHORTEST_GATHERED = 8


@dataclass(frozen=True)
class Strided:
    """A `LazyPart` for a NumPy array that is not contiguous."""

    array: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def copy_to(self, target: memoryview, start: int) -> None:
        import numpy as np

        # With an axis for the bytes of an element, since a range may begin or end inside one.
        source = np.asarray(self.array).squeeze()[..., None].view(np.uint8)
        flat = np.frombuffer(target, np.uint8)
        for box, place in boxes(source.shape, start, len(target)):
            element = f"V{box.sizes[-1]}"
            copy_in_tiles(source[box.slices].view(element), flat[place].reshape(box.sizes).view(element))


def boxes(shape: Sequence[int], first: int, count: int) -> Iterator[tuple[Box, slice]]:
    """Cut a row-major range of elements into at most two boxes an axis. Each comes with its place in the range."""
    steps = row_major(shape, 1)
    done = 0
    while done < count:
        starts, sizes, position, left = [], [], first + done, count - done
        for length, step in zip(shape, steps, strict=True):
            starts.append(position // step % length)
            sizes.append(1 if position % step else max(min(length - starts[-1], left // step), 1))
        yield Box(starts, sizes), slice(done, done := done + math.prod(sizes))


def copy_in_tiles(source: np.ndarray, target: np.ndarray) -> None:
    """`target[...] = source`, which on its own would miss the processor's cache at each element of a transpose."""
    axes = [axis for axis, length in enumerate(source.shape) if length > 1]
    ours, theirs = ({axis: abs(each.strides[axis]) for axis in axes} for each in (source, target))
    if not axes or (inner := min(axes, key=ours.__getitem__)) == min(axes, key=theirs.__getitem__):
        target[...] = source
    elif source.nbytes > _TILE_BYTES:
        # The cut spares the runs of bytes that lie together on either side.
        axis = max(axes, key=lambda each: source.shape[each] * min(ours[each], theirs[each]))
        for half in (slice(source.shape[axis] // 2), slice(source.shape[axis] // 2, None)):
            index = (*[slice(None)] * axis, half)
            copy_in_tiles(source[index], target[index])
    else:
        # Rows that lie a power of two apart compete for one place in the cache, so they are gathered first.
        target[...] = source.copy("K") if source.shape[inner] >= _SHORTEST_GATHERED else source
