"""torch's own kinds of tensor whose elements are not simply in their storage. Each is stored as ordinary parts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from recordable.codecs.torch import private
from recordable.codecs.torch.adapter import TensorAdapter, add_adapter
from recordable.codecs.torch.memory import copy_elements, has_memory, plain, storage_bytes, unseen_by_autograd
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Decoder, Encoder, Matcher, Unstorable
from recordable.engine.plan import AsStored, Keep, Update, Value
from recordable.format.nodes import is_tensor
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath
from recordable.settings import resolve


def _has_own_storage(tensor: torch.Tensor) -> bool:
    return not private.has_own_dispatch(type(tensor))


class LazyAdapter(TensorAdapter):
    tag = "torch.lazy"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return nn.parameter.is_lazy(tensor)

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        node["of"] = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        return {}

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls: Any = nn.UninitializedParameter if node["of"] == "parameter" else nn.UninitializedBuffer
        tensor = cls(node.get("requires_grad", False), self.device(node, decoder), constant(node["dtype"]))
        vars(tensor).update(decoder.decode_fields(node.get("attributes", {})))
        return tensor

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        if not is_tensor(node):
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        if "shape" not in node:
            return Keep(live)
        return matcher.add(Update(path, live, _materialize, (AsStored(node),)))


def _materialize(live: Any, loaded: torch.Tensor) -> None:
    live.materialize(loaded.shape, dtype=loaded.dtype)
    copy_elements(loaded, live)


class MetaAdapter(TensorAdapter):
    tag = "torch.meta"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta and tensor.layout is torch.strided and _has_own_storage(tensor)

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        node["shape"] = list(tensor.shape)
        return {"stride": list(tensor.stride())}

    def unflatten(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        dtype = constant(node["dtype"])
        return torch.empty_strided(node["shape"], parts["stride"], dtype=dtype, device="meta")

    def copy_into(self, live: Any, loaded: Any) -> None:
        """It gets memory and stays the same object, so its ties hold, and so does an optimizer that has it."""
        chosen = resolve().device
        device = torch.get_default_device() if chosen is None else torch.device(chosen)
        real = torch.empty_like(plain(live), device="cpu" if device.type == "meta" else device)
        copy_elements(loaded, real)
        private.swap_contents(live, real.requires_grad_(live.requires_grad))


class QuantizedAdapter(TensorAdapter):
    tag = "torch.quantized"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_quantized

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        if not has_memory(tensor):
            raise Unstorable("its storage has been freed or shrunk", is_essential=True)
        node["shape"] = list(tensor.shape)
        parts = {"values": tensor.contiguous().int_repr()}
        if tensor.qscheme() == torch.per_tensor_affine:
            return parts | {"scale": tensor.q_scale(), "zero": tensor.q_zero_point(), "axis": None}
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return parts | {"scale": scale, "zero": zero, "axis": tensor.q_per_channel_axis()}

    def unflatten(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        values = parts["values"].cpu().reshape(-1).view(torch.uint8)
        if math.prod(node["shape"]) > 4 * len(values):
            raise ValueError("a quantized tensor has fewer values than its shape says")
        dtype = constant(node["dtype"])
        tensor = private.empty_quantized(node["shape"], dtype, parts["scale"], parts["zero"], parts["axis"])
        storage_bytes(tensor.untyped_storage()).zero_()[: len(values)] = values
        return tensor.to(device)

    def misfit(self, live: torch.Tensor, node: Tagged) -> str | None:
        if problem := super().misfit(live, node):
            return problem
        if not has_memory(live):
            return "the target has no memory for its elements"
        is_per_tensor = node.tag == self.tag and node["parts"].get("axis") is None
        if is_per_tensor != (live.qscheme() == torch.per_tensor_affine):
            return f"stored with another kind of quantization than {live.qscheme()}"
        return None

    def copy_into(self, live: Any, loaded: Any) -> None:
        if live.dtype in (torch.quint4x2, torch.quint2x4):  # `copy_` has no kernel for these.
            live.data = loaded
        else:
            super().copy_into(live, loaded)


class SparseAdapter(TensorAdapter):
    tag = "torch.sparse"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return constant_name(tensor.layout).startswith("sparse") and _has_own_storage(tensor)

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        node["shape"], node["layout"] = list(tensor.shape), constant_name(tensor.layout)
        tensor = tensor.detach()
        if tensor.layout is torch.sparse_coo:
            indices, values = private.sparse_coo_parts(tensor)
            return {"indices": indices, "values": values, "is_coalesced": tensor.is_coalesced()}
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return {
                "compressed": tensor.crow_indices(),
                "plain": tensor.col_indices(),
                "values": tensor.values(),
            }
        return {"compressed": tensor.ccol_indices(), "plain": tensor.row_indices(), "values": tensor.values()}

    def unflatten(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        # Unchecked indices would let a stored file make torch read outside its memory.
        common: dict[str, Any] = {"size": node["shape"], "device": device, "check_invariants": True}
        if node["layout"] == "sparse_coo":
            return torch.sparse_coo_tensor(**parts, **common)
        indices = parts["compressed"], parts["plain"]
        return torch.sparse_compressed_tensor(
            *indices, parts["values"], layout=constant(node["layout"]), **common
        )

    def copy_into(self, live: Any, loaded: Any) -> None:
        with unseen_by_autograd(live):
            if live.layout is not torch.sparse_coo:
                live.resize_as_sparse_(loaded)  # It may hold another number of values.
            live.copy_(loaded)


class NestedAdapter(TensorAdapter):
    tag = "torch.nested"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_nested

    def encode(self, obj: torch.Tensor, node: Fields, encoder: Encoder) -> None:
        node["layout"], node["requires_grad"] = constant_name(obj.layout), obj.requires_grad
        node["dtype"], node["shape"] = constant_name(obj.dtype), self.shape_of(obj)
        if obj.layout is torch.jagged and not all(type(size) is int for size in obj.shape[2:]):
            raise Unstorable("it is a jagged tensor that has been transposed", is_essential=True)
        node["items"] = encoder.encode_items(obj.detach().unbind())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        items = [decoder.decode(item) for item in node["items"]]
        return torch.nested.nested_tensor(
            items, layout=constant(node["layout"]), requires_grad=node["requires_grad"]
        )

    def flatten(self, tensor: Any, node: Fields) -> dict[str, Any]:
        return {"items": tensor.detach().unbind()}

    def shape_of(self, tensor: Any) -> list[Any]:
        return [list(item.shape) for item in tensor.detach().unbind()]

    def live_part(self, live: Any, name: str) -> Any:
        """Its attributes are its elements, which `items` has."""
        return {} if name == "attributes" else ABSENT

    def copy_into(self, live: Any, loaded: Any) -> None:
        with unseen_by_autograd(live):
            for item, value in zip(live.unbind(), loaded.unbind(), strict=True):
                item.copy_(value)


for _adapter in (SparseAdapter, QuantizedAdapter, MetaAdapter, NestedAdapter, LazyAdapter):
    add_adapter(_adapter())
