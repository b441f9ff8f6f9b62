"""Apply `only` to nodes, so that what is not asked for is never read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from recordable.engine.context import LoadContext
from recordable.engine.decoder import TreeDecoder
from recordable.errors import NotFoundError
from recordable.format.records import Node, Tagged, container_base, entries, follow, has_field
from recordable.paths import Selector


def narrowed(node: Node, only: Sequence[Selector], context: LoadContext, depth: int = 0) -> Node:
    """Return a copy of a mapping's node with just the selected entries."""
    if any(len(selector.parts) == depth for selector in only):
        return node
    node = follow(node)
    if has_field(node, "is_mapping"):  # A `ModuleDict`.
        return node.with_fields(modules=narrowed(node.get("modules", {}), only, context, depth))
    if container_base(node) != "dict":
        raise _not_a_mapping(only)
    stored = entries(node)
    by_key = dict(zip(TreeDecoder(context).load([key for key, _ in stored]), stored, strict=True))
    groups = _grouped(only, by_key, depth)
    pairs: list[Any] = [
        [key, narrowed(value, groups[real], context, depth + 1)]
        for real, (key, value) in by_key.items()
        if real in groups
    ]
    if not isinstance(node, Tagged):
        return dict(pairs)
    items = Tagged("dict", {"pairs": pairs}, node.record)
    return items if node.tag == "dict" else node.with_fields(items=items)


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
        f"only=[{listed}] picks entries of mappings, and this is none.", remedy="Use `at` for a part of it."
    )
