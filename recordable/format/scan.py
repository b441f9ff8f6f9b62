"""Find out all that loading some nodes will take, before any of it is imported or read."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordable.format.leads import Leads
from recordable.format.nodes import COMPOUND, compound_among
from recordable.format.records import Link, Node, Record, Tagged, follow
from recordable.format.tags import Tag


@dataclass
class Requirements:
    nodes: set[int] = field(default_factory=set)
    """The id of every node that gets built."""
    tags: dict[str, Tagged] = field(default_factory=dict)
    """The first node of each."""
    names: set[str] = field(default_factory=set)
    named: list[Tagged] = field(default_factory=list)
    """The nodes that have those names."""
    records: set[Record] = field(default_factory=set)
    gaps: list[Tagged] = field(default_factory=list)
    pickles: list[Tagged] = field(default_factory=list)
    arrays: list[Tagged] = field(default_factory=list)

    @property
    def packages(self) -> set[str]:
        return {name.partition(".")[0] for name in (*self.tags, *self.names)}


def scan(
    nodes: Iterable[Node], known: Container[int] = (), instead: Mapping[int, Sequence[Node]] | None = None
) -> Requirements:
    """Walk everything that the nodes lead to, except the nodes whose ids are `known`.

    `instead` has, by their ids, the nodes that are built from other nodes than they hold.
    """
    found = Requirements()
    stack, visited = compound_among(list(nodes)), found.nodes
    links: list[Link] = []
    while stack or links:
        if not stack:  # The records behind the links are fetched together, to save round trips.
            links[0].record.records.fetch(link.path for link in links if "record" in link)
            stack, links = compound_among([follow(link) for link in links]), []
            continue
        if (key := id(node := stack.pop())) in visited or key in known:
            continue
        visited.add(key)
        if type(node) is Link:
            links.append(node)
        elif instead and key in instead:
            stack += reversed(compound_among(instead[key]))
        elif inside := _note(node, found) if type(node) is Tagged else _inside(node):
            stack += inside[::-1]
    return found


def leads_to_state(known: Container[int]) -> Leads:
    """Return a test of whether a node leads to a module, an optimizer or the like that is not `known`."""

    def inside(node: Any) -> list[Node] | None:
        if id(node) in known:
            return []
        if type(node) is Link:
            return compound_among([follow(node)])
        is_state = type(node) is Tagged and (node.declared.holds_state or "state_dict" in node)
        return None if is_state else _inside(node)

    return Leads(inside)


def _note(node: Tagged, found: Requirements) -> list[Node]:
    """Add what one node needs, and return the compound nodes that it is built from."""
    fields, declared = node.fields, node.declared
    if declared.may_have_elements and node.array:
        found.arrays.append(node)
    elif node.tag == "gap":
        found.gaps.append(node)
        return []
    elif node.tag == "pickle":
        found.pickles.append(node)
    if node.tag not in found.tags:
        found.tags[node.tag] = node
    found.records.add(node.record)
    if declared.facts.issuperset(fields):  # As for most tensors.
        return []
    for name in declared.imports:
        if name in fields:
            found.names.add(fields[name])
            found.named.append(node)
    return _ingredients(fields, declared)


def _inside(node: Any) -> list[Node]:
    if type(node) is Tagged:
        return _ingredients(node.fields, node.declared)
    return compound_among(node if type(node) is list else node.values())


def _ingredients(fields: Mapping[str, Node], declared: Tag) -> list[Node]:
    found: list[Node] = []
    for name, value in fields.items():
        is_part = name in declared.ingredients or (declared.is_open and name not in declared.fields)
        if is_part and isinstance(value, COMPOUND):
            found.append(value)
    return found
