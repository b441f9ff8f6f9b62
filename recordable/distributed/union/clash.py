"""Whether the values that ranks have of one attribute can be made one, or have to be kept apart."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from recordable.distributed.partitioner import compare
from recordable.distributed.union.graph import Graph, is_compound, is_dict, kind_of, pairs_of, tag_of
from recordable.distributed.union.likeness import are_alike, have_same_facts, key_of
from recordable.engine.builder import places_in
from recordable.format.tags import Kind


def clash(graph: Graph, nodes: Sequence[Any], is_aligned: Callable[[Any], bool]) -> bool:
    waiting, seen = [nodes], set()
    while waiting:
        given = waiting.pop()
        found = list({id(node): node for node in map(graph.find, given)}.values())
        if not all(map(is_compound, found)):
            if any(each != found[0] for each in found):
                return True
        elif len(found) > 1 and id(found[0]) not in seen:
            seen.add(id(found[0]))
            if not all(are_alike(found[0], each) for each in found):
                return True
            if is_aligned(found[0]) or _goes_by_names(graph, found):
                continue
            parts = [] if kind_of(found[0]) is Kind.MODULE else _by_key(_parts(graph, each) for each in found)
            if _differ(graph, given, found) or any(len(each) < len(found) for each in parts):
                return True
            waiting += parts
    return False


def _goes_by_names(graph: Graph, nodes: Sequence[Any]) -> bool:
    """Whether each rank's part of it can be told from the others' again, as that of an optimizer can."""
    if tag_of(nodes[0]) in ("torch.optimizer", "torch.scheduler") or id(nodes[0]) in graph.per_rank:
        return True
    keys = [key for node in nodes for key, _ in graph.entries(node)]
    return bool(keys) and all(graph.array(graph.follow(key)) for key in keys)


def _differ(graph: Graph, given: Sequence[Any], found: Sequence[Any]) -> bool:
    """Of the nodes themselves. Modules may have other parts, if they agree on the weights that they share."""
    is_weighty = bool(graph.array(found[0])) or kind_of(found[0]) is Kind.MODULE
    if is_weighty and all(tag_of(each) == "ref" for each in given):
        return True  # Each points to another layer of its stage.
    if kind_of(found[0]) is Kind.MODULE:
        by_name = _by_key(graph.entries(each.get("state_dict")) for each in found)
        return any(_do_arrays_differ(graph, list(map(graph.find, each))) for each in by_name)
    is_tagged = tag_of(found[0]) not in (None, "dict")
    return _do_arrays_differ(graph, found) or (is_tagged and not have_same_facts(found))


def _do_arrays_differ(graph: Graph, nodes: Sequence[Any]) -> bool:
    if not all(map(graph.array, nodes)):
        return any(map(graph.array, nodes))
    return bool(compare([copy for node in nodes for copy in graph.copies(node)]).differing)


def _parts(graph: Graph, node: Any) -> list[tuple[Hashable, Any]]:
    if is_dict(node):
        return [(key_of(graph, key), value) for key, value in pairs_of(node)]
    return [(place, node[place]) for place in places_in(node)]


def _by_key(tables: Iterable[Iterable[tuple[Any, Any]]]) -> list[list[Any]]:
    found: dict[Hashable, list[Any]] = {}
    for table in tables:
        for key, value in table:
            found.setdefault(key, []).append(value)
    return list(found.values())
