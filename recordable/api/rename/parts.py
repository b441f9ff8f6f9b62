"""The stored tree as movable parts, in which a module, a `state_dict` and nested dicts look alike."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from recordable.codecs.torch.saved_weights import SavedWeights, saved_weights
from recordable.engine.codec import ABSENT, Matcher
from recordable.format.nodes import container_base, entries, has_kind, has_tag, is_plain, is_tensor
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import MODULE_MEMBERS, Kind

MODULE_FIELDS = (*MODULE_MEMBERS, "attributes")


@dataclass(eq=False)
class Part:
    """What is stored under one path."""

    node: Node = ABSENT
    field: str = "items"
    """The field of its holder's node that it came from."""
    weight: Node = ABSENT
    """What a `state_dict` has under this path."""
    name: str = ""
    """The weight's name in that `state_dict`."""
    version: Any = None
    """What that `state_dict` says of the module under this path."""
    loaded: Any = ABSENT
    """An attribute of a module that saved itself."""
    children: dict[Any, Part] | None = None
    """None until it is opened."""
    has_lost_parts: bool = False

    def below(self, prefix: str = "") -> Iterator[tuple[str, Part]]:
        """Yield all the opened parts inside it, with their dotted names."""
        for key, child in (self.children or {}).items():
            yield f"{prefix}{key}", child
            yield from child.below(f"{prefix}{key}.")

    def made_at(self, steps: list[str]) -> Part:
        part = self
        for step in steps:
            part.children = part.children or {}
            part = part.children.setdefault(step, Part())
        return part

    @property
    def is_new(self) -> bool:
        """Whether it is a level that only a dotted name or a rule has made."""
        return self.node is ABSENT and self.weight is ABSENT

    @property
    def is_husk(self) -> bool:
        """Whether it is a wrapper whose content has moved out."""
        if not self.has_lost_parts:
            return False
        if has_kind(follow(self.node), Kind.MODULE, Kind.CUSTOM_SAVE):
            return all(each.weight is ABSENT for _, each in self.below())
        return all(each.is_husk or each.is_hollow for each in (self.children or {}).values())

    @property
    def is_hollow(self) -> bool:
        """Whether it is just the version of a layer with no weights."""
        return self.is_new and all(each.is_new for _, each in self.below())


@dataclass
class Opener:
    matcher: Matcher

    def open(self, part: Part) -> dict[Any, Part]:
        """Return its children. What is restored whole, such as an optimizer, has none."""
        if part.children is not None:
            return part.children
        node = follow(part.node)
        if has_kind(node, Kind.MODULE) or has_tag(node, "torch.own") or _is_state_dict(node):
            _open_submodules(part, ())
            _spread(saved_weights(node, self.matcher) or SavedWeights({}, {}), part)
        elif has_tag(node, "object") and "state_dict" not in node:
            part.children = _parts(node.get("attributes", {}), "attributes")
        elif container_base(node) in ("dict", "list", "tuple") and not _is_closed(node):
            part.children = _parts(node, "items")
        return part.children if part.children is not None else {}


def key_among(keys: Mapping[Any, Any], step: Hashable) -> Hashable:
    """In a string, `0` also means the index."""
    return step if step in keys else next((key for key in keys if str(key) == step), step)


def _open_submodules(part: Part, above: tuple[Node, ...]) -> None:
    node, part.children = follow(part.node), {}
    if has_kind(node, Kind.MODULE):
        for field in MODULE_FIELDS:
            part.children |= _parts(node.get(field, {}), field)
    for child in part.children.values():
        if child.field == "modules" and child.node is not None and follow(child.node) not in above:
            _open_submodules(child, (*above, node))


def _spread(saved: SavedWeights, part: Part) -> None:
    """Hang each entry of a `state_dict` where its name leads."""
    for name, node in saved.nodes.items():
        leaf = part.made_at(name.split("."))
        leaf.weight, leaf.name = node, name
    for prefix, version in saved.versions.items():
        part.made_at(prefix.split(".")[:-1]).version = version
    for prefix, name, value in saved.attributes:
        part.made_at((prefix + name).split(".")).loaded = value


def _parts(node: Node, field: str) -> dict[Any, Part]:
    return {key: Part(child, field) for key, child in entries(node)}


def _is_state_dict(node: Node) -> bool:
    """Whether it is a dict of tensors by name. One with dotted names may hold a module's extra state too."""
    if container_base(node) != "dict" or _is_closed(node):
        return False
    is_weight = {key: is_tensor(follow(each)) for key, each in entries(node)}
    if not (is_weight and all(type(key) is str for key in is_weight)):
        return False
    return all(is_weight.values()) or any("." in key for key in filter(is_weight.get, is_weight))


def _is_closed(container: Node) -> bool:
    has_form = isinstance(container, Tagged) and ("state_dict" in container or "fields" in container)
    return has_form or not all(is_plain(key) for key, _ in entries(container))
