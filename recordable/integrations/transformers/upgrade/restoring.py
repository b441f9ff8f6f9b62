"""Bring what is stored for a live model into the form that the installed version gives it."""

from __future__ import annotations

import io
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PretrainedConfig

from recordable.api.save import dumps
from recordable.checkpoint.stream import open_stream
from recordable.codecs.torch import private as torch_private
from recordable.codecs.torch.saved_weights import BUILT_IN
from recordable.codecs.torch.translation import Translation
from recordable.codecs.torch.values import constant_name
from recordable.engine.codec import Matcher
from recordable.engine.decoder import TreeDecoder
from recordable.engine.upgrades import earlier_version
from recordable.errors import RebuildError
from recordable.format.records import Node, Tagged, follow, has_field, has_tag, is_plain
from recordable.integrations.transformers import private
from recordable.integrations.transformers.upgrade.classes import is_librarys
from recordable.integrations.transformers.upgrade.keys import Fusion, Keys
from recordable.integrations.transformers.upgrade.layers import Layer, members_of, places, submodules
from recordable.names import full_classname


def translate(part: Translation, matcher: Matcher) -> None:
    """A model that this version saved has the live names. A bare `state_dict` may have any version's."""
    is_earlier = earlier_version("transformers", matcher.context) is not None
    if part.node is not None and not is_earlier:
        return
    if part.node is None and _fits(part):
        return
    keys = Keys(part.module, part.live)
    _convert_weights(part, keys, matcher)
    if part.node is not None:
        _convert_layers(Layer("", part.node), part.module, keys, matcher)


def renewed(live: Any, node: Node, matcher: Matcher) -> Node:
    """Return the node of a config or a tokenizer as the installed version would write it."""
    if not (has_tag(node, "object") and earlier_version("transformers", matcher.context)):
        return node
    if (known := matcher.redirected(node)) is not node:
        return known
    matcher.supply(live, deeply=True)
    (loaded,) = TreeDecoder(matcher.context, device="cpu").load([node])
    with open_stream(io.BytesIO(dumps(loaded))) as copy:
        current: Any = copy.root
    for name, value in vars(loaded).items():
        # The config of a part is also its layers' own, and has to stay one node.
        if isinstance(value, PretrainedConfig) and name in node["attributes"]:
            current["attributes"][name] = node["attributes"][name]
            renewed(value, follow(node["attributes"][name]), matcher)
    matcher.redirect(node, current)
    return matcher.redirected(node)


def _fits(part: Translation) -> bool:
    nodes = {name: follow(each) for name, each in part.stored.items()}
    return nodes.keys() == part.live.keys() and all(
        each["shape"] == list(getattr(part.live[name], "shape", ()))
        for name, each in nodes.items()
        if has_field(each, "shape")
    )


def _convert_weights(part: Translation, keys: Keys, matcher: Matcher) -> None:
    model, stored, conversion = part.module, part.stored, keys.convert(part.stored)
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)} - part.live.keys()

    def is_obsolete(name: str) -> bool:
        is_known = private.may_be_left_over(model, name) or keys.name_among(name, computed) is not None
        return is_known and not has_field(follow(stored[name]), "parameter")

    part.stored = {name: stored[name] for name in conversion.left_over if not is_obsolete(name)}
    part.stored |= {new: stored[old] for old, new in conversion.renamed.items()}
    for fusion in conversion.fusions:
        part.stored |= _fused(fusion, part, matcher)
    part.optional |= {name for name in part.live if private.may_be_absent(model, name)}


def _fused(fusion: Fusion, part: Translation, matcher: Matcher) -> dict[str, Node]:
    """No optimizer's state carries over from its sources, not even by position."""
    matcher.orphans.update(map(id, fusion.nodes))
    nodes: dict[str, Node] = {}
    for name, tensor in fusion.load(matcher.context, "cpu").items():
        fields = {"of": None, "dtype": constant_name(tensor.dtype), "shape": list(tensor.shape)}
        nodes[name] = node = Tagged("torch.member", fields, fusion.nodes[0].record, is_checked=True)
        matcher.stand_in(tensor, node, is_live=False)
        matcher.orphans.add(id(part.live.get(name)))
    return nodes


def _convert_layers(root: Layer, model: nn.Module, keys: Keys, matcher: Matcher) -> None:
    """Show each stored layer where it is now, so that the report has real differences, and not the library's."""
    modules = submodules(model)
    placed = places(root, modules, keys.place_of)
    by_place = {placed[each.prefix]: each for each in root.walk() if each.prefix in placed}
    for place, layer in by_place.items():
        module = modules[place]
        below = {name: by_place.get(f"{place}{name}.") for name in torch_private.children(module)}
        children = {name: each.node for name, each in below.items() if each}
        own = {name: each.node for name, each in layer.children().items() if _is_users(each, placed)}
        fields: dict[str, Any] = {"modules": own | children}
        if is_librarys(type(module)) or is_librarys(layer.class_name):
            fields |= _fields_now(layer, module, matcher)
        matcher.redirect(layer.node, layer.node.with_fields(**fields))


def _is_users(layer: Layer, placed: dict[str, str]) -> bool:
    return not (layer.is_stock or layer.prefix in placed)


def _fields_now(layer: Layer, module: nn.Module, matcher: Matcher) -> dict[str, Any]:
    """Its weights are matched by their new names. Of its attributes, only those that are still settings count."""
    members, attributes = members_of(module), dict[str, Node]()
    for name, node in layer.attributes.items():
        live = members.get(name)
        if isinstance(live, PretrainedConfig | GenerationConfig):
            try:
                renewed(live, follow(node), matcher)
            except RebuildError:  # It is reported, like any value that cannot be compared.
                pass
        elif name not in BUILT_IN and layer.is_stock and not _is_comparable(name, node, live):
            continue
        attributes[name] = node
    buffers = layer.tensors(persistent=False)
    fields = {
        "attributes": attributes,
        "parameters": {},
        "buffers": {name: each for name, each in buffers.items() if isinstance(members.get(name), torch.Tensor)},
    }
    is_heir = layer.is_stock and (is_librarys(layer.class_name) or bool(layer.weights()))
    return fields | ({"class": full_classname(torch_private.stored_class(module))} if is_heir else {})


def _is_comparable(name: str, node: Node, live: object) -> bool:
    if isinstance(live, torch.Tensor):
        return has_field(follow(node), "shape")
    return is_plain(node) and live is not None and type(node) is type(live) and not name.startswith("_")
