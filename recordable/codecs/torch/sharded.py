"""`DTensor`s. Each rank stores its own shards, and a single process loads them as one ordinary tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from recordable.checkpoint.records import Node, Tagged
from recordable.codecs.torch import tensors
from recordable.codecs.torch.boxes import chunks_of, fill_box
from recordable.codecs.torch.values import constant, constant_name
from recordable.engine import joining
from recordable.engine.codec import Apply, add
from recordable.engine.decoder import Decoder
from recordable.engine.drafts import Draft
from recordable.engine.encoder import Encoder
from recordable.engine.fills import Fill, Fills
from recordable.engine.packing import Array
from recordable.engine.restorer import Restorer, keep
from recordable.engine.unpacking import extent_of
from recordable.errors import UnsupportedError
from recordable.paths import TreePath, show


@dataclass(frozen=True)
class Shard:
    """This rank's part of a tensor. Rank 0 adds the `chunks` to the node, once it knows where they all are."""

    node: Tagged
    draft: Draft
    name: str
    offsets: tuple[int, ...]
    array: Array | None
    """None if the part is empty."""


shards: ContextVar[list[Shard] | None] = ContextVar("shards", default=None)
"""A list during a collective call, to which encoding adds."""


def _is_dtensor(cls: type) -> bool:
    """Told by name, since importing `DTensor` takes about a second."""
    return any(base.__name__ == "DTensor" and base.__module__.startswith("torch.") for base in cls.__mro__)


def _collective(path: Iterable[Any]) -> list[Shard]:
    collected = shards.get()
    if collected is None or joining.saving.get():
        raise UnsupportedError(
            f"{show(path)} is sharded over ranks. Call this on all of them with distributed=True, and keep it "
            "out of objects with their own `save`."
        )
    return collected


def _local_part(tensor: Any, path: Iterable[Any]) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The elements that this rank holds, and where in the whole they start."""
    with torch.no_grad():
        local = tensor.to_local()
    if tensor.device_mesh.get_coordinate() is None or not local.numel():
        return local.new_empty(0), ()
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(f"{show(path)} holds partial sums. Redistribute it first.")
    (box,) = tensor.__create_chunk_list__()
    if not tensors.is_ordinary(local) or local.shape != box.sizes:
        raise UnsupportedError(
            f"The shards of {show(path)} are not plain boxes of it, so they cannot be stored."
        )
    return local, tuple(box.offsets)


class ShardedCodec(tensors.TensorCodec):
    tag = "torch.sharded"
    types = ()  # type: ignore[assignment]
    is_sharded = True

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        collected = _collective(encoder.path)
        local, offsets = _local_part(obj, encoder.path)
        node["dtype"], node["shape"] = constant_name(obj.dtype), list(obj.shape)
        facts = {"parameter": isinstance(obj, nn.Parameter), "requires_grad": obj.requires_grad}
        node.update({name: True for name, holds in facts.items() if holds})
        if not local.is_cpu:
            node["device"] = str(local.device)
        array = None
        if local.numel():
            array = tensors.array_of(local, {"dtype": node["dtype"], "shape": list(local.shape)}, encoder)
            array.address, array.strides = 0, None  # Shards are stored row-major, and never as views.
            array.is_frozen = not obj.requires_grad if facts["parameter"] else None
        collected.append(Shard(node, encoder.draft, encoder.array_name(), offsets, array))

    def assemble(self, nodes: Sequence[Tagged], decoder: Decoder) -> Iterable[Any]:
        fills, wholes = Fills(decoder), []
        for node in nodes:
            itemsize = self.itemsize(node)
            for chunk in chunks_of(node):  # No more is allocated than the files hold.
                extent_of({**node, "shape": chunk.sizes, "at": chunk[:2]}, itemsize, decoder.records)
            whole = torch.empty(
                node["shape"], dtype=constant(node["dtype"]), device=self.device(node, decoder)
            )
            fill_box(whole, [0] * whole.dim(), node, fills)
            wholes.append(whole)
        fills.prepare()
        fills.run()
        return wholes

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        _collective(path)
        local, offsets = _local_part(live, path)
        if not tensors.is_tensor_node(node):
            return restorer.wrong_kind(live, node, path)
        restorer.pair(live, node)
        if problem := tensors.misfit(live, node):
            return restorer.mismatch(live, path, problem)
        if node["dtype"] != constant_name(live.dtype):
            restorer.different(path)
        if not local.numel() or restorer.fills.source_of(live, node) is not node:
            return keep(live)
        if "chunks" in node or ("at" in node and not ("span" in node and "strides" in node)):
            fill_box(local, offsets, node, restorer.fills)
        else:  # A view, or part of a record that saved itself: these can only be had whole.
            box = tuple(slice(start, start + size) for start, size in zip(offsets, local.shape, strict=True))
            restorer.fills.add(Fill(node, lambda whole: local.detach().copy_(whole.detach()[box])))
        return keep(live)


add(ShardedCodec(), when=_is_dtensor)
