"""The elements of an ordinary tensor: as bytes that a plan can write, and as memory to copy into."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from recordable.checkpoint.plan import Part
from recordable.checkpoint.strided import Strided, boxes
from recordable.codecs.torch import private
from recordable.engine.memory import memory_at
from recordable.format.arrays import reach

PLAIN_TYPES = (torch.Tensor, nn.Parameter)

_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_WITH_STREAMS = ("cuda", "xpu")
_WITHOUT_ADDRESSES = ("lazy", "xla")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own storage, one by one."""
    is_subclass = type(tensor) not in PLAIN_TYPES
    if is_subclass and (nn.parameter.is_lazy(tensor) or private.has_own_dispatch(type(tensor))):
        return False
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory without a subclass, whose methods may answer anything about it."""
    return tensor if type(tensor) in PLAIN_TYPES else private.as_subclass(torch.Tensor, tensor, False)


def has_streams(device: torch.device) -> bool:
    """Whether copies between it and pinned memory can be queued, and waited for later."""
    return device.type in _WITH_STREAMS


def current_stream(device: torch.device) -> torch.Stream:
    stream: torch.Stream = torch.get_device_module(device).current_stream(device)
    return stream


def has_addresses(tensor: torch.Tensor) -> bool:
    """On a device that only records operations, nothing tells which tensors share memory."""
    return tensor.is_cpu or tensor.is_cuda or tensor.device.type not in _WITHOUT_ADDRESSES


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its storage holds all of its elements. torch itself reads past a freed one, and crashes."""
    if not (tensor.numel() and has_addresses(tensor)):
        return True
    if not private.has_storage(tensor) or private.is_zero_tensor(tensor):
        return False
    if tensor.is_cpu and not tensor.data_ptr():
        return False
    count = tensor.numel() if tensor.is_contiguous() else reach(tensor.shape, tensor.stride(), 1)[1]
    per_byte = _PER_BYTE.get(tensor.dtype, 1)
    return (tensor.storage_offset() + count) * tensor.itemsize <= tensor.untyped_storage().nbytes() * per_byte


def start_together(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are known to begin at one address."""
    if not all(is_ordinary(each) and has_addresses(each) for each in (first, second)):
        return False
    return plain(first).data_ptr() == plain(second).data_ptr()


def memory_in_place(tensor: torch.Tensor) -> tuple[int, memoryview] | None:
    """Return the address and bytes of a plain tensor whose elements lie in CPU memory as they are stored."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        start = storage.data_ptr()
    except RuntimeError:  # It has no storage, or one with no address.
        return None
    is_held = start and address + size <= start + storage.nbytes()
    return (address, memory_at(address, size, storage)) if is_held else None


@contextmanager
def unseen_by_autograd(target: torch.Tensor) -> Iterator[None]:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        yield


def copy_elements(source: torch.Tensor, target: torch.Tensor) -> None:
    """`copy_` into an ordinary tensor, whatever its strides and its dtype."""
    with unseen_by_autograd(target := plain(target)):
        if 0 in target.stride():  # `copy_` refuses to write an element twice.
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            source, target = source[once], target[once]
        if source.dtype == target.dtype and is_ordinary(source):
            source, target = copyable(plain(source)), copyable(target)
        target.copy_(source)


def have_same_elements(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two ordinary tensors. In one dtype they are compared by their bits, since not every dtype has `==`."""
    first, second = (
        torch.zeros(each.shape, dtype=each.dtype) if private.is_zero_tensor(each) else plain(each)
        for each in (first, second)
    )
    if first.shape != second.shape or not (has_memory(first) and has_memory(second)):
        return False
    first, second = (each.detach().resolve_conj().resolve_neg().cpu() for each in (first, second))
    if first.dtype == second.dtype:
        dense = (copyable(each).clone(memory_format=torch.contiguous_format) for each in (first, second))
        return torch.equal(*(storage_bytes(each.untyped_storage()) for each in dense))
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def row_major_bytes(tensor: torch.Tensor) -> Part:
    if tensor.is_cpu and tensor.is_contiguous():
        return memory_of(tensor)
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return _Copied(copyable(tensor.detach()), tensor.nbytes)
    tensor, size = tensor.squeeze(), tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    memory = memory_at(tensor.data_ptr(), reach(tensor.shape, strides, size)[1], tensor.untyped_storage())
    return Strided(np.ndarray(tensor.shape, f"V{size}", memory, 0, strides))


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes under a dtype that torch can copy, which it cannot for some of the narrow ones."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 and not tensor.is_neg() else tensor


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's own memory. It stays valid if the tensor's `data` is swapped."""
    return memory_at(tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage())


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def byte_range(tensor: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """Some of its bytes in row-major order, on its device. Of a strided one, just those elements are copied."""
    if not tensor.is_contiguous():
        source, (first, start) = tensor.squeeze(), divmod(start, tensor.itemsize)
        tensor = source.new_empty(-(-(start + count) // source.itemsize))
        for box, place in boxes(source.shape, first, len(tensor)):
            tensor[place].view(box.sizes).copy_(source[box.slices])
    whole = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return whole if count == tensor.nbytes else whole[start : start + count]


@dataclass(frozen=True)
class _Copied:
    """A tensor whose elements only torch can read, copied a few at a time."""

    tensor: torch.Tensor
    nbytes: int

    def copy_to(self, target: memoryview, start: int) -> None:
        torch.frombuffer(target, dtype=torch.uint8).copy_(byte_range(self.tensor, start, len(target)))
