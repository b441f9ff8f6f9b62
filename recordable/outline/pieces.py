"""Cut two stored arrays into pieces to compare, so that the work follows their bytes and not their shape.

A view can have far more elements than its storage, and can lie all over a storage that is too large to hold.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from recordable.format.arrays import StoredArray, reach


class Axis(NamedTuple):
    """A dimension, with its stride in bytes on either side."""

    length: int
    ours: int
    theirs: int


class Piece(NamedTuple):
    """Pairs of elements: the first pair's offsets in the two files, and the axes that lead to the others."""

    ours: int
    theirs: int
    axes: tuple[Axis, ...]

    def layout(self) -> tuple[tuple[int, ...], ...]:
        """Return its shape, our strides and their strides."""
        return tuple(zip(*self.axes, strict=True)) or ((), (), ())

    def ranges(self, itemsize: int) -> tuple[range, range]:
        """Return the bytes that it reaches over, in our file and in theirs."""
        shape, ours, theirs = self.layout()
        (low, high), (their_low, their_high) = reach(shape, ours, itemsize), reach(shape, theirs, itemsize)
        return range(self.ours + low, self.ours + high), range(
            self.theirs + their_low, self.theirs + their_high
        )

    def sliced(self, index: int, start: int, stop: int) -> Piece:
        axis = self.axes[index]
        axes = (*self.axes[:index], axis._replace(length=stop - start), *self.axes[index + 1 :])
        return Piece(self.ours + start * axis.ours, self.theirs + start * axis.theirs, axes)


def pieces(ours: StoredArray, theirs: StoredArray, most: int) -> Iterator[Piece]:
    """Yield pieces that together hold each pair of elements, and reach over about `most` bytes each.

    The arrays have elements, in one chunk each.
    """
    starts, size = (ours.chunks[0].offset, theirs.chunks[0].offset), ours.itemsize
    if ours.nbytes <= most and ours.run and theirs.run:  # As for most arrays.
        yield Piece(*starts, (Axis(ours.nbytes // size, size, size),))
        return
    whole = Piece(*starts, tuple(map(Axis, ours.shape, ours.strides_in_file, theirs.strides_in_file)))
    for piece in _without_repeats(whole):
        # If only one side is transposed, each piece of it would take a pass over all of the other.
        strides = [abs(axis.theirs) for axis in piece.axes if axis.ours and axis.theirs]
        yield from _cut(piece, most) if strides == sorted(strides) else [piece]


def _without_repeats(piece: Piece) -> Iterator[Piece]:
    """Overlapping windows hold the same pair of elements many times, and once is enough."""
    piece = _ordered(piece)
    for (fine, a), (coarse, b) in itertools.combinations(enumerate(piece.axes), 2):
        if a.ours * b.theirs != a.theirs * b.ours:
            continue
        unit = math.gcd(a.ours or a.theirs, b.ours or b.theirs)
        # So many steps along `a` lead to the same pair as so many along `b`.
        a_steps, b_steps = (b.ours or b.theirs) // unit, (a.ours or a.theirs) // unit
        if b_steps == 1 and a.length >= a_steps:  # The two axes make one longer one.
            parts = [piece.sliced(fine, 0, a.length + (b.length - 1) * a_steps).sliced(coarse, 0, 1)]
        elif a.length > a_steps and b.length > b_steps:  # Trade those steps until `b` ends or `a` starts.
            at_the_end = piece.sliced(fine, a_steps, a.length).sliced(coarse, b.length - b_steps, b.length)
            parts = [piece.sliced(fine, 0, a_steps), at_the_end]
        else:
            continue
        for part in parts:
            yield from _without_repeats(part)
        return
    yield piece


def _ordered(piece: Piece) -> Piece:
    """The same pairs, on axes that all lead forwards, the finest first. Those of `expand` lead nowhere."""
    ours, theirs, axes = piece.ours, piece.theirs, []
    for axis in piece.axes:
        if (axis.ours or axis.theirs) < 0:
            ours, theirs = ours + (axis.length - 1) * axis.ours, theirs + (axis.length - 1) * axis.theirs
            axis = Axis(axis.length, -axis.ours, -axis.theirs)
        if axis.length > 1 and (axis.ours or axis.theirs):
            axes.append(axis)
    return Piece(ours, theirs, tuple(sorted(axes, key=lambda axis: axis[1:])))


def _cut(piece: Piece, most: int) -> Iterator[Piece]:
    extents = [(axis.length - 1) * max(axis.ours, abs(axis.theirs)) for axis in piece.axes]
    if sum(extents) <= most:
        yield piece
        return
    index = extents.index(max(extents))
    length = piece.axes[index].length
    yield from _cut(piece.sliced(index, 0, length // 2), most)
    yield from _cut(piece.sliced(index, length // 2, length), most)
