"""Find out all that loading some nodes will take, before any of it is imported or read."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from recordable.format.records import COMPOUND, Link, Node, Record, Tagged, follow
from recordable.format.tags import Kind, Role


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
    holds_state: bool = False
    """Whether a module, an optimizer or the like is among the nodes."""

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
    stack, visited = list(nodes), found.nodes
    links: list[Link] = []
    while stack or links:
        if not stack:  # The records behind the links are fetched together, to save round trips.
            links[0].record.records.fetch(link.path for link in links if "record" in link)
            stack, links = [follow(link) for link in links], []
        node = stack.pop()
        if not isinstance(node, COMPOUND) or (key := id(node)) in visited or key in known:
            continue
        visited.add(key)
        if type(node) is Link:
            links.append(node)
        elif instead and key in instead:
            stack += reversed(instead[key])
        elif isinstance(node, Tagged):
            stack += _note(node, found)
        else:
            stack += reversed(node.values() if isinstance(node, dict) else node)
    return found


def _note(node: Tagged, found: Requirements) -> list[Node]:
    """Add what one node needs, and return the nodes inside it."""
    fields, declared, kind = node.fields, node.declared, node.declared.kind
    if node.array:
        found.arrays.append(node)
    elif kind is Kind.GAP:
        found.gaps.append(node)
        return []
    elif kind is Kind.PICKLE:
        found.pickles.append(node)
    found.tags.setdefault(node.tag, node)
    found.records.add(node.record)
    found.holds_state |= declared.holds_state or "state_dict" in fields
    if declared.facts.issuperset(fields):  # As for most tensors.
        return []
    inside = []
    for name, value in reversed(fields.items()):
        if name not in declared.fields:
            if kind is Kind.OPAQUE:  # An integration's codec may have fields of its own.
                inside.append(value)
        elif (role := node.role(name)) is Role.IMPORT:
            found.names.add(value)
            found.named.append(node)
        elif role not in (Role.FACT, Role.RESTATED):
            inside.append(value)
    return inside
