"""`DTensor`s. Each rank stores its own shards, and a single process loads them as one ordinary tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from recordable.codecs.torch.adapter import TensorAdapter
from recordable.codecs.torch.memory import copy_elements, has_memory, have_same_elements, is_ordinary, plain
from recordable.codecs.torch.metadata import NAMES
from recordable.codecs.torch.tensors import TensorCodec, add_elements
from recordable.engine.builder import Fields, Shard
from recordable.engine.codec import ABSENT, Encoder, Matcher
from recordable.engine.plan import CopyInto, Keep, Value
from recordable.engine.registry import add
from recordable.errors import UnsupportedError
from recordable.format.arrays import Box, StoredArray
from recordable.format.records import Node, is_tensor
from recordable.format.tags import SHARED_SHARDS
from recordable.paths import TreePath, show


def _is_dtensor(cls: type) -> bool:
    """Told by name, since importing `DTensor` takes about a second."""
    return any(base.__name__ == "DTensor" and base.__module__.startswith("torch.") for base in cls.__mro__)


def _require_collective(is_collective: bool, path: Iterable[Any]) -> None:
    if not is_collective:
        raise UnsupportedError(
            f"{show(path)} is sharded over ranks.",
            path=show(path),
            remedy="Call this on all of them with distributed=True, and keep it out of `PerRank` and of objects "
            "with their own `save`.",
        )


def local_elements(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a `DTensor`, and any other tensor as it is."""
    with torch.no_grad():
        local: torch.Tensor = tensor.to_local() if _is_dtensor(type(tensor)) else tensor
    return local


def _number_of(mesh: Any) -> int:
    """The same on all ranks of the mesh, and on no others."""
    return hash(tuple(mesh.mesh.flatten().tolist()))


def _memory_of(tensor: Any) -> Hashable:
    """By the storage, since an empty shard has no address."""
    local = local_elements(tensor)
    layout = local.storage_offset(), local.stride(), tensor.shape, tensor.dtype, tensor.placements
    return id(local.untyped_storage()), *layout


def _local_part(tensor: Any, path: Iterable[Any] = ()) -> tuple[torch.Tensor, Box]:
    """Return the elements that this rank holds, and their box in the whole."""
    local = local_elements(tensor)
    if tensor.device_mesh.get_coordinate() is None or not local.numel():
        return local.new_empty(0), Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(
            f"{show(path)} holds partial sums.", path=show(path), remedy="Redistribute it first."
        )
    (chunk,) = tensor.__create_chunk_list__()
    if not is_ordinary(local) or local.shape != chunk.sizes:
        raise UnsupportedError(
            f"The shards of {show(path)} are not plain boxes of it, so they cannot be stored.",
            path=show(path),
        )
    return plain(local), Box(tuple(chunk.offsets), tuple(chunk.sizes))


class ShardedCodec(TensorCodec):
    tag = "torch.sharded"
    types = ()
    is_sharded = True

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        _require_collective(encoder.takes_shards, encoder.path)
        local, box = _local_part(obj, encoder.path)
        node["dtype"], node["shape"] = NAMES[obj.dtype], list(obj.shape)
        facts = {"parameter": isinstance(obj, nn.Parameter), "requires_grad": obj.requires_grad}
        node.update({name: True for name, holds in facts.items() if holds})
        if not local.is_cpu:
            node["device"] = str(local.device)
        array = add_elements(local, list(local.shape), node, encoder)
        # Shards are stored row-major, never as views.
        array.address, array.strides = 0, None
        array.shard = Shard(box, _number_of(obj.device_mesh), _memory_of(obj))
        array.is_frozen = not obj.requires_grad if facts["parameter"] else None

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        _require_collective(matcher.scope.is_collective, path)
        local, box = _local_part(live, path)
        if not is_tensor(node) or node.tag == "torch.wrapper":
            return matcher.wrong_kind(live, node, path)
        matcher.pair(live, node, path)
        if problem := TensorAdapter.misfit(self, live, node):
            return matcher.mismatch(live, path, problem)
        if not has_memory(local):
            return matcher.mismatch(live, path, "the target has no memory for its elements")
        if node["dtype"] != NAMES[live.dtype]:
            matcher.different(path)
        if local.numel() and matcher.first_source(id(live), node) is node:
            matcher.add(CopyInto(path, live, node, box))
        return Keep(live)

    def box_of(self, live: Any) -> Box:
        return _local_part(live)[1]

    def open_memory(self, live: Any, stored: StoredArray) -> tuple[int, memoryview] | None:
        return super().open_memory(plain(local_elements(live)), stored)

    def upload_target(self, live: Any) -> Any:
        return super().upload_target(plain(local_elements(live)).detach())

    def copy_into(self, live: Any, loaded: Any) -> None:
        copy_elements(loaded, plain(local_elements(live)).detach())

    def live_part(self, live: Any, name: str) -> Any:
        return vars(live) if name == "attributes" else ABSENT

    def are_equal(self, live: Any, loaded: Any) -> bool:
        local, box = _local_part(live)
        if not local.numel():
            return True
        return have_same_elements(local, loaded if loaded.shape == local.shape else loaded[box.slices])


class SharedShardsCodec(ShardedCodec):
    tag = SHARED_SHARDS


add(ShardedCodec(), when=_is_dtensor)
add(SharedShardsCodec())
