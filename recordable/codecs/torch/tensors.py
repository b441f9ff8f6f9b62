"""Tensors and parameters."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from recordable.checkpoint.manifest import checksum
from recordable.checkpoint.plan import CHUNK, File
from recordable.checkpoint.records import Node, Tagged, tag_of
from recordable.codecs.torch import private
from recordable.codecs.torch.boxes import fill_box
from recordable.codecs.torch.memory import copy_into, is_ordinary, memory_of, row_major_bytes, storage_bytes
from recordable.codecs.torch.values import constant, constant_name, device_for
from recordable.engine.codec import Apply, Unstorable, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder
from recordable.engine.fills import TIED_BUT_DIFFERENT, Fill
from recordable.engine.memory import memory_at
from recordable.engine.packing import Array
from recordable.engine.restorer import Restorer, keep
from recordable.engine.unpacking import ArrayCodec, Span
from recordable.feedback import warn
from recordable.paths import TreePath
from stores.pages import ask_for_huge_pages

__all__ = ["is_ordinary"]

SAFETENSORS = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
} | {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}

_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, nn.Parameter)
_NAMES: dict[torch.dtype, str] = {
    each: constant_name(each) for each in vars(torch).values() if type(each) is torch.dtype
}
_STORAGE_START = 4096
"""Off the CPU, addresses are counted within each storage, from any aligned number but 0."""


def is_tensor_node(node: Node) -> bool:
    return str(tag_of(node)).startswith(("torch.", "keras.member")) and "dtype" in node


def describe(tensor: torch.Tensor, node: Tagged, encoder: Encoder) -> None:
    """What every kind of tensor has besides its shape and its elements."""
    node["dtype"] = _NAMES[tensor.dtype]
    if type(tensor) is nn.Parameter:
        node["parameter"] = True
    elif type(tensor) is not torch.Tensor and not nn.parameter.is_lazy(tensor):
        node["class"] = encoder.name(type(tensor))
    if tensor.requires_grad:
        node["requires_grad"] = True
        if private.has_gradient_hooks(tensor):
            warn("Hooks on tensors are not stored: after `load`, register them again. `restore` keeps them.")
    if not tensor.is_cpu:
        node["device"] = str(tensor.device)
    if attributes := vars(tensor):
        node["attributes"] = encoder.encode_fields(attributes)


def dress(tensor: torch.Tensor, node: Tagged, decoder: Decoder) -> torch.Tensor:
    """The inverse of `describe`."""
    requires_grad = node.get("requires_grad", False)
    if "parameter" in node:
        tensor = nn.Parameter(tensor, requires_grad)
    elif "class" in node:
        cls = decoder.importer.resolve_class(node["class"], torch.Tensor)
        tensor = private.as_subclass(cls, tensor, requires_grad)
    elif requires_grad:
        tensor.requires_grad_()
    if "attributes" in node:
        vars(decoder.remember(node, tensor)).update(decoder.decode_fields(node["attributes"]))
    return tensor


@codec
class TensorCodec(ArrayCodec):
    tag = "torch.tensor"
    types = (torch.Tensor,)
    takes_subclasses = True
    allocates_spans = True
    checks_ties = True

    def encode(self, obj: torch.Tensor, node: Tagged, encoder: Encoder) -> None:
        if not is_ordinary(obj):
            special = next((each for each in special_codecs if each.accepts(obj)), None)
            if special is None:
                kind = obj.layout if type(obj) in _PLAIN else type(obj).__name__
                raise Unstorable(
                    f"it is a {kind} tensor, whose elements are not in its storage", is_essential=True
                )
            encoder.delegate(special, obj, node)
            return
        describe(obj, node, encoder)
        node["shape"] = list(obj.shape)
        array = array_of(
            obj.resolve_conj().resolve_neg() if obj.is_conj() or obj.is_neg() else obj, node, encoder
        )
        if type(obj) is not torch.Tensor and isinstance(obj, nn.Parameter):
            array.is_frozen = not obj.requires_grad
            encoder.tie(node, obj, lambda: _content(array))
        encoder.add_array(array)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        return dress(decoder.array(node), node, decoder)

    def restore(self, live: torch.Tensor, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        if not is_tensor_node(node):
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        if nn.parameter.is_lazy(live) and "shape" not in node:
            return keep(live)
        if nn.parameter.is_lazy(live):
            restorer.fills.add(Fill(node, lambda tensor: _take_on(live, tensor)))
        elif _is_placeholder(live, node):  # It grows only once all is read, so an earlier step still fits.
            read: list[torch.Tensor] = []
            restorer.fills.add(Fill(node, lambda tensor: read.append(tensor.clone())))
            restorer.in_place(live, lambda: _take_on(live, read.pop()))
        elif problem := misfit(live, node):
            restorer.mismatch(live, path, problem)
        elif not live.is_meta:
            _plan_copy(live, node, path, restorer)
        return keep(live)

    def itemsize(self, node: Tagged) -> int:
        return int(constant(node["dtype"]).itemsize)

    def device(self, node: Tagged, decoder: Decoder) -> str:
        return device_for(node.get("device", "cpu"), decoder)

    def allocate(self, node: Tagged, nbytes: int) -> tuple[Any, memoryview]:
        shape = node["shape"]
        tensor = torch.empty(shape[0] if len(shape) == 1 else shape, dtype=_dtype(node), device=_CPU)
        ask_for_huge_pages(address := tensor.data_ptr(), nbytes)
        return tensor, memory_at(address, nbytes, tensor)

    def allocate_span(self, nbytes: int) -> Span:
        tensor, memory = self.allocate({"shape": [nbytes], "dtype": "uint8"}, nbytes)
        return Span(memory, {"cpu": tensor})

    def view(self, node: Tagged, span: Span, offset: int, strides: Sequence[int] | None, device: str) -> Any:
        if "cpu" not in span.owners:
            span.owners["cpu"] = torch.frombuffer(span.memory, dtype=torch.uint8)
        if device not in span.owners:
            span.owners[device] = span.owners["cpu"].to(device)
        view = torch.empty(0, dtype=_dtype(node), device=device)
        steps = [stride // view.itemsize for stride in strides or ()]
        return view.set_(span.owners[device].untyped_storage(), offset // view.itemsize, node["shape"], steps)

    def arranged(self, array: Any, strides: Sequence[int] | None, device: str) -> Any:
        if strides is None:
            return array.to(device)
        steps = [stride // array.itemsize for stride in strides]
        result = torch.empty_strided(array.shape, steps, dtype=array.dtype, device=device)
        copy_into(array, result)
        return result


special_codecs: list[Any] = []
"""For tensors that are not ordinary. Each has an `accepts(tensor)`."""


def _dtype(node: Tagged) -> torch.dtype:
    dtype = constant(node["dtype"])
    if type(dtype) is not torch.dtype or node["dtype"].startswith("q"):
        raise ValueError(f"{dtype} is not the type of an ordinary tensor")
    return dtype


def array_of(tensor: torch.Tensor, node: Tagged, encoder: Encoder) -> Array:
    itemsize, address = tensor.itemsize, tensor.data_ptr()
    name, dtype = encoder.array_name(), SAFETENSORS.get(node["dtype"])
    storage, is_contiguous, is_cpu = tensor.untyped_storage(), tensor.is_contiguous(), tensor.is_cpu
    nbytes = tensor.nbytes
    data = memory_at(address, nbytes, storage) if is_cpu and is_contiguous else row_major_bytes(tensor)
    array = Array(node, encoder.draft, name, dtype, node["shape"], itemsize, data)
    if not is_contiguous or (1 in node["shape"] and _is_channels_last(tensor)):
        array.strides = [stride * itemsize for stride in tensor.stride()]
    start = int(tensor.storage_offset()) * itemsize
    if nbytes and start + (nbytes if is_contiguous else array.bounds()[1]) > storage.nbytes():
        raise Unstorable("its storage has been freed or shrunk", is_essential=True)
    if is_cpu:
        array.address = 0 if address % itemsize else address
        return array
    if tensor.is_cuda:  # Other threads do the copying, and know nothing of this one's stream.
        torch.cuda.current_stream(tensor.device).synchronize()
    array.device = f"{tensor.device} {id(storage)}"
    array.address = _STORAGE_START + start
    array.memory = lambda at, size: row_major_bytes(storage_bytes(storage)[at - _STORAGE_START :][:size])
    return array


def _is_channels_last(tensor: torch.Tensor) -> bool:
    """A 1x1 kernel is contiguous in both formats, yet its strides choose the convolution's algorithm."""
    return tensor.ndim in (4, 5) and tensor.stride(-1) > 1 and tensor.stride(1) == 1


def _content(array: Array) -> Hashable:
    size = array.data.nbytes
    return checksum(File("", [array.data], size).chunks(memoryview(bytearray(min(size, CHUNK)))))


def meta_misfit(live: torch.Tensor, node: Tagged) -> str | None:
    if live.is_meta == (node.get("device") == "meta"):
        return None
    if live.is_meta:
        return "the target is on the meta device: call `to_empty` first"
    return "the stored tensor is on the meta device, and has no values"


def misfit(live: torch.Tensor, node: Tagged) -> str | None:
    """Why the stored tensor cannot be copied into the live one."""
    if node["$"] == "torch.lazy":
        return "stored before it was initialised, but the target has been"
    if (shape := shape_of(live)) != node["shape"]:
        return f"stored with shape {node['shape']}, but the target has {shape}"
    if (layout := node.get("layout", "strided")) != constant_name(live.layout):
        return f"stored as {layout}, but the target is {constant_name(live.layout)}"
    dtype = constant(node["dtype"])
    if dtype != live.dtype and not _can_cast(dtype, live.dtype):
        return f"stored as {dtype}, but the target has {live.dtype}"
    if live.is_quantized and (node["parts"]["axis"] is None) != (live.qscheme() == torch.per_tensor_affine):
        return f"stored with another kind of quantization than {live.qscheme()}"
    if is_ordinary(live) and 0 in live.stride() and live.numel():
        stored = node.get("strides") or [1] * live.ndim
        if any(
            size > 1 and was and not now for size, was, now in zip(shape, stored, live.stride(), strict=True)
        ):
            return "the target is an expanded tensor, which cannot hold different values; clone it"
    return meta_misfit(live, node)


def shape_of(tensor: torch.Tensor) -> list[Any]:
    """Of a nested tensor, the shapes of its items."""
    return [list(item.shape) for item in tensor.detach().unbind()] if tensor.is_nested else list(tensor.shape)


def _can_cast(stored: torch.dtype, live: torch.dtype) -> bool:
    """Floating-point values may be rounded, but no number may become another."""
    if any(_NAMES[each][0] == "q" for each in (stored, live)) or not torch.can_cast(stored, live):
        return False
    if live.is_floating_point or live.is_complex or stored is torch.bool:
        return True
    return (
        torch.iinfo(live).min <= torch.iinfo(stored).min and torch.iinfo(stored).max <= torch.iinfo(live).max
    )


def _plan_copy(live: torch.Tensor, node: Tagged, path: TreePath, restorer: Restorer) -> None:
    is_same_dtype = node["dtype"] == _NAMES[live.dtype]
    if not is_same_dtype:
        restorer.different(path)
    # The entries of a `state_dict` are other objects than the weights, over the same memory.
    elements = is_ordinary(live) and (live.device, live.data_ptr(), live.dtype, live.shape, live.stride())
    if (other := restorer.fills.source_of(live, node, elements)) is not node:
        first, second = Decoder(restorer.source, device="cpu").load([other, node])
        if not _have_same_values(first, second):
            restorer.mismatch(live, path, TIED_BUT_DIFFERENT)
        return
    if "chunks" in node:
        fill_box(live, [0] * live.dim(), node, restorer.fills)
        return
    assign = functools.partial(copy_into, target=live)
    is_direct = is_same_dtype and live.is_cpu and is_ordinary(live) and live.is_contiguous()
    if is_direct and not (live.is_conj() or live.is_neg()):
        restorer.fills.add(Fill(node, assign, memory_of(live), live.data_ptr()))
        if not live.is_inference():  # Autograd must learn that values it may have saved are gone.
            restorer.fills.before_running(lambda: torch.autograd.graph.increment_version(live))
    else:
        restorer.fills.add(Fill(node, assign))


def _have_same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (
        first.dtype == second.dtype and is_ordinary(first) and is_ordinary(second)
    ):  # Not every dtype has `==`.
        first, second = (each.detach().contiguous() for each in (first, second))
        return torch.equal(*(storage_bytes(each.clone().untyped_storage()) for each in (first, second)))
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _is_placeholder(live: torch.Tensor, node: Tagged) -> bool:
    """`torch.empty(0)`, or `torch.empty(0, width)`, stands for state that has not been created yet."""
    if node["$"] != TensorCodec.tag or live.numel() or live.requires_grad:
        return False
    return shape_of(live) in ([0], [0, *node["shape"][1:]])


def _take_on(live: Any, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(live):
        live.materialize(tensor.shape, dtype=tensor.dtype)
        copy_into(tensor, live)
    else:
        live.data = tensor.to(live.device)
