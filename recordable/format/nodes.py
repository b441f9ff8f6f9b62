"""What a node is and what it holds, however it is written."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, TypeGuard

from recordable.format.packing import MANY_ITEMS
from recordable.format.records import Link, Node, Tagged, follow
from recordable.format.tags import Kind, Role

PLAIN = frozenset((str, int, float, bool, type(None)))
"""The types that are their own nodes."""

COMPOUND = (Tagged, dict, list)
"""The nodes that are no plain values."""

_COMPOUND_TYPES = frozenset((*COMPOUND, Link))


def are_plain(values: Iterable[object]) -> bool:
    """Whether all of these nodes, or live values, are numbers, strings or None. It is quick for a great many."""
    return PLAIN.issuperset(map(type, values))


def compound_among(nodes: Collection[Node]) -> list[Any]:
    found = []
    if len(nodes) < MANY_ITEMS or not are_plain(nodes):
        for node in nodes:  # For a few, a comprehension would take twice as long.
            if type(node) in _COMPOUND_TYPES:
                found.append(node)
    return found


def is_plain(node: Node) -> bool:
    """Whether it is a number, a string or None, which is its own value and has no identity."""
    return not isinstance(node, COMPOUND)


def has_tag(node: Node, *tags: str) -> TypeGuard[Tagged]:
    return isinstance(node, Tagged) and node.tag in tags


def has_kind(node: Node, *kinds: Kind) -> TypeGuard[Tagged]:
    return isinstance(node, Tagged) and node.declared.kind in kinds


def has_field(node: Node, name: str) -> TypeGuard[Tagged]:
    return isinstance(node, Tagged) and name in node


def is_tensor(node: Node) -> TypeGuard[Tagged]:
    return has_kind(node, Kind.TENSOR, Kind.MEMBER) and "dtype" in node


def view_of(node: Tagged) -> Hashable:
    """Return a key that is the same for arrays over the same stored elements; None if the node shares none."""
    array = node.array
    if not (array and array.view):
        return None
    return array.chunks[0], repr((array.dtype, array.shape, array.strides))


def container_base(node: Node) -> str | None:
    """Return the name of the built-in class that holds a container's items; None for any other node."""
    if isinstance(node, dict | list):
        return type(node).__name__
    return node.get("base", node.tag) if has_kind(node, Kind.CONTAINER) else None


def entries(node: Node) -> list[tuple[Any, Node]]:
    """Return the keys or positions of a container's items, each with its node. Keys are nodes too."""
    node = follow(node)
    if isinstance(node, list):
        return list(enumerate(node))
    if isinstance(node, dict):
        return list(node.items())
    if has_tag(node, "dict"):
        return [(key, value) for key, value in node["pairs"]]
    if not has_field(node, "items") or node.role("items") is not Role.ENTRIES:
        return []
    if node.kind is Kind.CONTAINER and "base" in node and "fields" in node:
        return list(zip(node["fields"], node["items"], strict=True))
    return entries(node["items"])


def items_of(node: Node) -> list[Any]:
    """Return the nodes of a container's items."""
    return [each for _, each in entries(node)]


def bare_container(node: Node) -> Any:
    """Return what holds the items of a subclass of `dict`, or of a shared list. Any other node holds its own."""
    return follow(node["items"]) if has_field(node := follow(node), "items") else node


def children(node: Node) -> list[tuple[Any, Node]]:
    """Return all that a path can step to from a node: its entries, and its attributes or submodules."""
    found = entries(node := follow(node))
    if isinstance(node, Tagged):
        named = (part for _, role, part in node.content() if role is Role.NAMED)
        found += [item for part in named for item in entries(part)]
    return found


def stored_in(node: Node) -> Iterator[Tagged]:
    """Yield the tagged nodes at or below this one, in its own records too, but none that it only mentions."""
    for each in walk(node):
        yield from stored_in(follow(each)) if each.tag == "record" else (each,)


def walk(node: Node) -> Iterator[Tagged]:
    """Yield every tagged node at or below this one, without following links."""
    stack = [node]
    while stack:
        node = stack.pop()
        if isinstance(node, Tagged):
            yield node
            stack += reversed(node.fields.values())
        elif isinstance(node, dict | list):
            stack += reversed(node.values() if isinstance(node, dict) else node)
