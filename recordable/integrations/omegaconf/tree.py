"""Walking a config as it is written, with its interpolations as text."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import Any

from omegaconf import MISSING, DictConfig

from recordable.integrations.omegaconf import private
from recordable.paths import TreePath


def raw_entries(config: Any) -> dict[Any, Any]:
    return {key: private.raw(node) for key, node in private.children(config).items()}


def walk(node: Any, keys: TreePath = ()) -> Iterator[tuple[TreePath, Any]]:
    """Yield the node and all below it, each with the keys that lead to it."""
    yield keys, node
    for key, child in private.children(node).items():
        yield from walk(child, (*keys, key))


def node_at(node: Any, keys: Iterable[Any]) -> Any:
    """Return the node that the keys lead to, or None."""
    for key in keys:
        node = private.child(node, key)
    return node


def holders(node: Any) -> Iterator[tuple[Any, TreePath]]:
    """Yield the node and the configs that hold it, innermost first, each with the keys that lead to the node."""
    keys: TreePath = ()
    while True:
        yield node, keys
        parent = private.parent_of(node)
        if not (found := [key for key, child in private.children(parent).items() if child is node]):
            return
        node, keys = parent, (found[0], *keys)


def plain(node: Any, among: Container[int] | None = None) -> Any:
    """Return its values in dicts and lists. With `among`, just those whose nodes have one of these ids."""
    if (value := private.raw(node)) is not node:
        return value
    nodes = private.children(node)
    values = {key: plain(child, among) for key, child in nodes.items() if among is None or id(child) in among}
    if isinstance(node, DictConfig):
        return values
    return [values.get(index, MISSING) for index in range(max(values, default=-1) + 1)]
