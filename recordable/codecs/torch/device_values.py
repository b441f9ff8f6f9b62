"""`torch.device` values. One says where this process works, so rank 1 must never be told rank 0's."""

from __future__ import annotations

from typing import Any

import torch

from recordable.codecs.python.scalars import Scalar
from recordable.engine.codec import Decoder
from recordable.engine.registry import add
from recordable.format.nodes import has_tag
from recordable.format.records import Node, Tagged


class DeviceCodec(Scalar):
    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        """A restore keeps the live device, or follows the tensors. Dict keys stay, or two could become one."""
        saved = super().decode(node, decoder)
        if decoder.device is not None or not (placement := decoder.context.placement):
            return saved
        if counterpart := placement.counterpart(node):
            return torch.device(counterpart)
        if id(node) not in decoder.cached(node.record, lambda: _named_devices(node.record.root)):
            return saved
        if followed := placement.followed(str(saved), node):
            return torch.device(followed)
        in_use = torch.device(placement.in_use(str(saved)))
        return saved if in_use.type == "cpu" else in_use  # Nothing in the target gives a reason to change it.

    def device_of(self, live: Any) -> str:
        return str(live)


def _named_devices(root: Node) -> set[int]:
    """Return the ids of the devices that are attributes, or lie under a string in a dict."""
    found, stack = set[int](), [root]
    while stack:
        if isinstance(node := stack.pop(), Tagged):
            stack += node.fields.values()
        elif isinstance(node, dict):
            found.update(id(each) for each in node.values() if has_tag(each, "torch.device"))
            stack += node.values()
        elif isinstance(node, list):
            stack += node
    return found


add(DeviceCodec("torch.device", (torch.device,), str, torch.device))
