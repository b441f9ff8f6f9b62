"""Apply `at` and `only` to nodes, so that what is not asked for is never read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from recordable.checkpoint.records import Node, tag_of
from recordable.engine.decoder import Decoder, Source
from recordable.engine.drafts import is_mapping
from recordable.errors import NotFoundError
from recordable.paths import Selector


def _entries(node: Node, source: Source) -> dict[Hashable, tuple[Node, Node]]:
    """Each real key below a node, with the key's node and the value's."""
    pairs = source.records.children(node)
    keys = [key for key, _ in pairs]
    if any(isinstance(key, dict) for key in keys):
        keys = Decoder(source).load(keys)
    return dict(zip(keys, pairs, strict=True))


def node_at(root: Node, at: Selector, source: Source) -> tuple[Node, int]:
    """Follow a path as far as nodes show it, and say how far that was.

    The rest lies inside something that only loading can open, such as a record that saved itself.
    """
    node = source.records.follow(root)
    for depth in range(len(at.parts)):
        entries = _entries(node, source)
        if not entries and tag_of(node) is not None:
            return node, depth
        node = source.records.follow(entries[at.pick(depth, entries)][1])
    return node, len(at.parts)


def narrowed(node: Node, only: Sequence[Selector], source: Source, depth: int = 0) -> Node:
    """A copy of a mapping's node with just the selected entries."""
    if any(len(selector.parts) == depth for selector in only):
        return node
    node = source.records.follow(node)
    if tag_of(node) is not None and node.get("is_mapping"):  # A `ModuleDict`.
        return node | {"modules": narrowed(node.get("modules", {}), only, source, depth)}
    if not is_mapping(node):
        raise _not_a_mapping(only)
    entries = _entries(node, source)
    groups = _grouped(only, entries, depth)
    pairs = [
        [key, narrowed(value, groups[real], source, depth + 1)]
        for real, (key, value) in entries.items()
        if real in groups
    ]
    if all(type(key) is str and key[:1] != "$" for key, _ in pairs):
        items: Node = dict(pairs)
    else:
        items = node.get("items", node) | {"pairs": pairs}
    return items if tag_of(node) in (None, "dict") else node | {"items": items}


def narrow_loaded(obj: Any, only: Sequence[Selector], depth: int = 0) -> Any:
    """The same for a mapping that had to be loaded whole."""
    if any(len(selector.parts) == depth for selector in only):
        return obj
    if not isinstance(obj, dict):
        raise _not_a_mapping(only)
    groups = _grouped(only, obj, depth)
    for key, value in list(obj.items()):
        if key in groups:
            narrow_loaded(value, groups[key], depth + 1)
        else:
            del obj[key]
    return obj


def _grouped(only: Sequence[Selector], keys: Mapping[Any, Any], depth: int) -> dict[Hashable, list[Selector]]:
    groups: dict[Hashable, list[Selector]] = {}
    for selector in only:
        groups.setdefault(selector.pick(depth, keys), []).append(selector)
    return groups


def _not_a_mapping(only: Sequence[Selector]) -> NotFoundError:
    listed = ", ".join(f"'{selector}'" for selector in only)
    return NotFoundError(
        f"only=[{listed}] picks entries of mappings, and this is none. Use `at` for a part of it."
    )
