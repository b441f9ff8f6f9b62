"""Bring stored weights under a live module's names, where its library or a file format names them otherwise."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from recordable.codecs.torch import private
from recordable.codecs.torch.saved_weights import SavedWeights
from recordable.codecs.torch.wrappers import Weights, below, without_wrappers
from recordable.engine.codec import Matcher
from recordable.engine.live import elements_of
from recordable.engine.registry import codec_for
from recordable.format.nodes import has_field, has_kind
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind
from recordable.paths import TreePath


@dataclass
class Translation:
    """One live submodule, and what is stored for it. All names are counted from it."""

    module: Any
    path: TreePath
    live: Mapping[str, Any]
    stored: dict[str, Node]
    """A translator puts the weights under their live names here."""
    node: Tagged | None
    """The stored module. A bare `state_dict` has none."""
    optional: set[str] = field(default_factory=set)
    """A translator adds the live names that are not expected to be stored."""


Translator = Callable[[Translation, Matcher], None]

TRANSLATORS: dict[type, Translator] = {}
"""Each is called for the outermost instances of its class."""


def translated(
    saved: SavedWeights, node: Node, weights: Weights, path: TreePath, matcher: Matcher
) -> SavedWeights:
    if has_kind(node, Kind.CUSTOM_SAVE):
        return saved
    nodes, optional = saved.nodes, set[str]()
    versions, is_bare = saved.versions, _module_at(node, "") is None
    if is_bare and (unwrapped := _unwrapped(nodes, weights)):
        nodes = unwrapped
        versions = {without_wrappers(prefix, weights): each for prefix, each in versions.items()}
    for prefix, translate in reversed(list(_translators(weights))):  # The innermost come first.
        inside = below(nodes, prefix)
        place = (*path, *prefix.split(".")[:-1])
        live = below(weights.values, prefix)
        part = Translation(weights.modules[prefix], place, live, dict(inside), _module_at(node, prefix))
        translate(part, matcher)
        optional.update(prefix + name for name in part.optional)
        if part.stored != inside:
            nodes = {name: each for name, each in nodes.items() if not name.startswith(prefix)}
            nodes |= {prefix + name: each for name, each in part.stored.items()}
    if nodes is not saved.nodes:
        _list_anew(saved.nodes, nodes, node, weights, path, matcher)
    if is_bare:
        nodes = nodes | _stored_once(nodes, weights)
    return dataclasses.replace(saved, nodes=nodes, versions=versions, optional=optional)


def _unwrapped(nodes: dict[str, Node], weights: Weights) -> dict[str, Node] | None:
    """For a `state_dict` of a DDP or a compiled module. None for any other, and if two names would become one.

    A module's own loading code may expect the prefixes, so it gets the names as they were stored.
    """
    if private.overrides_load_state_dict(weights.modules[""]) or not all(type(name) is str for name in nodes):
        return None
    renamed = {without_wrappers(name, weights): each for name, each in nodes.items()}
    if len(renamed) < len(nodes) or renamed.keys() == nodes.keys():
        return None
    return None if any(map(private.loads_in_its_own_way, weights.modules.values())) else renamed


def _translators(weights: Weights) -> Iterator[tuple[str, Translator]]:
    outermost: dict[type, str] = {}
    for prefix, module in weights.modules.items():
        codec_for(type(module))  # This loads its plugin.
        for cls, translator in TRANSLATORS.items():
            if isinstance(module, cls) and not (cls in outermost and prefix.startswith(outermost[cls])):
                outermost[cls] = prefix
                yield prefix, translator


def _module_at(node: Node, prefix: str) -> Tagged | None:
    for step in prefix.split(".")[:-1]:
        node = follow(node["modules"].get(step)) if has_field(node, "modules") else None
    return node if has_kind(node, Kind.MODULE) and "class" in node else None


def _list_anew(
    before: dict[str, Node],
    after: dict[str, Node],
    node: Node,
    weights: Weights,
    path: TreePath,
    matcher: Matcher,
) -> None:
    """Let the accounting see the new names, and an optimizer that goes by `param_names` the old ones."""
    current = matcher.redirected(node)
    listing = current.with_fields(state_dict=after) if has_kind(current, Kind.MODULE) else after
    matcher.redirect(node, listing)
    if listing is after:
        matcher.pair(weights.modules[""], listing, path)
    former = {id(each): name for name, each in before.items()}
    for name, each in after.items():
        if isinstance(live := weights.values.get(name), nn.Parameter) and former.get(id(each), name) != name:
            matcher.former_names.setdefault(id(live), former[id(each)])


def _stored_once(nodes: dict[str, Node], weights: Weights) -> dict[str, Node]:
    """Return the further names of tied weights, which a file such as a safetensors one leaves out."""
    if not (absent := [name for name in weights.values if name not in nodes]):
        return {}
    # The first stored name wins, so that an error names the weight that is stored apart.
    stored = [name for name in weights.values if name in nodes]
    present = {tie_key(weights.values[name]): nodes[name] for name in reversed(stored)}
    tied = {name: tie_key(weights.values[name]) for name in absent if weights.owns(name)}
    return {name: present[key] for name, key in tied.items() if key in present}


def tie_key(value: Any) -> Hashable:
    """Return a key that is the same for tied weights."""
    return elements_of(value) or id(value)
