"""Ordinary tensors and parameters, whose elements lie in their own storage. Other kinds go to their adapter."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from recordable.checkpoint.handle import Checkpoint
from recordable.checkpoint.plan import CHUNK, File
from recordable.codecs.torch import private
from recordable.codecs.torch.adapter import TENSOR, TensorAdapter
from recordable.codecs.torch.downloads import device_bytes
from recordable.codecs.torch.memory import (
    PLAIN_TYPES,
    copy_elements,
    has_addresses,
    has_memory,
    has_streams,
    have_same_elements,
    is_ordinary,
    memory_in_place,
    plain,
    row_major_bytes,
    storage_bytes,
)
from recordable.codecs.torch.metadata import NAMES, apply_metadata, defines_state, describe, encode_attributes
from recordable.codecs.torch.uploads import upload
from recordable.codecs.torch.values import ordinary_dtype
from recordable.engine.builder import Array, Fields
from recordable.engine.codec import Decoder, Encoder, Matcher, SharedMemory, Unstorable, Upload
from recordable.engine.elements import Elements
from recordable.engine.memory import memory_at
from recordable.engine.plan import AsStored, Update, Value
from recordable.engine.registry import codec, variant
from recordable.format.arrays import StoredArray
from recordable.format.manifest import checksum
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath
from stores.pages import ask_for_huge_pages

_CPU = torch.device("cpu")
_STORAGE_START = 4096
"""Off the CPU, addresses are counted within each storage, from any aligned number but 0."""

_OTHER = TensorAdapter()
"""For a live tensor of a kind that cannot be stored, which may still take an ordinary one's values."""


def adapter_of(tensor: torch.Tensor) -> TensorAdapter | None:
    """Return the adapter for a tensor that is not ordinary; None for one that is."""
    if is_ordinary(tensor):
        return None
    found = variant(TENSOR, tensor)
    return found if isinstance(found, TensorAdapter) else _OTHER


@codec
class TensorCodec(TensorAdapter):
    tag = TENSOR
    types: tuple[type, ...] = (torch.Tensor,)
    takes_subclasses = True
    allocates_shared = True

    def encode(self, obj: torch.Tensor, node: Fields, encoder: Encoder) -> None:
        if adapter := adapter_of(obj):
            if adapter is _OTHER:
                kind = obj.layout if type(obj) in PLAIN_TYPES else type(obj).__name__
                raise Unstorable(
                    f"it is a {kind} tensor, whose elements are not in its storage", is_essential=True
                )
            encoder.delegate(adapter, obj, node)
            return
        elements = obj
        if type(obj) not in PLAIN_TYPES:
            elements = plain(obj)
            if defines_state(type(obj)):
                encoder.retag(node, StatefulTensorCodec.tag)
        describe(obj, node, encoder)
        encode_attributes(obj, node, encoder)
        node["shape"] = list(elements.shape)
        array = add_elements(elements, node["shape"], node, encoder)
        if type(obj) is not torch.Tensor and isinstance(obj, nn.Parameter):
            array.is_frozen = not obj.requires_grad
            encoder.tie(node, obj, lambda: _content(array))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return apply_metadata(decoder.array(node), node, decoder)

    def match(self, live: torch.Tensor, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if adapter := adapter_of(live):
            return adapter.match(live, node, path, matcher)
        if has_tag(node, self.tag) and _is_placeholder(live, node):
            matcher.pair(live, node, path)  # It grows only once all is read, so an earlier step still fits.
            return matcher.add(Update(path, live, _take_on, (AsStored(node),)))
        if not has_memory(plain(live)):
            problem = "the target has no memory for its elements; give it some, or clone it"
            return matcher.mismatch(live, path, problem)
        return super().match(live, node, path, matcher)

    def misfit(self, live: torch.Tensor, node: Tagged) -> str | None:
        if (problem := super().misfit(live, node)) or 0 not in live.stride() or not live.numel():
            return problem
        stored = (node.array and node.array.strides) or [1] * live.ndim
        steps = zip(live.shape, stored, live.stride(), strict=True)
        if any(size > 1 and was and not now for size, was, now in steps):
            return "the target is an expanded tensor, which cannot hold different values; clone it"
        return None

    def elements_of(self, live: Any) -> Elements | None:
        if not (is_ordinary(live) and (own := plain(live)).numel() and has_addresses(own)):
            return None
        return Elements.at(own.data_ptr(), own.device, own, own.stride(), own.itemsize)

    def open_memory(self, live: Any, stored: StoredArray) -> tuple[int, memoryview] | None:
        if not is_ordinary(live) or stored.dtype != NAMES[live.dtype]:
            return None
        in_place = memory_in_place(live := plain(live))
        if in_place and not live.is_inference():
            # Autograd must learn that values it may have saved are gone.
            torch.autograd.graph.increment_version(live)
        return in_place

    def upload_target(self, live: Any) -> Any:
        if not (is_ordinary(live) and has_streams(live.device)):
            return None
        live = plain(live)
        return None if 0 in live.stride() or live.is_conj() or live.is_neg() else live

    def allocate_on(self, device: str, stored: StoredArray) -> Any:
        if not has_streams(torch.device(device)) or 0 in (stored.strides or ()):
            return None
        return _empty(stored.shape, stored.strides, ordinary_dtype(stored.dtype), device)

    def upload(self, uploads: Sequence[Upload], checkpoint: Checkpoint) -> None:
        upload(uploads, checkpoint)

    def copy_into(self, live: Any, loaded: Any) -> None:
        if adapter := adapter_of(live):
            adapter.copy_into(live, loaded)
        else:
            copy_elements(loaded, live)

    def live_part(self, live: Any, name: str) -> Any:
        return (adapter_of(live) or _OTHER).live_part(live, name)

    def are_equal(self, live: Any, loaded: Any) -> bool:
        if adapter := adapter_of(live):
            return adapter is not _OTHER and adapter.are_equal(live, loaded)
        return isinstance(loaded, torch.Tensor) and is_ordinary(loaded) and have_same_elements(live, loaded)

    def allocate(self, dtype: Any, shape: Sequence[int]) -> tuple[Any, memoryview]:
        tensor = torch.empty(shape[0] if len(shape) == 1 else shape, dtype=ordinary_dtype(dtype), device=_CPU)
        ask_for_huge_pages(address := tensor.data_ptr(), nbytes := tensor.nbytes)
        return tensor, memory_at(address, nbytes, tensor)

    def allocate_shared(self, nbytes: int) -> SharedMemory:
        tensor, memory = self.allocate("uint8", [nbytes])
        return SharedMemory(memory, {"cpu": tensor})

    def view(
        self,
        stored: StoredArray,
        shared: SharedMemory,
        offset: int,
        strides: Sequence[int] | None,
        device: str,
    ) -> Any:
        if not shared.owners:
            shared.owners["cpu"] = torch.frombuffer(shared.memory, dtype=torch.uint8)
        view = torch.empty(0, dtype=ordinary_dtype(stored.dtype), device=device)
        if not has_addresses(view):
            return self.view(stored, shared, offset, strides, "cpu").to(device)
        if device not in shared.owners:
            shared.owners[device] = shared.owners["cpu"].to(device)
        steps = [stride // view.itemsize for stride in strides or ()]
        storage = shared.owners[device].untyped_storage()
        return view.set_(storage, offset // view.itemsize, stored.shape, steps)

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        if strides is None:
            return array.to(device)
        copy_elements(array, result := _empty(array.shape, strides, array.dtype, device))
        return result


@codec
class StatefulTensorCodec(TensorCodec):
    """An ordinary tensor with a `state`. The tag keeps an earlier release from loading it without that."""

    tag = "torch.subclass"
    types = ()


def _empty(
    shape: Sequence[int], strides: Sequence[int] | None, dtype: torch.dtype, device: str
) -> torch.Tensor:
    if strides is None:
        return torch.empty(shape, dtype=dtype, device=device)
    steps = [stride // dtype.itemsize for stride in strides]
    return torch.empty_strided(shape, steps, dtype=dtype, device=device)


def add_elements(tensor: torch.Tensor, shape: Sequence[int], node: Fields, encoder: Encoder) -> Array:
    """Store the elements of a plain tensor, and note which other arrays they could overlap."""
    if (in_place := memory_in_place(tensor)) is None:
        tensor = _readable(tensor)
        if not tensor.is_cpu:
            return _add_from_device(tensor, shape, node, encoder)
    address, data = in_place or (tensor.data_ptr(), row_major_bytes(tensor))
    array = encoder.add_array(node, shape, size := tensor.itemsize, data)
    if not in_place or 1 in shape:
        array.strides = _strides(tensor)
    array.address = 0 if address % size else address
    return array


def _add_from_device(tensor: torch.Tensor, shape: Sequence[int], node: Fields, encoder: Encoder) -> Array:
    context = encoder.context
    array = encoder.add_array(node, shape, tensor.itemsize, device_bytes(tensor, context))
    if has_addresses(tensor):
        storage = tensor.untyped_storage()
        array.strides, array.device = _strides(tensor), f"{tensor.device} {id(storage)}"
        array.address = _STORAGE_START + int(tensor.storage_offset()) * tensor.itemsize
        array.memory = lambda at, n: device_bytes(storage_bytes(storage)[at - _STORAGE_START :][:n], context)
    return array


def _strides(tensor: torch.Tensor) -> list[int] | None:
    """In bytes. None if there is nothing to say."""
    if tensor.is_contiguous() and not _is_channels_last(tensor):
        return None
    return [stride * tensor.itemsize for stride in tensor.stride()]


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    if has_memory(tensor):
        return tensor.resolve_conj().resolve_neg()
    if private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    raise Unstorable("it has no storage, or one that has been freed or shrunk", is_essential=True)


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """A 1x1 kernel is contiguous in both formats, yet its strides choose the convolution's algorithm."""
    return tensor.ndim in (4, 5) and tensor.stride(-1) > 1 and tensor.stride(1) == 1


def _content(array: Array) -> Hashable:
    size = array.data.nbytes
    return checksum(File("", [array.data], size).chunks(memoryview(bytearray(min(size, CHUNK)))))


def _is_placeholder(live: torch.Tensor, node: Tagged) -> bool:
    """`torch.empty(0)`, or `torch.empty(0, width)`, stands for state that has not been created yet."""
    return not (live.numel() or live.requires_grad) and list(live.shape) in ([0], [0, *node["shape"][1:]])


def _take_on(live: torch.Tensor, loaded: torch.Tensor) -> None:
    live.data = loaded.detach().to(live.device, copy=True)
