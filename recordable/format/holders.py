"""The record that says which ranks held what, after a save by ranks that held different things."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from recordable.format import layout
from recordable.format.records import Node, Record, Records, entries, follow
from recordable.format.strict_json import Form, conforms

Ranks: TypeAlias = Sequence[Sequence[int]]
"""The first and the last of each run of consecutive ranks."""

_RANKS: Form = [[int, int]]
_ITEMS: Form = {"in": object, "ranks": _RANKS, "items": [int]}
_ATTRIBUTE: Form = {"in": object, "path": str, "attribute": str, "values": [[_RANKS, object]]}
_CLASS: Form = {"in": object, "path": str}


class Items(NamedTuple):
    """The entries of a container that only some ranks had."""

    container: Node
    ranks: Ranks
    positions: Sequence[int]

    def keys(self) -> list[Node]:
        listed = entries(self.container)
        return [listed[position][0] for position in self.positions if 0 <= position < len(listed)]


class Attribute(NamedTuple):
    """One that the ranks had other values of, in an object of which they held different parts."""

    attributes: Node
    path: str
    name: str
    values: Sequence[tuple[Ranks, Node]]


class MixedModule(NamedTuple):
    """A module that was of another class on each of several ranks."""

    module: Node
    path: str


@dataclass
class Holders:
    items: list[Items] = field(default_factory=list)
    attributes: list[Attribute] = field(default_factory=list)
    modules: list[MixedModule] = field(default_factory=list)

    @classmethod
    def of(cls, records: Records) -> Holders | None:
        """None if all ranks held the same. The nodes that it is about are links, which it does not follow."""
        if layout.HOLDERS not in records:
            return None
        found, record = cls(), records[layout.HOLDERS]
        for _, note in entries(record.root):
            found._add(note, record)
        return found

    def _add(self, note: Any, record: Record) -> None:
        if conforms(note, _ITEMS):
            self.items.append(Items(note["in"], note["ranks"], note["items"]))
        elif conforms(note, _ATTRIBUTE) and type(follow(note["in"])) is dict:
            self.attributes.append(Attribute(note["in"], note["path"], note["attribute"], note["values"]))
        elif conforms(note, _CLASS) and "attribute" not in note:
            self.modules.append(MixedModule(note["in"], note["path"]))
        else:
            raise record.malformed("a note of who held what has another form")


def as_runs(ranks: frozenset[int]) -> Ranks:
    firsts, lasts = (sorted(rank for rank in ranks if rank + step not in ranks) for step in (-1, 1))
    return [list(run) for run in zip(firsts, lasts, strict=True)]


def is_among(rank: int, ranks: Ranks) -> bool:
    return any(first <= rank <= last for first, last in ranks)
