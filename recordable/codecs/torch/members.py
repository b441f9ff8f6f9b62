"""Modules that save themselves. The rest of the checkpoint refers to their tensors by name."""

from __future__ import annotations

from typing import Any

from torch import nn

from recordable.checkpoint.records import Node, Tagged
from recordable.codecs.python.own import OwnCodec, saves_itself, supply_parts
from recordable.codecs.torch.restoring import restore_module
from recordable.codecs.torch.tensors import is_ordinary
from recordable.codecs.torch.values import constant_name
from recordable.codecs.torch.wrappers import Weights
from recordable.engine.codec import Apply, Codec, add, codec
from recordable.engine.decoder import Decoder
from recordable.engine.encoder import Encoder, Seen, become
from recordable.engine.restorer import Restorer
from recordable.errors import RebuildError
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
                f"The loaded {type(module).__name__} has no {node['name']} of shape {node['shape']}, which other "
                "entries refer to. Its `load` must bring back the parameters that it had, under their names."
            )
        if (dtype := constant_name(tensor.dtype)) != node["dtype"]:
            decoder.source.warn_once(
                self.tag,
                f"The `load` of {type(module).__name__} made {node['name']} {dtype}, and it was {node['dtype']} "
                "when it was saved. An optimizer's state keeps the saved dtype, so let `load` keep it too.",
            )
        return tensor


def lend_members(module: nn.Module, node: Tagged, encoder: Encoder) -> None:
    """Make every mention of a module's weights, earlier or later, a reference into the module.

    For a module that stores them in files of its own, and is the root of a record.
    """
    weights, tied = Weights(module), {}
    members: dict[str, Tagged] = {}
    for name, tensor in weights.values.items():
        if not (weights.owns(name) and is_ordinary(tensor)):
            continue
        seen = encoder.seen.get(id(tensor))
        if seen is None:
            seen = encoder.seen[id(tensor)] = Seen(tensor, encoder.draft, members.setdefault(name, {}))
        elif seen.node["$"] == MemberCodec.tag:
            tied[name] = encoder.encode(tensor, name)
            continue
        encoder.arrays.pop(id(seen.node), None)
        owner = seen.draft.reference(encoder.draft, node)
        facts = {"dtype": constant_name(tensor.dtype), "shape": list(tensor.shape)}
        become(seen.node, {"$": MemberCodec.tag, "of": owner, "name": name} | facts)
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


class OwnModuleCodec(OwnCodec):
    tag = "torch.own"
    is_stateful = True
    goes_first = True
    unread_fields = ("members",)

    def encode(self, obj: Any, node: Tagged, encoder: Encoder) -> None:
        super().encode(obj, node, encoder)
        lend_members(obj, node, encoder)

    def decode(self, node: Tagged, decoder: Decoder) -> Any:
        module = decoder.remember(node, super().decode(node, decoder))
        if decoder.device is not None and isinstance(module, nn.Module):
            module.to(decoder.device)
        tie_members(module, node, decoder)
        return module

    def restore(self, live: Any, node: Node, path: TreePath, restorer: Restorer) -> Apply:
        supply_parts(live, restorer)
        return restore_module(live, node, path, restorer)


add(OwnModuleCodec(), when=lambda cls: issubclass(cls, nn.Module) and saves_itself(cls))
