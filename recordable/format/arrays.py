"""Where the elements of a stored array lie. Only this file knows the fields that say so."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from recordable.errors import damaged
from recordable.format.dtypes import itemsize as itemsize_of

Target: TypeAlias = tuple[int, memoryview]
"""An offset in a file, and the memory for the bytes from there on."""

PLACEMENT_FIELDS = frozenset(("at", "span", "chunks", "shared"))
"""They say where an array's bytes are, which is no part of its value."""

ARRAY_FIELDS = PLACEMENT_FIELDS | {"strides"}

_LARGEST_STAGED = 32 << 20
_LIMIT = 1 << 63


class Readable(Protocol):
    """The files of a checkpoint, by their paths in it."""

    @property
    def listing(self) -> Mapping[str, object]: ...

    def describe(self, path: str) -> str: ...

    def size(self, path: str) -> int: ...

    def read(self, wanted: Mapping[str, Sequence[Target]]) -> None: ...

    def read_whole(self, paths: Iterable[str]) -> dict[str, bytearray]: ...


class Box(NamedTuple):
    """A part of an array: the index of its first element, and its sizes."""

    starts: Sequence[int]
    sizes: Sequence[int]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(*self, strict=True))


class Chunk(NamedTuple):
    """A box of an array, with the place of its first element. No box means the whole array."""

    file: str
    offset: int
    box: Box | None = None


class Span(NamedTuple):
    """Bytes that several arrays are views of."""

    file: str
    offset: int
    nbytes: int


@dataclass(slots=True, eq=False)
class StoredArray:
    dtype: Any
    shape: Sequence[int]
    chunks: Sequence[Chunk]
    view: Span | None
    """What it is a view of, if it shares memory with other arrays."""
    strides: Sequence[int] | None
    """Its layout in memory, in bytes. Only a view has it in the file too; all others are row-major there."""
    itemsize: int
    nbytes: int

    @classmethod
    def parse(cls, fields: Mapping[str, Any], paths: Sequence[str], files: Readable) -> StoredArray:
        """Hold every size against the real files, before anything is allocated. Raises `ValueError`."""
        dtype, shape, strides = fields.get("dtype", "uint8"), fields.get("shape"), fields.get("strides")
        itemsize = itemsize_of(dtype) if type(dtype) is str else _record_size(dtype)
        nbytes = math.prod(shape := _naturals(shape)) * itemsize
        if "chunks" in fields:
            chunks = _parse_chunks(fields["chunks"], shape, itemsize, paths, files)
            shared = Span(*chunks[0][:2], nbytes) if chunks and fields.get("shared") else None
            return cls(dtype, shape, chunks, shared, None, itemsize, nbytes)
        index, offset = _naturals(fields["at"], 2)
        if index >= len(paths):
            raise ValueError("an array is in no tensor file")
        low, high, view = 0, nbytes, None
        if strides is not None:
            if type(strides) is not list or not all(
                type(step) is int and abs(step) < _LIMIT for step in strides
            ):
                raise ValueError("a stride is not a whole number")
            low, high = reach(shape, strides, itemsize)
        if "span" in fields:
            view = Span(paths[index], *_naturals(fields["span"], 2))
            if not view.offset <= offset + low <= offset + high <= view.offset + view.nbytes:
                raise ValueError("a view reaches outside its storage")
        elif strides is not None and not is_modest(high - low, nbytes):
            raise ValueError("an array's strides are out of proportion")
        if (view.offset + view.nbytes if view else offset + nbytes) > files.size(paths[index]):
            raise ValueError(f"an array ends after {paths[index]} does")
        return cls(dtype, shape, (Chunk(paths[index], offset),), view, strides, itemsize, nbytes)

    @property
    def run(self) -> Chunk | None:
        """Where its elements start, if they lie end to end in row-major order."""
        is_scattered = len(self.chunks) != 1 or (self.view is not None and self.strides is not None)
        return None if is_scattered else self.chunks[0]

    @property
    def strides_in_memory(self) -> Sequence[int]:
        """Those that it had when it was saved."""
        return self.strides or row_major(self.shape, self.itemsize)

    @property
    def strides_in_file(self) -> Sequence[int]:
        """Of an array that is stored in one chunk."""
        return (self.view and self.strides) or row_major(self.shape, self.itemsize)

    def storage(self) -> StoredArray:
        """Return the bytes that a view is of, as an array."""
        if self.chunks[0].box:
            return dataclasses.replace(self, view=None)
        file, offset, nbytes = self.view or Span(*self.chunks[0][:2], self.nbytes)
        return StoredArray("uint8", [nbytes], [Chunk(file, offset)], None, None, 1, nbytes)

    def read_box(self, batch: ReadBatch, target: memoryview, box: Box | None = None) -> None:
        """Have `batch` fill `target` with a box of the array, or all of it, in row-major order."""
        if len(target) != (self.nbytes if box is None else math.prod(box.sizes) * self.itemsize):
            raise ValueError(f"{self.dtype} has elements of another size here")
        if not target:
            return
        if box is None and (run := self.run):
            batch.add(run.file, run.offset, target)
            return
        import numpy as np

        whole = Box([0] * len(self.shape), self.shape)
        wanted, filled = box or whole, 0
        elements: Any = np.ndarray(wanted.sizes, f"V{self.itemsize}", target)
        for file, offset, held in self.chunks:
            if (common := _overlap(held := held or whole, wanted)) is None:
                continue
            strides = (self.view and self.strides) or row_major(held.sizes, self.itemsize)
            offset += sum(map(math.prod, zip(_within(common, held).starts, strides, strict=True)))
            batch.add_strided(file, offset, strides, elements[(*_within(common, wanted).slices, ...)])
            filled += math.prod(common.sizes)
        if filled != elements.size:
            raise damaged(self.chunks[0].file, "has chunks that do not cover their tensor once")


class ReadBatch:
    """Reads that are made together, so that they run in parallel and no block is fetched twice."""

    def __init__(self, files: Readable) -> None:
        self._files = files
        self._wanted: dict[str, list[Target]] = defaultdict(list)
        self._copies: list[tuple[Any, Any]] = []
        self._staged = 0

    def add(self, file: str, offset: int, target: memoryview) -> None:
        self._wanted[file].append((offset, target))

    def add_strided(self, file: str, offset: int, strides: Sequence[int], target: Any) -> None:
        """Fill a NumPy array: straight from the file if both sides are contiguous, else through a buffer."""
        import numpy as np

        low, high = reach(target.shape, strides, target.itemsize)
        dense = row_major(target.shape, target.itemsize)
        steps = zip(strides, dense, target.shape, strict=True)
        if target.flags.c_contiguous and all(ours == theirs or size == 1 for ours, theirs, size in steps):
            self.add(file, offset, target.reshape(-1).view(np.uint8).data)
        elif high - low > _LARGEST_STAGED and len(target) > 1 and strides[0] == max(map(abs, strides)):
            half = len(target) // 2
            self.add_strided(file, offset, strides, target[:half])
            self.add_strided(file, offset + half * strides[0], strides, target[half:])
        else:
            buffer = np.empty(high - low, np.uint8)
            self.add(file, offset + low, buffer.data)
            self._copies.append((target, np.ndarray(target.shape, target.dtype, buffer, -low, strides)))
            self._staged += len(buffer)
            if self._staged >= _LARGEST_STAGED:
                self.run()

    def run(self) -> None:
        """Read all that was added, checking every block that it touches."""
        self._files.read(self._wanted)
        for target, source in self._copies:
            target[...] = source
        self._wanted, self._copies, self._staged = defaultdict(list), [], 0


def has_elements(fields: Mapping[str, Any]) -> bool:
    return "at" in fields or "chunks" in fields


def check_claims(arrays: Iterable[StoredArray], files: Readable) -> set[str]:
    """Return the files that these arrays lie in, once it is known that no more is allocated than those hold."""
    claimed: dict[str, int] = defaultdict(int)
    spans: set[Span] = set()
    for array in arrays:
        if array.view in spans:
            continue
        if array.view:
            spans.add(array.view)
            array = array.storage()
        for file, _, box in array.chunks:
            claimed[file] += array.nbytes if box is None else math.prod(box.sizes) * array.itemsize
    for file, total in claimed.items():
        if total > files.size(file):
            raise damaged(files.describe(file), "is malformed (its records claim more bytes than it has)")
    return set(claimed)


def place(
    fields: dict[str, Any],
    file: int,
    offset: int,
    strides: Sequence[int] | None = None,
    span: tuple[int, int] | None = None,
) -> None:
    """Write into a new node where its elements are. `file` counts the record's tensor files."""
    if strides is not None:
        fields["strides"] = list(strides)
    fields["at"] = [file, offset]
    if span is not None:
        fields["span"] = list(span)


class Placement(NamedTuple):
    """What `place` has written into a node, on its way to another rank's node for the same array."""

    path: str
    offset: int
    strides: Sequence[int] | None
    span: tuple[int, int] | None

    @classmethod
    def of(cls, fields: Mapping[str, Any], paths: Sequence[str]) -> Placement:
        file, offset = fields["at"]
        return cls(paths[file], offset, fields.get("strides"), fields.get("span"))

    def put_in(self, fields: dict[str, Any], file: int) -> None:
        place(fields, file, self.offset, self.strides, self.span)


def place_chunks(fields: dict[str, Any], chunks: Iterable[tuple[int, int, Box]], *, are_shared: bool) -> None:
    """Like `place`, for an array of which several ranks each write a box."""
    fields["chunks"] = [(file, offset, *box) for file, offset, box in chunks]
    if are_shared:
        fields["shared"] = True


def row_major(shape: Sequence[int], itemsize: int) -> list[int]:
    """Return the strides of a contiguous array."""
    return [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return the range of bytes that an array touches, relative to its first element."""
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    if 0 in shape:
        return 0, 0
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + itemsize


def is_modest(extent: int, nbytes: int) -> bool:
    """Whether keeping the space between an array's elements costs little."""
    return extent <= 4 * nbytes + (64 << 10)


def _naturals(value: Any, count: int | None = None) -> list[int]:
    if type(value) is not list or (count is not None and len(value) != count):
        raise ValueError("an array's sizes are missing")
    for number in value:
        if type(number) is not int or not 0 <= number < _LIMIT:
            raise ValueError("a size is not a natural number")
    return value


def _record_size(dtype: object) -> int:
    """Of a structured NumPy dtype."""
    return _naturals([dtype.get("itemsize") if isinstance(dtype, dict) else None])[0]


def _parse_chunks(
    listed: Any, shape: list[int], itemsize: int, paths: Sequence[str], files: Readable
) -> list[Chunk]:
    if type(listed) is not list or not all(type(each) is list and len(each) == 4 for each in listed):
        raise ValueError("a tensor's chunks are not a list of boxes")
    chunks, total = [], 0
    for index, offset, starts, sizes in listed:
        _naturals([index, offset])
        box = Box(tuple(_naturals(starts, len(shape))), tuple(_naturals(sizes, len(shape))))
        total += (count := math.prod(sizes))
        if index >= len(paths) or offset + count * itemsize > files.size(paths[index]):
            raise ValueError("a chunk ends after its file does")
        if any(start + size > whole for start, size, whole in zip(starts, sizes, shape, strict=True)):
            raise ValueError("a chunk lies outside its tensor")
        chunks.append(Chunk(paths[index], offset, box))
    if total != math.prod(shape):
        raise ValueError("the chunks of a tensor do not add up to it")
    return chunks


def _overlap(first: Box, second: Box) -> Box | None:
    starts, sizes = [], []
    for start, size, other_start, other_size in zip(*first, *second, strict=True):
        starts.append(max(start, other_start))
        sizes.append(min(start + size, other_start + other_size) - starts[-1])
        if sizes[-1] <= 0:
            return None
    return Box(starts, sizes)


def _within(inner: Box, outer: Box) -> Box:
    starts = [start - origin for start, origin in zip(inner.starts, outer.starts, strict=True)]
    return Box(starts, inner.sizes)
