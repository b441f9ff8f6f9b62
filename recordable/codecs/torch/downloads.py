"""Copy tensors from an accelerator, for a save. The threads that write its files do this as they go."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

import torch

from recordable.checkpoint.plan import CHUNK, DevicePart, Piece, copy_part
from recordable.codecs.torch.memory import byte_range, copyable, current_stream, has_streams, memory_of
from recordable.engine.context import SaveContext


def device_bytes(tensor: torch.Tensor, context: SaveContext) -> DevicePart:
    """Return its elements in row-major order. Nothing is copied yet."""
    if (reader := context.readers.get(device := tensor.device)) is None:
        reader = context.readers[device] = _StreamReader(device) if has_streams(device) else _PlainReader()
    return DevicePart(reader, tensor.detach(), tensor.nbytes)


class _StreamReader:
    """Its copies follow the work that is queued on the stream on which the save was called."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._callers_stream = device, current_stream(device)

    def copy(self, pieces: Sequence[Piece]) -> None:
        if (stream := current_stream(self._device)) != self._callers_stream:  # Each thread has its own.
            self._callers_stream.synchronize()
        # torch keeps freed pinned memory for the next call, so this costs little.
        pinned = torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
        for batch in _batches(pieces):
            sizes = [len(piece.target) for piece in batch]
            for (source, start, target), room in zip(batch, pinned[: sum(sizes)].split(sizes), strict=True):
                room.copy_(byte_range(copyable(source), start, len(target)), non_blocking=True)
            stream.synchronize()
            _hand_out(memory_of(pinned), batch)


def _hand_out(memory: memoryview, batch: list[Piece]) -> None:
    offset = 0
    for piece in batch:
        copy_part(memory, offset, piece.target)
        offset += len(piece.target)


def _batches(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Group and cut the pieces into batches of one `CHUNK`."""
    batch, room = list[Piece](), CHUNK
    for source, start, target in pieces:
        while target:
            count = min(len(target), room)
            batch.append(Piece(source, start, target[:count]))
            start, target, room = start + count, target[count:], room - count
            if not room:
                yield batch
                batch, room = [], CHUNK
    if batch:
        yield batch


class _PlainReader:
    """It only ever calls `cpu()` on a whole tensor, in one thread at a time.

    MPS crashes under several threads and refuses unaligned addresses. XLA would compile a program for each slice.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._begun: dict[int, torch.Tensor] = {}
        """By the id of their source: the copies that are not yet read to their end."""

    def copy(self, pieces: Sequence[Piece]) -> None:
        for source, start, target in pieces:
            with self._lock:
                if (copy := self._begun.pop(id(source), None)) is None:
                    copy = copyable(source.cpu()).contiguous()
                if start + len(target) < copy.nbytes:
                    self._begun[id(source)] = copy
            copy_part(memory_of(copy), start, target)
