"""Modules that save themselves. The rest of the checkpoint refers to their tensors by name."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import nn

from recordable.codecs.python.custom_save import CustomSaveCodec, saves_itself
from recordable.codecs.torch.memory import is_ordinary
from recordable.codecs.torch.module_match import match_module
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights
from recordable.engine.builder import Fields
from recordable.engine.codec import Codec, Decoder, Encoder, Matcher
from recordable.engine.plan import Value
from recordable.engine.registry import add, codec, codec_by_type
from recordable.errors import RebuildError
from recordable.format.records import Node, Tagged
from recordable.paths import TreePath


@codec
class MemberCodec(Codec):
    """A tensor that comes back with the module `of` which it is a member. `lend_members` writes its nodes."""

    tag = "torch.member"

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = decoder.decode(node["of"])
        tensor = decoder.cached(module, lambda: Weights(module).values).get(node["name"])
        if tensor is None or list(tensor.shape) != node["shape"]:
            raise RebuildError(
                f"The loaded {type(module).__name__} has no {node['name']} of shape {node['shape']}, which "
                "other entries refer to.",
                file=node.record,
                remedy="Its `load` must bring back the parameters that it had, under their names.",
            )
        if (dtype := constant_name(tensor.dtype)) != node["dtype"]:
            decoder.context.warn_once(
                self.tag,
                f"The `load` of {type(module).__name__} made {node['name']} {dtype}, and it was {node['dtype']} "
                "when it was saved. An optimizer's state keeps the saved dtype, so let `load` keep it too.",
            )
        return tensor


def lend_members(module: nn.Module, node: Fields, encoder: Encoder) -> None:
    """Make every mention of a module's weights, earlier or later, a reference into the module.

    For a module that stores them in files of its own, and is the root of a record.
    """
    weights, tied = Weights(module), {}
    members: dict[str, Fields] = {}
    for name, tensor in weights.values.items():
        if not (weights.owns(name) and is_ordinary(tensor)):
            continue
        if (earlier := encoder.node_of(tensor)) and earlier["$"] == MemberCodec.tag:
            tied[name] = encoder.encode(tensor, name)
            continue
        facts = {"name": name, "dtype": constant_name(tensor.dtype), "shape": list(tensor.shape)}
        if member := encoder.lend(tensor, node, encoder.retag({}, MemberCodec.tag) | facts):
            members[name] = member
    node["members"] = members
    if tied:
        node["tied"] = tied


def tie_members(module: nn.Module, node: Tagged, decoder: Decoder) -> None:
    """A `load` knows nothing of shared weights, so each mention of one came back as a copy. Keep the first."""
    present = Weights(module).values if "tied" in node and isinstance(module, nn.Module) else {}
    for name, member in node.get("tied", {}).items():
        if name in present and present[name] is not (first := decoder.decode(member)):
            path, _, short = name.rpartition(".")
            setattr(module.get_submodule(path), short, first)


class CustomSaveModuleCodec(CustomSaveCodec):
    tag = "torch.own"
    goes_first = True

    def encode(self, obj: Any, node: Fields, encoder: Encoder) -> None:
        super().encode(obj, node, encoder)
        lend_members(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = decoder.remember(node, super().decode(node, decoder))
        if decoder.device is not None and isinstance(module, nn.Module):
            module.to(decoder.device)
        tie_members(module, node, decoder)
        return module

    def match(self, live: Any, node: Node, path: TreePath, matcher: Matcher) -> Value:
        matcher.supply(live, deeply=True)
        return match_module(live, node, path, matcher)

    def is_bookkeeping(self, live: Any, name: Hashable) -> bool:
        return codec_by_type(type(live)).is_bookkeeping(live, name)

    def steps(self, key: Hashable) -> TreePath:
        return codec_by_type(nn.Module).steps(key)


add(CustomSaveModuleCodec(), when=lambda cls: issubclass(cls, nn.Module) and saves_itself(cls))
