"""Release 1.0 stored a config by its attributes, as an `object`. Those load as any other, and are restored here."""

from __future__ import annotations

from typing import Any

from omegaconf import DictConfig, ListConfig

from recordable.engine.codec import Matcher
from recordable.format.nodes import container_base, entries, has_tag, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.integrations.omegaconf import private
from recordable.paths import TreePath
from recordable.trust.allowlist import allow

allow(
    "omegaconf",
    r"dictconfig\.DictConfig|listconfig\.ListConfig|base\.(Metadata|ContainerMetadata|UnionNode)",
    r"nodes\.(Any|Boolean|Bytes|Enum|Float|Integer|Path|String)Node",
)


def fits(live: Any, node: Tagged, matcher: Matcher) -> bool:
    """Not a part, which depends on the parent that is stored with it, nor a subclass, which may have more."""
    is_config = type(live) in (DictConfig, ListConfig) and matcher.means(node["class"], type(live))
    return is_config and _attributes(node).get("_parent", node) is None


def translate(live: Any, node: Node, path: TreePath, matcher: Matcher) -> tuple[Node, list[Node]]:
    """Return the nodes that would be stored now for the values, and for the dataclasses among the types."""
    types: list[Node] = []

    def values_of(live: Any, old: Node, keys: list[Any]) -> Node:
        if not has_tag(old := follow(old), "object"):  # What stands in for the entries, or a union's value.
            return old
        attributes = _attributes(old)
        if "_val" in attributes:
            return attributes["_val"]
        if not (base := container_base(content := follow(attributes["_content"]))):
            return values_of(None, content, keys)
        kind = _attributes(attributes["_metadata"])["object_type"]
        if has_tag(kind, "global") and not kind["class"].startswith("builtins."):
            types.append([keys, "object_type", kind])
        pairs: list[Any] = [
            [key, values_of(private.child(live, key) if is_plain(key) else None, child, [*keys, key])]
            for key, child in entries(content)
        ]
        values = (
            Tagged("dict", {"pairs": pairs}, old.record) if base == "dict" else [each for _, each in pairs]
        )
        if private.is_config(live) and isinstance(live, DictConfig) == (base == "dict"):
            matcher.pair(live, old, (*path, *keys))  # A module may refer to it.
            matcher.redirect(old, values)
        return values

    return values_of(live, node, []), types


def _attributes(node: Node) -> dict[str, Node]:
    return node.get("attributes", {}) if has_tag(node := follow(node), "object") else {}
