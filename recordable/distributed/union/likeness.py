"""Tests on the nodes that several ranks have in one place."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, cast

from recordable.distributed.partitioner import compare
from recordable.distributed.union.graph import HOLE, Graph, is_compound, is_dict, kind_of, pairs_of, tag_of
from recordable.engine.builder import places_in
from recordable.format.tags import Kind

IDENTITY_LAYER = "torch.nn.modules.linear.Identity"

ALIGNED_TAGS = ("torch.optimizer", "torch.scheduler")
"""They are united by their parameters and groups, whatever their positions."""


def without_placeholders(graph: Graph, nodes: Sequence[Any]) -> list[int]:
    """Return the positions of those that hold something. `None` or an empty layer stands for another rank's."""
    real = {index: graph.follow(node) for index, node in enumerate(nodes) if node is not HOLE}
    if any(
        isinstance(node, list) or kind_of(node) is not Kind.VALUE
        for node in filter(is_compound, real.values())
    ):
        real = {index: node for index, node in real.items() if node is not None}
    modules = {index: node for index, node in real.items() if kind_of(node) is Kind.MODULE}
    if len({_class_of(node) for node in modules.values()}) > 1:
        worth = {
            i: (holds_state(graph, node), _class_of(node) != IDENTITY_LAYER) for i, node in modules.items()
        }
        most = max(worth.values())
        return [index for index in real if worth.get(index, most) == most]
    return list(real)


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
    return tag_of(first) == tag_of(second) and _class_of(first) == _class_of(second)


def are_of_one_class(nodes: Sequence[Any]) -> bool:
    return len(set(map(_class_of, nodes))) == 1


def _class_of(node: Any) -> str | None:
    name: str | None = node.get("class") or node.get("type")
    return name


def facts_of(node: Any) -> dict[str, Any]:
    """What a tagged node says of itself, but for the device, which is each rank's own."""
    unsaid = ("device", "tie", *places_in(node))
    return {name: value for name, value in node.items() if name not in unsaid}


def value_of(graph: Graph, node: Any) -> Hashable:
    """Return what is equal for equal small values on two ranks, such as keys or settings."""
    node = graph.follow(node)
    if not is_compound(node):
        return cast(Hashable, node)
    if graph.array(node):
        return graph.copies(node)[0].sample
    if kind_of(node) not in (None, Kind.VALUE, Kind.CONTAINER, Kind.CODE):
        return _class_of(node)
    parts = [(name, value_of(graph, node[name])) for name in places_in(node)]
    return repr(facts_of(node)) if tag_of(node) else "", *parts


def key_of(graph: Graph, key: Any) -> Hashable:
    """Return what names an entry of a dict on every rank. A parameter or an object is known by its place."""
    if kind_of(graph.follow(key)) in (None, Kind.VALUE, Kind.CONTAINER, Kind.CODE):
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


def do_arrays_differ(graph: Graph, nodes: Sequence[Any]) -> bool:
    if not all(map(graph.array, nodes)):
        return any(map(graph.array, nodes))
    return bool(compare([copy for node in nodes for copy in graph.copies(node)]).differing)


def clash(graph: Graph, nodes: Sequence[Any]) -> bool:
    """Whether one value could not stand for all of these. Modules can, unless they disagree on a weight."""
    waiting, seen = [nodes], set()
    while waiting:
        group = waiting.pop()
        found = list({id(node): node for node in map(graph.find, group)}.values())
        first = found[0]
        if len(found) == 1 or id(first) in seen or id(first) in graph.aligned or id(first) in graph.per_rank:
            continue
        if not all(map(is_compound, found)):
            if any(each != first for each in found):
                return True
            continue
        seen.add(id(first))
        if not all(are_alike(first, each) for each in found):
            return True
        if tag_of(first) in ALIGNED_TAGS:
            continue
        if all(tag_of(each) == "ref" for each in group) or do_arrays_differ(graph, found):
            return True
        if kind_of(first) is Kind.MODULE:
            by_name = _by_key([graph.entries(each.get("state_dict")) for each in found])
            if any(do_arrays_differ(graph, [*map(graph.find, each)]) for each in by_name.values()):
                return True
            continue
        parts = _by_key([_parts(graph, each) for each in found])
        has_other_facts = tag_of(first) not in (None, "dict") and any(
            facts_of(e) != facts_of(first) for e in found
        )
        if has_other_facts or any(len(each) < len(found) for each in parts.values()):
            return True
        waiting += parts.values()
    return False


def _parts(graph: Graph, node: Any) -> list[tuple[Hashable, Any]]:
    if is_dict(node):
        return [(key_of(graph, key), value) for key, value in pairs_of(node)]
    return [(place, node[place]) for place in places_in(node)]


def _by_key(tables: Sequence[Sequence[tuple[Any, Any]]]) -> dict[Hashable, list[Any]]:
    found: dict[Hashable, list[Any]] = {}
    for table in tables:
        for key, value in table:
            found.setdefault(key, []).append(value)
    return found
