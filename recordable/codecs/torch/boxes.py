"""Read any box of a stored tensor, however that was cut into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from recordable.checkpoint.records import Tagged
from recordable.codecs.torch.memory import memory_of
from recordable.codecs.torch.values import constant
from recordable.engine.fills import Fill, Fills

_LARGEST_STAGED = 32 << 20


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order."""

    file: int
    start: int
    offsets: Sequence[int]
    sizes: Sequence[int]


class _Overlap(NamedTuple):
    chunk: Chunk
    in_chunk: Sequence[int]
    in_target: Sequence[int]
    lengths: Sequence[int]


def chunks_of(node: Tagged) -> list[Chunk]:
    """An ordinary tensor is a single chunk."""
    shape = node["shape"]
    listed = node["chunks"] if "chunks" in node else [[*node["at"], [0] * len(shape), shape]]
    chunks = [Chunk(*each) for each in listed]
    if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(shape):
        raise ValueError("the chunks of a tensor do not add up to it")
    return chunks


def fill_box(target: torch.Tensor, offsets: Sequence[int], node: Tagged, fills: Fills) -> None:
    """Plan to fill `target` with the part of a stored tensor that starts at `offsets`."""
    overlaps = (
        list(_overlaps(chunks_of(node), offsets, target.shape, node["shape"])) if target.numel() else []
    )
    if sum(math.prod(overlap.lengths) for overlap in overlaps) != target.numel():
        raise ValueError("the chunks of a tensor do not cover it")
    for chunk, in_chunk, in_target, lengths in overlaps:
        part = target.detach()[_slices(in_target, lengths)]
        if chunk.sizes:
            _fill_rows(part, chunk, in_chunk, node, fills)
        else:
            _fill_rows(part.view(1), chunk._replace(sizes=[1]), [0], node, fills)


def _fill_rows(part: torch.Tensor, chunk: Chunk, start: Sequence[int], node: Tagged, fills: Fills) -> None:
    """Whole rows of the chunk are read: straight into place if they fit, otherwise a few at a time."""
    dtype, row_shape = constant(node["dtype"]), list(chunk.sizes[1:])
    row = math.prod(row_shape) * dtype.itemsize
    is_direct = (
        part.is_cpu and part.dtype == dtype and part.is_contiguous() and [*part.shape[1:]] == row_shape
    )
    columns = (slice(None), *_slices(start[1:], part.shape[1:]))
    first = start[0]
    for rows in part.split(len(part) if is_direct else max(1, _LARGEST_STAGED // row)):
        piece = {"$": "torch.tensor", "$in": node["$in"], "dtype": node["dtype"]}
        piece |= {"shape": [len(rows), *row_shape], "at": [chunk.file, chunk.start + first * row]}
        first += len(rows)

        def assign(stored: torch.Tensor, rows: torch.Tensor = rows) -> None:
            rows.copy_(stored[columns])

        fills.add(Fill(piece, assign, memory_of(rows), rows.data_ptr()) if is_direct else Fill(piece, assign))


def _slices(starts: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))


def _overlaps(
    chunks: list[Chunk], offsets: Sequence[int], sizes: Sequence[int], shape: Sequence[int]
) -> Iterator[_Overlap]:
    if list(sizes) == list(shape):  # A single process wants it all, and needs no planner.
        yield from (_Overlap(chunk, [0] * len(shape), chunk.offsets, chunk.sizes) for chunk in chunks)
        return

    from torch.distributed.checkpoint.metadata import (
        ChunkStorageMetadata,
        TensorProperties,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def box(offsets: Sequence[int], sizes: Sequence[int]) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))

    # The planner takes long over a thousand ranks' chunks, and most are ruled out by their rows alone.
    chunks = [each for each in chunks if -sizes[0] < offsets[0] - each.offsets[0] < each.sizes[0]]
    stored = TensorStorageMetadata(
        TensorProperties(), torch.Size(shape), [box(*chunk[2:]) for chunk in chunks]
    )
    by_offsets = {tuple(chunk.offsets): chunk for chunk in chunks}
    for item in create_read_items_for_chunk_list("", stored, [box(offsets, sizes)]):
        chunk = by_offsets[tuple(item.storage_index.offset or ())]
        yield _Overlap(chunk, item.storage_offsets, item.dest_offsets, item.lengths)
