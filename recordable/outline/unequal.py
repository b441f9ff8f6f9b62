"""Find the tensors whose bits differ. Neither many small ones, nor a huge one, nor views cost much."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from recordable.checkpoint.files import Files
from recordable.format.arrays import StoredArray, Target
from recordable.outline.elements import elements_of
from recordable.outline.items import Item
from recordable.outline.pieces import Piece, pieces
from recordable.progress import progress

Unequal: TypeAlias = dict[Item, float | None]
"""The first side's tensors whose elements differ, with the largest difference where it is known."""

_BATCH = 16 << 20
_PIECE = _BATCH // 4
_GATHERED = 1 << 18


class _Task(NamedTuple):
    item: Item
    itemsize: int
    piece: Piece
    our_file: str
    our_range: range
    their_file: str
    their_range: range


@dataclass(eq=False, slots=True)
class _Stretch:
    """Bytes of a file that are read once, for all the pieces that lie in them."""

    file: str
    start: int
    stop: int
    data: bytearray = field(default_factory=bytearray)


class _Side:
    """What a batch reads of one checkpoint."""

    def __init__(self) -> None:
        self.stretches: list[_Stretch] = []
        self.nbytes = 0

    def add(self, file: str, wanted: range) -> _Stretch:
        last = self.stretches[-1] if self.stretches else None
        if not last or last.file != file or wanted.start > last.stop or wanted.stop < last.start:
            self.stretches.append(last := _Stretch(file, wanted.start, wanted.start))
        start, stop = min(last.start, wanted.start), max(last.stop, wanted.stop)
        self.nbytes += (stop - start) - (last.stop - last.start)
        last.start, last.stop = start, stop
        return last

    def read(self, files: Files) -> None:
        wanted: dict[str, list[Target]] = defaultdict(list)
        for stretch in self.stretches:
            stretch.data = bytearray(stretch.stop - stretch.start)
            wanted[stretch.file].append((stretch.start, memoryview(stretch.data)))
        files.read(wanted)


def unequal_tensors(pairs: list[tuple[Item, Item]], first: Files, second: Files, measure: bool) -> Unequal:
    """Compare tensors of one shape and dtype, and find the largest differences if asked to `measure`."""
    findings, tasks, sharded = _Findings(measure), [], []
    for item, other in pairs:
        if not ((ours := item.stored) and (theirs := other.stored) and ours.nbytes):
            continue
        if len(ours.chunks) > 1 or len(theirs.chunks) > 1:
            sharded.append((item, ours, theirs))
            continue
        size, our_file, their_file = ours.itemsize, ours.chunks[0].file, theirs.chunks[0].file
        for piece in pieces(ours, theirs, _PIECE):
            our_range, their_range = piece.ranges(size)
            tasks.append(_Task(item, size, piece, our_file, our_range, their_file, their_range))
    # In this order, the views of one storage are compared while a part of it is in memory.
    tasks.sort(
        key=lambda it: (it.our_file, it.our_range.start // _PIECE, it.their_file, it.their_range.start)
    )

    total = sum(ours.nbytes for _, ours, _ in sharded) + sum(side.nbytes for side, *_ in _batches(tasks))
    with progress("Comparing", total) as advance:
        for our_side, their_side, batch in _batches(tasks):
            our_side.read(first)
            their_side.read(second)
            _compare_batch(batch, findings)
            advance(our_side.nbytes)
        for item, ours, theirs in sharded:
            for a, b in zip(_in_order(ours, first), _in_order(theirs, second), strict=True):
                findings.compare(item, a, b)
                advance(len(a))
    return findings.unequal


class _Findings:
    def __init__(self, measure: bool) -> None:
        self.unequal: Unequal = {}
        self._measure = measure

    def is_settled(self, item: Item) -> bool:
        return not self._measure and item in self.unequal

    def compare(self, item: Item, ours: bytes | bytearray, theirs: bytes | bytearray) -> None:
        if ours != theirs:
            found = _largest_difference(ours, theirs, item.tensor.get("dtype")) if self._measure else None
            so_far = self.unequal.get(item) or 0.0
            self.unequal[item] = (
                found if found is None or not (found < so_far or math.isnan(so_far)) else so_far
            )


def _batches(tasks: list[_Task]) -> Iterator[tuple[_Side, _Side, list[tuple[_Task, _Stretch, _Stretch]]]]:
    ours, theirs, batch = _Side(), _Side(), []
    for task in tasks:
        our_stretch = ours.add(task.our_file, task.our_range)
        batch.append((task, our_stretch, theirs.add(task.their_file, task.their_range)))
        if max(ours.nbytes, theirs.nbytes) >= _BATCH or task is tasks[-1]:
            yield ours, theirs, batch
            ours, theirs, batch = _Side(), _Side(), []


def _compare_batch(batch: list[tuple[_Task, _Stretch, _Stretch]], findings: _Findings) -> None:
    for (ours, theirs), group in itertools.groupby(batch, lambda each: each[1:]):
        are_equal = ours.data == theirs.data
        for task, *_ in group:
            piece = task.piece
            is_in_step = piece.ours - ours.start == piece.theirs - theirs.start and all(
                axis.ours == axis.theirs for axis in piece.axes
            )
            if not (are_equal and is_in_step):
                elements = _elements(piece, task.itemsize, ours, theirs)
                while not findings.is_settled(task.item) and (pair := next(elements, None)):
                    findings.compare(task.item, *pair)


def _elements(piece: Piece, itemsize: int, ours: _Stretch, theirs: _Stretch) -> Iterator[tuple[bytes, bytes]]:
    """Yield the bytes of both sides' elements, a bounded number at a time."""
    import numpy as np

    shape, our_strides, their_strides = piece.layout()
    arrays: list[Any] = [
        np.ndarray(shape, f"V{itemsize}", ours.data, piece.ours - ours.start, our_strides),
        np.ndarray(shape, f"V{itemsize}", theirs.data, piece.theirs - theirs.start, their_strides),
    ]
    count = min(max(_GATHERED // itemsize, 1), math.prod(shape))
    for a, b in np.nditer(arrays, ["external_loop", "buffered"], buffersize=count):
        yield a.tobytes(), b.tobytes()


def _in_order(stored: StoredArray, files: Files) -> Iterator[bytearray]:
    elements, step = elements_of(stored, files), _BATCH + -_BATCH % stored.itemsize
    for start in range(0, stored.nbytes, step):
        elements.copy_to(memoryview(data := bytearray(min(step, stored.nbytes - start))), start)
        yield data


def _largest_difference(first: bytes | bytearray, second: bytes | bytearray, dtype: Any) -> float | None:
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
