"""This rank's part of a `DTensor`, or of the older `ShardedTensor`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from recordable.codecs.torch.memory import is_ordinary, plain
from recordable.engine.builder import Shard
from recordable.errors import UnsupportedError
from recordable.format.arrays import Box
from recordable.names import inherits
from recordable.paths import show


def is_sharded(cls: type) -> bool:
    return inherits(cls, "torch", "DTensor") or inherits(cls, "torch", "ShardedTensor")


def local_elements(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a sharded tensor, and any other tensor as it is."""
    local: torch.Tensor = tensor
    if inherits(type(tensor), "torch", "DTensor"):
        with torch.no_grad():
            local = tensor.to_local()
    elif inherits(type(tensor), "torch", "ShardedTensor"):
        shards = tensor.local_shards()
        local = shards[0].tensor if shards else torch.empty(0, dtype=tensor.dtype, device="cpu")
    return local


def local_part(tensor: Any, path: Iterable[Any] = ()) -> tuple[torch.Tensor, Box]:
    """Return the elements that this rank holds, and their box in the whole."""
    local = local_elements(tensor)
    boxes = _local_boxes(tensor, path) if local.numel() else []
    if not boxes:
        return local.new_empty(0), Box((0,) * tensor.ndim, (0,) * tensor.ndim)
    if not is_ordinary(local) or [box.sizes for box in boxes] != [tuple(local.shape)]:
        raise UnsupportedError(
            f"This rank's part of {show(path)} is not one plain box of it, so it cannot be stored.",
            path=show(path),
            remedy="Shard it so that each rank has one contiguous block, or save the full tensor.",
        )
    return plain(local), boxes[0]


def _local_boxes(tensor: Any, path: Iterable[Any]) -> list[Box]:
    if not inherits(type(tensor), "torch", "DTensor"):
        described = (shard.metadata for shard in tensor.local_shards())
        return [Box(tuple(each.shard_offsets), tuple(each.shard_sizes)) for each in described]
    if tensor.device_mesh.get_coordinate() is None:
        return []
    if any(placement.is_partial() for placement in tensor.placements):
        raise UnsupportedError(
            f"{show(path)} holds partial sums.", path=show(path), remedy="Redistribute it first."
        )
    return [Box(tuple(each.offsets), tuple(each.sizes)) for each in tensor.__create_chunk_list__()]


def shard_of(tensor: Any, box: Box) -> Shard:
    """Its memory is told by the storage, since an empty shard has no address."""
    if not inherits(type(tensor), "torch", "DTensor"):
        ranks = [each.placement.rank() for each in tensor.metadata().shards_metadata]
        return Shard(box, hash(tuple(ranks)), id(tensor))
    local = local_elements(tensor)
    layout = local.storage_offset(), local.stride(), tensor.shape, tensor.dtype, tensor.placements
    mesh = hash(tuple(tensor.device_mesh.mesh.flatten().tolist()))
    return Shard(box, mesh, (id(local.untyped_storage()), *layout))
