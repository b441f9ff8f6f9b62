"""Tensors that stay in the source's files, and are read a few megabytes at a time as the checkpoint is written."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from recordable.checkpoint.plan import copy_part
from recordable.checkpoint.strided import boxes, copy_in_tiles
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Encoder
from recordable.engine.registry import route
from recordable.format.arrays import Box, reach, row_major
from recordable.format.dtypes import itemsize
from stores.pages import aligned_buffer

_BAND_BYTES = 32 << 20
_LARGEST_MAPPED = 16 << 20
_STORAGE_START = 4096
"""Addresses are counted within each storage, from any aligned number but 0."""


class SourceFile(NamedTuple):
    """A local file, as it was when it was first looked at."""

    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> SourceFile:
        status = os.stat(path)
        return cls(path, status.st_size, status.st_mtime_ns)

    def check_unchanged(self) -> None:
        if self.of(self.path) != self:
            raise OSError(f"{self.path} changed while it was being converted")


class Piece(NamedTuple):
    """A box of a tensor, as a view of a storage in a file. Everything but the box counts bytes."""

    file: SourceFile
    storage: int
    offset: int
    """Of its first element, within the storage."""
    strides: Sequence[int]
    box: Box


class FileTensor(NamedTuple):
    """It is saved as the tensor that it stands for. It is a tuple so that no pickle can set its fields."""

    dtype: str
    shape: Sequence[int]
    pieces: Sequence[Piece]
    requires_grad: bool = False
    is_parameter: bool = False

    @classmethod
    def dense(cls, file: SourceFile, start: int, dtype: str, shape: Sequence[int]) -> FileTensor:
        strides = row_major(shape, itemsize(dtype))
        return cls(dtype, shape, [Piece(file, start, 0, strides, Box([0] * len(shape), shape))])


class FileTensorCodec(Codec):
    tag = "torch.tensor"
    types = (FileTensor,)

    def stored_class(self, obj: FileTensor) -> type:
        import torch

        return torch.nn.Parameter if obj.is_parameter else torch.Tensor

    def encode(self, obj: FileTensor, node: Fields, encoder: Encoder) -> None:
        flags = {"parameter": obj.is_parameter, "requires_grad": obj.requires_grad}
        node |= {
            "dtype": obj.dtype,
            **{name: True for name in flags if flags[name]},
            "shape": list(obj.shape),
        }
        size, elements = itemsize(obj.dtype), _Elements(obj)
        is_in_order = all(_is_row_major(piece.box.sizes, piece.strides, size) for piece in obj.pieces)
        array = encoder.add_array(node, obj.shape, size, elements if is_in_order else _InBands(elements))
        array.is_frozen = not obj.requires_grad if obj.is_parameter else None
        if len(obj.pieces) == 1 and array.data.nbytes:  # It keeps its layout, and its ties to other views.
            file, storage, offset, strides, _ = obj.pieces[0]
            array.device, array.address = f"{file.path} {storage}", _STORAGE_START + offset
            array.strides = None if _is_row_major(obj.shape, strides, size) else strides
            start = storage - _STORAGE_START
            array.memory = lambda at, count: _Elements(FileTensor.dense(file, start + at, "uint8", [count]))


route(FileTensorCodec())


@dataclass(frozen=True)
class _Elements:
    """A `LazyPart` of a tensor's elements in row-major order. A file is only ever cut between two of them."""

    tensor: FileTensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.tensor.shape) * itemsize(self.tensor.dtype)

    def copy_to(self, target: memoryview, start: int) -> None:
        import numpy as np

        size = itemsize(self.tensor.dtype)
        flat = np.frombuffer(target, f"V{size}")
        for box, place in boxes(self.tensor.shape, start // size, len(flat)):
            for piece in self.tensor.pieces:
                _read_overlap(piece, box, flat[place].reshape(box.sizes))


class _InBands:
    """Even a few rows of a transposed tensor lie in all of its pages. So many are read at a time, and kept."""

    def __init__(self, elements: _Elements) -> None:
        self._elements, self.nbytes = elements, elements.nbytes
        self._band = 0, memoryview(b"")

    def copy_to(self, target: memoryview, start: int) -> None:
        (first, band), end = self._band, start + len(target)
        if not first <= start <= end <= first + len(band):
            size = min(max(_BAND_BYTES, len(target)), self.nbytes - start)
            first, band = start, band[:size] if len(band) >= size else aligned_buffer(size)
            self._band = 0, memoryview(b"")  # In case the read fails.
            self._elements.copy_to(band, first)
        copy_part(band, start - first, target)
        self._band = (first, band) if end < self.nbytes else (0, memoryview(b""))


def _read_overlap(piece: Piece, box: Box, elements: Any) -> None:
    """Fill as much of a box, whose `elements` are a NumPy array, as the piece has."""
    offset, slices = piece.storage + piece.offset, []
    for ours, theirs, stride in zip(box.slices, piece.box.slices, piece.strides, strict=True):
        first, end = max(ours.start, theirs.start), min(ours.stop, theirs.stop)
        if first >= end:
            return
        offset += (first - theirs.start) * stride
        slices.append(slice(first - ours.start, end - ours.start))
    _read(piece.file, offset, piece.strides, elements[(*slices, ...)])
    piece.file.check_unchanged()


def _read(file: SourceFile, offset: int, strides: Sequence[int], elements: Any) -> None:
    """Pages count as the process's memory for as long as they are mapped, so each map is small and brief."""
    import numpy as np

    _, extent = reach(elements.shape, strides, elements.itemsize)
    if extent > _LARGEST_MAPPED:
        axis = max(range(len(strides)), key=lambda each: (elements.shape[each] - 1) * strides[each])
        first, second = np.array_split(elements, 2, axis)
        _read(file, offset, strides, first)
        _read(file, offset + first.shape[axis] * strides[axis], strides, second)
        return
    file.check_unchanged()  # Mapping past the end of a file is an error that would not say why.
    before = offset % mmap.ALLOCATIONGRANULARITY
    with file.path.open("rb") as opened:
        memory = mmap.mmap(opened.fileno(), before + extent, offset=offset - before, access=mmap.ACCESS_READ)
    copy_in_tiles(np.ndarray(elements.shape, elements.dtype, memory, before, strides), elements)


def _is_row_major(shape: Sequence[int], strides: Sequence[int], size: int) -> bool:
    """The stride of an axis of length 1 means nothing, except that it marks a 1x1 kernel as `channels_last`."""
    steps = zip(shape, strides, row_major(shape, size), strict=True)
    is_channels_last = 1 in shape and len(shape) in (4, 5) and strides[-1] > strides[1] == size
    return not is_channels_last and all(length == 1 or ours == dense for length, ours, dense in steps)
