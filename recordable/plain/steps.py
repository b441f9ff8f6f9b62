"""Where a path can step from a node: into its plain form, and to all that the form leaves out."""

from __future__ import annotations

from typing import Any

from recordable.format.nodes import children, is_plain
from recordable.format.records import Node, Tagged, follow
from recordable.format.tags import Kind, Role
from recordable.plain import folders, weights
from recordable.plain.tree import PlainTree


def steps(node: Node, tree: PlainTree) -> dict[Any, Node]:
    """Of two meanings of a key, the one that indexing the result has wins. The other gets a `$` in front."""
    items = tree.items(node)
    if not isinstance(node := follow(node), Tagged):
        return items
    if node.kind is Kind.CUSTOM_SAVE:
        return _in_folder(node, tree) | items
    stored = _stored(node)
    hidden = {f"${key}": each for key, each in stored.items() if follow(each) != follow(items.get(key, each))}
    return stored | hidden | items


def _in_folder(node: Tagged, tree: PlainTree) -> dict[Any, Node]:
    records = folders.records_inside(node)
    in_records = {key: each for root in records.values() for key, each in steps(root, tree).items()}
    return in_records | folders.files(node) | folders.subfolders(node) | records


def _stored(node: Tagged) -> dict[Any, Node]:
    found: dict[Any, Node] = {
        name: part for name, role, part in node.content() if role in (Role.PART, Role.STEP)
    }
    if node.kind is Kind.MODULE and "modules" not in node:
        found |= weights.listed_submodules(node)
    return found | {key: child for key, child in children(node) if is_plain(key)}
