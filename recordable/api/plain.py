"""The work of `load(plain=True)`: apply `at` and `only` to the plain forms, and build what is left."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from recordable.api.select import narrowed, refuse_several
from recordable.engine.context import LoadContext
from recordable.format.records import Node
from recordable.paths import Pattern, Selector, split
from recordable.plain.steps import steps
from recordable.plain.tree import PlainTree


def load_plain(context: LoadContext, at: Selector | None, only: Sequence[Selector] | None) -> Any:
    tree, node = PlainTree(context.checkpoint, context.options), context.checkpoint.root
    if at is not None:
        node = _node_at(at, node, tree)
    if only is not None:
        spelled_out = [each for selector in only for each in _meanings(selector, node, tree)]
        node = narrowed(node, spelled_out, tree.context, view=tree.opened)
    return tree.build(node)


def _node_at(at: Selector, node: Node, tree: PlainTree) -> Node:
    below = functools.partial(steps, tree=tree)
    # A weight has two paths, `head/bias` and the key `head.bias`, and a pattern for `head` covers that key too.
    length = len(split(at.parts))
    found = {
        split(path): Selector(path, exact=True) for path in at.find(node, below) if len(split(path)) == length
    }
    refuse_several(at, list(found.values()))
    meant = next(iter(found.values()), at)
    for depth in range(len(meant.parts)):
        children = below(node)
        node = children[meant.pick(depth, children)]
    return node


def _meanings(selector: Selector, node: Node, tree: PlainTree) -> list[Selector]:
    """The path of a submodule stands for all its keys in the `state_dict`."""
    paths = selector.find(node, tree.items)
    if not paths and "*" not in selector.parts:
        paths = Pattern(split(selector.parts)).find(node, tree.items)
    return [Selector(path, exact=True) for path in paths] or [selector]
