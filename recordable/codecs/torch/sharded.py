"""Sharded tensors. Each rank stores its own shards, and a single process loads them as one ordinary tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from recordable.codecs.torch.adapter import TensorAdapter
from recordable.codecs.torch.memory import copy_elements, has_memory, have_same_elements, plain
from recordable.codecs.torch.metadata import NAMES
from recordable.codecs.torch.shards import is_sharded, local_elements, local_part, shard_of
from recordable.codecs.torch.tensors import TensorCodec, add_elements
from recordable.engine.builder import Fields
from recordable.engine.codec import ABSENT, Encoder, Matcher
from recordable.engine.plan import CopyInto, Keep, Value
from recordable.engine.registry import add
from recordable.errors import UnsupportedError
from recordable.format.arrays import Box, StoredArray
from recordable.format.nodes import is_tensor
from recordable.format.records import Node
from recordable.format.tags import SHARED_SHARDS
from recordable.paths import TreePath, show


def _require_collective(is_collective: bool, path: Iterable[Any]) -> None:
    if not is_collective:
        raise UnsupportedError(
            f"{show(path)} is sharded over ranks.",
            path=show(path),
            remedy="Call this on all of them with distributed=True, and keep it out of `PerRank` and of objects "
            "with their own `save`.",
        )


class ShardedCodec(TensorCodec):
    tag = "torch.sharded"
    types = ()
    is_sharded = True

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        _require_collective(encoder.takes_shards, encoder.path)
        local, box = local_part(obj, encoder.path)
        node["dtype"], node["shape"] = NAMES[obj.dtype], list(obj.shape)
        facts = {"parameter": isinstance(obj, nn.Parameter), "requires_grad": obj.requires_grad}
        node.update({name: True for name, holds in facts.items() if holds})
        if not local.is_cpu:
            node["device"] = str(local.device)
        array = add_elements(local, list(local.shape), node, encoder)
        # Shards are stored row-major, never as views.
        array.address, array.strides = 0, None
        array.shard = shard_of(obj, box)
        array.is_frozen = not obj.requires_grad if facts["parameter"] else None

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        _require_collective(matcher.scope.is_collective, path)
        local, box = local_part(live, path)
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

    def device_of(self, live: Any) -> str | None:
        return super().device_of(local_elements(live))

    def box_of(self, live: Any) -> Box:
        return local_part(live)[1]

    def open_memory(self, live: Any, stored: StoredArray) -> tuple[int, memoryview] | None:
        return super().open_memory(plain(local_elements(live)), stored)

    def upload_target(self, live: Any) -> Any:
        return super().upload_target(plain(local_elements(live)).detach())

    def copy_into(self, live: Any, loaded: Any) -> None:
        copy_elements(loaded, plain(local_elements(live)).detach())

    def live_part(self, live: Any, name: str) -> Any:
        return vars(live) if name == "attributes" else ABSENT

    def are_equal(self, live: Any, loaded: Any) -> bool:
        local, box = local_part(live)
        if not local.numel():
            return True
        return have_same_elements(local, loaded if loaded.shape == local.shape else loaded[box.slices])


class SharedShardsCodec(ShardedCodec):
    tag = SHARED_SHARDS


add(ShardedCodec(), when=is_sharded)
add(SharedShardsCodec())
