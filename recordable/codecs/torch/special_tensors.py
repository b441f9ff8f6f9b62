"""Tensors whose elements are not simply in their storage. Each is stored as ordinary parts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from recordable.checkpoint.records import Tagged
from recordable.codecs.torch import private
from recordable.codecs.torch.memory import storage_bytes
from recordable.codecs.torch.tensors import describe, dress, shape_of, special_codecs
from recordable.codecs.torch.values import constant, constant_name, device_for
from recordable.engine.codec import Codec, Unstorable, add
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder


class SpecialCodec(Codec):
    def accepts(self, tensor: torch.Tensor) -> bool:
        raise NotImplementedError

    def split(self, tensor: Any, node: Tagged) -> dict[str, Any]:
        """The parts to store. Plain facts go straight into the node."""
        raise NotImplementedError

    def join(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        raise NotImplementedError

    def encode(self, obj: torch.Tensor, node: Tagged, encoder: Encoder) -> None:
        describe(obj, node, encoder)
        node["parts"] = encoder.encode_fields(self.split(obj, node))

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        device = device_for(node.get("device", "cpu"), decoder)
        return dress(self.join(decoder.decode_fields(node["parts"]), node, device), node, decoder)


def _has_own_storage(tensor: torch.Tensor) -> bool:
    return not private.has_own_dispatch(type(tensor))


class LazyCodec(SpecialCodec):
    tag = "torch.lazy"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return nn.parameter.is_lazy(tensor)

    def split(self, tensor: Any, node: Tagged) -> dict[str, Any]:
        node["of"] = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        return {}

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        cls: Any = nn.UninitializedParameter if node["of"] == "parameter" else nn.UninitializedBuffer
        device = device_for(node.get("device", "cpu"), decoder)
        tensor = cls(node.get("requires_grad", False), device, constant(node["dtype"]))
        vars(tensor).update(decoder.decode_fields(node.get("attributes", {})))
        return tensor


class MetaCodec(SpecialCodec):
    tag = "torch.meta"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta and tensor.layout is torch.strided and _has_own_storage(tensor)

    def split(self, tensor: Any, node: Tagged) -> dict[str, Any]:
        node["shape"] = list(tensor.shape)
        return {"stride": list(tensor.stride())}

    def join(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        return torch.empty_strided(
            node["shape"], parts["stride"], dtype=constant(node["dtype"]), device="meta"
        )


class QuantizedCodec(SpecialCodec):
    tag = "torch.quantized"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_quantized

    def split(self, tensor: Any, node: Tagged) -> dict[str, Any]:
        node["shape"] = list(tensor.shape)
        parts = {"values": tensor.contiguous().int_repr()}
        if tensor.qscheme() == torch.per_tensor_affine:
            return parts | {"scale": tensor.q_scale(), "zero": tensor.q_zero_point(), "axis": None}
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return parts | {"scale": scale, "zero": zero, "axis": tensor.q_per_channel_axis()}

    def join(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        values = parts["values"].cpu().reshape(-1).view(torch.uint8)
        if math.prod(node["shape"]) > 4 * len(values):
            raise ValueError("a quantized tensor has fewer values than its shape says")
        dtype = constant(node["dtype"])
        tensor = private.empty_quantized(node["shape"], dtype, parts["scale"], parts["zero"], parts["axis"])
        storage_bytes(tensor.untyped_storage()).zero_()[: len(values)] = values
        return tensor.to(device)


class SparseCodec(SpecialCodec):
    tag = "torch.sparse"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return constant_name(tensor.layout).startswith("sparse") and _has_own_storage(tensor)

    def split(self, tensor: Any, node: Tagged) -> dict[str, Any]:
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

    def join(self, parts: dict[str, Any], node: Tagged, device: str) -> Any:
        # Unchecked indices would let a stored file make torch read outside its memory.
        common: dict[str, Any] = {"size": node["shape"], "device": device, "check_invariants": True}
        if node["layout"] == "sparse_coo":
            return torch.sparse_coo_tensor(**parts, **common)
        indices = parts["compressed"], parts["plain"]
        return torch.sparse_compressed_tensor(
            *indices, parts["values"], layout=constant(node["layout"]), **common
        )


class NestedCodec(SpecialCodec):
    tag = "torch.nested"

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.is_nested

    def encode(self, obj: torch.Tensor, node: Tagged, encoder: Encoder) -> None:
        node["layout"], node["requires_grad"] = constant_name(obj.layout), obj.requires_grad
        node["dtype"], node["shape"] = constant_name(obj.dtype), shape_of(obj)
        if obj.layout is torch.jagged and not all(type(size) is int for size in obj.shape[2:]):
            raise Unstorable("it is a jagged tensor that has been transposed", is_essential=True)
        node["items"] = encoder.encode_items(obj.detach().unbind())

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        items = [decoder.decode(item) for item in node["items"]]
        return torch.nested.nested_tensor(
            items, layout=constant(node["layout"]), requires_grad=node["requires_grad"]
        )


for _codec in (LazyCodec(), NestedCodec(), MetaCodec(), QuantizedCodec(), SparseCodec()):
    add(_codec)
    special_codecs.append(_codec)
