"""What the checkpoint says of who held what, by the nodes that it is about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from recordable.format.holders import Attribute, Holders, Mixture
from recordable.format.nodes import has_field, is_plain
from recordable.format.records import Node, follow


class SavedParts:
    def __init__(self, holders: Holders) -> None:
        """Make it before `rename` moves anything, since the notes count positions."""
        self.size, self.were_alike = holders.size, holders.were_alike
        self._holders = {
            (id(follow(items.container)), _name(key)): items.ranks
            for items in holders.items
            for key in items.key_nodes()
        }
        self._attributes = defaultdict[int, list[Attribute]](list)
        for attribute in holders.attributes:
            self._attributes[id(follow(attribute.attributes))].append(attribute)
        self._pooled = {id(follow(each.node)) for each in holders.mixed if each.kind == Mixture.PARAMETERS}
        for mixed in holders.mixed:
            if mixed.kind == Mixture.CLASS and has_field(module := follow(mixed.node), "class"):
                del module.fields["class"]  # So that any class will do.

    def holders(self, container: Node, key: Node) -> frozenset[int] | None:
        """None if all ranks that had the container had this entry."""
        return self._holders.get((id(container), _name(key)))

    def differing_among(self, attributes: Node) -> list[Attribute]:
        return self._attributes.get(id(attributes), [])

    def is_pooled(self, optimizer: Node) -> bool:
        return id(optimizer) in self._pooled


def _name(key: Node) -> Hashable:
    return (repr(key),) if is_plain(key) else id(follow(key))
