"""What the checkpoint says of who held what."""

from __future__ import annotations

from collections.abc import Hashable

from recordable.distributed.own_part.claims import Claim
from recordable.format.holders import Holders, is_among
from recordable.format.records import Node, Records, Tagged, follow, gap_in, has_field, is_plain
from recordable.paths import TreePath


class SavedParts:
    def __init__(self, records: Records, rank: int | None) -> None:
        """Put the attributes that were this rank's in the tree. `rank` is None in a job of another size."""
        holders = Holders.of(records)
        self.is_union = holders is not None
        self.unrestored: list[TreePath] = []
        """The attributes of which no rank's value applies."""
        self._claims: dict[tuple[int, Hashable], Claim] = {}
        if holders is None:
            return
        for items in holders.items:
            claim = Claim.SAVED if rank is not None and is_among(rank, items.ranks) else Claim.NONE
            self._claims.update(((id(follow(items.container)), _name(key)), claim) for key in items.keys())  # noqa: SIM118
        for link, path, name, values in holders.attributes:
            own = [value for ranks, value in values if rank is not None and is_among(rank, ranks)]
            if isinstance(attributes := follow(link), dict) and isinstance(link, Tagged):
                attributes[name] = own[0] if own else gap_in(link.record, "each rank had its own")
                self.unrestored += [] if own else [tuple(path.split("/"))]
        for link, _ in holders.modules:
            if has_field(module := follow(link), "class"):
                del module.fields["class"]

    def claim(self, container: Node, key: Node) -> Claim | None:
        """None if all ranks had this entry."""
        return self._claims.get((id(container), _name(key)))


def _name(key: Node) -> Hashable:
    return key if is_plain(key) else ("node", id(follow(key)))  # type: ignore[return-value]
