"""A tensor's elements as bytes that a plan can write."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import torch
from torch import nn

from recordable.checkpoint.plan import CHUNK, Part
from recordable.codecs.torch import private
from recordable.engine.memory import memory_at

_pinned = threading.local()


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own storage, one by one."""
    is_subclass = type(tensor) not in (torch.Tensor, nn.Parameter)
    if is_subclass and (nn.parameter.is_lazy(tensor) or private.has_own_dispatch(type(tensor))):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def copy_into(source: torch.Tensor, target: torch.Tensor) -> None:
    """`copy_` for every kind of tensor, unseen by autograd."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.is_nested:
            for item, value in zip(target.unbind(), source.unbind(), strict=True):
                item.copy_(value)
            return
        if target.dtype in (torch.quint4x2, torch.quint2x4):  # `copy_` has no kernel for these.
            target.data = source
            return
        if is_ordinary(target):
            if 0 in target.stride():  # `copy_` refuses to write an element twice.
                once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
                source, target = source[once], target[once]
            if source.dtype == target.dtype:
                source, target = _copyable(source), _copyable(target)
        elif target.layout not in (torch.strided, torch.sparse_coo):
            target.resize_as_sparse_(source)  # It may hold another number of values.
        target.copy_(source)


def row_major_bytes(tensor: torch.Tensor) -> Part:
    if tensor.is_cpu and tensor.is_contiguous():
        return memory_of(tensor)
    return _Copied(_copyable(tensor.detach()), tensor.nbytes)


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes under a dtype that torch can copy, which it cannot for some of the narrow ones."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 and not tensor.is_neg() else tensor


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
