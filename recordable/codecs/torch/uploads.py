"""Read stored tensors into an accelerator's memory. While one batch is copied there, the next is read."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from recordable.checkpoint.handle import Checkpoint
from recordable.codecs.torch.memory import copyable, current_stream, memory_of
from recordable.codecs.torch.values import ordinary_dtype
from recordable.engine.codec import Upload
from recordable.format.arrays import Box

BATCH_BYTES = 128 << 20
"""Two buffers of this size are all the host memory that it takes, however large a tensor is."""

_ALIGNMENT = 16

_Batch = list[tuple[int, Upload]]
"""Uploads with their offsets in a buffer."""


def upload(uploads: Sequence[Upload], checkpoint: Checkpoint) -> None:
    """The copies follow the work on the current streams, and have finished on return."""
    uploads = sorted(filter(_size, uploads), key=lambda each: each.stored.chunks[0][:2])
    streams = [current_stream(device) for device in {each.target.device for each in uploads}]
    with torch.inference_mode():  # In which both kinds of tensor may be written to.
        batches = list(_batches(piece for each in uploads for piece in _cut(each)))
        size = max((offset + _size(last) for *_, (offset, last) in batches), default=0)
        buffers = [_pinned(size) for _ in batches[:2]]
        try:
            for batch, buffer in zip(batches, itertools.cycle(buffers)):
                _read(batch, buffer, checkpoint)
                _wait_for(streams)  # For the batch before, whose buffer the next read will overwrite.
                _start_copies(batch, buffer)
        finally:
            _wait_for(streams)


def _size(upload: Upload) -> int:
    return int(upload.target.numel() * upload.stored.itemsize)


def _cut(upload: Upload) -> Iterator[Upload]:
    """Yield boxes of it that each fit a batch."""
    if (size := _size(upload)) <= BATCH_BYTES:
        yield upload
        return
    stored, target, box = upload
    axis = next(axis for axis, length in enumerate(target.shape) if length > 1)
    step = max(BATCH_BYTES * target.shape[axis] // size, 1)
    starts = list(box.starts) if box else [0] * target.ndim
    for part in target.split(step, axis):
        yield from _cut(Upload(stored, part, Box(tuple(starts), tuple(part.shape))))
        starts[axis] += step


def _batches(uploads: Iterator[Upload]) -> Iterator[_Batch]:
    batch, used = _Batch(), 0
    for each in uploads:
        if used + (size := _size(each)) > BATCH_BYTES:
            yield batch
            batch, used = [], 0
        batch.append((used, each))
        used += size + -size % _ALIGNMENT
    if batch:
        yield batch


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size + -size % _ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=True)


def _read(batch: _Batch, buffer: torch.Tensor, checkpoint: Checkpoint) -> None:
    memory = memory_of(buffer)
    checkpoint.read((each.stored, memory[at : at + _size(each)], each.box) for at, each in batch)


def _start_copies(batch: _Batch, buffer: torch.Tensor) -> None:
    for offset, each in batch:
        dtype, target = ordinary_dtype(each.stored.dtype), each.target
        source = buffer[offset : offset + _size(each)].view(dtype).view(target.shape)
        if dtype == target.dtype:
            source, target = copyable(source), copyable(target)
        target.copy_(source, non_blocking=True)


def _wait_for(streams: Sequence[torch.Stream]) -> None:
    for stream in streams:
        stream.synchronize()
