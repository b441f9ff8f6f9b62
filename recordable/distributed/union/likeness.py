"""Tests on the nodes that several ranks have in one place."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, cast

from recordable.distributed.union.graph import HOLE, Graph, is_compound, is_dict, kind_of, tag_of
from recordable.engine.builder import places_in
from recordable.format.tags import Kind

_IDENTITY = "torch.nn.modules.linear.Identity"
_KNOWN_BY_VALUE = (None, Kind.VALUE, Kind.CONTAINER, Kind.CODE)


def without_placeholders(graph: Graph, nodes: Sequence[Any]) -> list[int]:
    """Return the positions of those that hold something. `None` or an empty layer stands for another rank's."""
    real = {index: graph.follow(node) for index, node in enumerate(nodes) if node is not HOLE}
    if any(
        isinstance(node, list) or kind_of(node) is not Kind.VALUE
        for node in filter(is_compound, real.values())
    ):
        real = {index: node for index, node in real.items() if node is not None}
    modules = {index: node for index, node in real.items() if kind_of(node) is Kind.MODULE}
    if len({class_of(node) for node in modules.values()}) > 1:
        worth = {i: (holds_state(graph, node), class_of(node) != _IDENTITY) for i, node in modules.items()}
        most = max(worth.values())
        return [index for index in real if worth.get(index, most) == most]
    return list(real)


def is_layer(graph: Graph, node: Any) -> bool:
    """Whether it is a module that may do something."""
    return kind_of(node := graph.follow(node)) is Kind.MODULE and class_of(node) != _IDENTITY


def holds_state(graph: Graph, node: Any) -> bool:
    """Whether there is an array, or an object with a `state_dict`, inside it."""
    below = (each for each in graph.below(node) if each is not node)
    return any(graph.array(each) or has_state_dict(each) for each in below)


def has_state_dict(node: Any) -> bool:
    return tag_of(node) is not None and "state_dict" in node


def are_alike(first: Any, second: Any) -> bool:
    """Whether two compound nodes have parts that can be paired."""
    if is_dict(first) or isinstance(first, list):
        return is_dict(second) if is_dict(first) else isinstance(second, list)
    if kind_of(first) is Kind.MODULE:
        return kind_of(second) is Kind.MODULE
    return tag_of(first) == tag_of(second) and class_of(first) == class_of(second)


def class_of(node: Any) -> str | None:
    name: str | None = node.get("class") or node.get("type")
    return name


def facts_of(node: Any) -> dict[str, Any]:
    """What a tagged node says of itself, but for the device, which is each rank's own."""
    unsaid = ("device", "tie", *places_in(node))
    return {name: value for name, value in node.items() if name not in unsaid}


def have_same_facts(nodes: Sequence[Any]) -> bool:
    return all(facts_of(each) == facts_of(nodes[0]) for each in nodes)


def value_of(graph: Graph, node: Any) -> Hashable:
    """Return what is equal for equal small values on two ranks, such as keys or settings."""
    node = graph.follow(node)
    if not is_compound(node):
        return cast(Hashable, node)
    if graph.array(node):
        return graph.copies(node)[0].sample
    if kind_of(node) not in _KNOWN_BY_VALUE:
        return class_of(node)
    parts = [(name, value_of(graph, node[name])) for name in places_in(node)]
    return repr(facts_of(node)) if tag_of(node) else "", *parts


def key_of(graph: Graph, key: Any) -> Hashable:
    """Return what names an entry of a dict on every rank. A parameter or an object is known by its place."""
    if kind_of(graph.follow(key)) in _KNOWN_BY_VALUE:
        return value_of(graph, key)
    return "node", id(graph.find(key))


def names_in(graph: Graph, state: Any) -> set[tuple[Hashable, ...]]:
    """Return the paths in a `state_dict`, as far as they lead through dicts and lists."""
    names: set[tuple[Hashable, ...]] = set()
    seen, waiting = set(), [((), state)]
    while waiting:
        path, node = waiting.pop()
        if id(node := graph.follow(node)) in seen:
            continue
        seen.add(id(node))
        for key, child in graph.entries(node):
            if is_compound(child) or not isinstance(node, list):
                names.add(place := (*path, value_of(graph, key)))
                waiting += [(place, child)] if is_compound(child) else []  # type: ignore[list-item]
    return names
