"""A tensor's elements as bytes that a plan can write."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import torch

from recordable.checkpoint.plan import CHUNK, Part
from recordable.engine.memory import memory_at

_pinned = threading.local()


def row_major_bytes(tensor: torch.Tensor) -> Part:
    if tensor.is_cpu and tensor.is_contiguous():
        return memory_of(tensor)
    return _Copied(tensor.detach(), tensor.nbytes)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's own memory. It stays valid if the tensor's `data` is swapped."""
    return memory_at(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass(frozen=True)
class _Copied:
    """A tensor that is on another device or not contiguous, copied a few rows at a time."""

    tensor: torch.Tensor
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        rows = self.tensor.reshape(-1) if self.tensor.is_contiguous() else self.tensor.squeeze()
        row = self.nbytes // len(rows)
        rows = rows[start // row : -(-(start + len(target)) // row)].contiguous()
        source = storage_bytes(rows.untyped_storage())[rows.storage_offset() * rows.itemsize + start % row :]
        destination = torch.frombuffer(target, dtype=torch.uint8)
        if source.is_cuda and not destination.is_pinned():
            _through_pinned_memory(source, destination)
        else:
            destination.copy_(source[: len(target)])


def _through_pinned_memory(source: torch.Tensor, destination: torch.Tensor) -> None:
    if not hasattr(_pinned, "buffer"):
        _pinned.buffer = torch.empty(CHUNK, dtype=torch.uint8, device="cpu", pin_memory=True)
    for piece, target in zip(source[: len(destination)].split(CHUNK), destination.split(CHUNK), strict=True):
        target.copy_(_pinned.buffer[: len(piece)].copy_(piece))
