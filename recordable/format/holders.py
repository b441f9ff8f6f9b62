"""The record that says which ranks held what, after a save by ranks that held different things."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordable.format import layout
from recordable.format.nodes import entries
from recordable.format.records import Node, Record, Records, follow
from recordable.format.strict_json import Form, conforms

_RANKS: Form = [[int, int]]
_ITEMS: Form = {"in": object, "ranks": _RANKS, "items": [int]}
_ATTRIBUTE: Form = {"in": object, "path": str, "attribute": str, "values": [[_RANKS, object]]}
_MIXED: Form = {"in": object, "path": str, "mixed": str}


class Mixture(enum.StrEnum):
    CLASS = "class"
    """A module was of another class on each of several ranks."""
    ORDER = "order"
    """The names of a `Sequential`'s layers do not say how those of several ranks follow each other."""
    PARAMETERS = "parameters"
    """An optimizer had other parameters on each, so their positions are made up."""


class Items(NamedTuple):
    """The entries of a container that only some ranks had."""

    container: Node
    ranks: frozenset[int]
    positions: Sequence[int]

    def key_nodes(self) -> list[Node]:
        listed = entries(self.container)
        return [listed[position][0] for position in self.positions if 0 <= position < len(listed)]


class Attribute(NamedTuple):
    """One that the ranks had other values of, in an object of which they held different parts."""

    attributes: Node
    path: str
    name: str
    values: Sequence[tuple[frozenset[int], Node]]


class Mixed(NamedTuple):
    node: Node
    path: str
    kind: str


@dataclass
class Holders:
    """The nodes that it is about are links, which are not followed until they are needed."""

    size: int
    """How many ranks saved the checkpoint."""
    items: list[Items] = field(default_factory=list)
    attributes: list[Attribute] = field(default_factory=list)
    mixed: list[Mixed] = field(default_factory=list)

    @classmethod
    def of(cls, records: Records) -> Holders:
        found = cls(len(layout.rank_records(records)) or 1)
        if layout.HOLDERS in records:
            for _, note in entries((record := records[layout.HOLDERS]).root):
                found._add(note, record)
        return found

    @property
    def were_alike(self) -> bool:
        return not (self.items or self.attributes or self.mixed)

    def _add(self, note: Any, record: Record) -> None:
        if conforms(note, _ITEMS):
            self.items.append(Items(note["in"], self._ranks(note["ranks"]), note["items"]))
        elif conforms(note, _ATTRIBUTE) and type(follow(note["in"])) is dict:
            values = [(self._ranks(runs), value) for runs, value in note["values"]]
            self.attributes.append(Attribute(note["in"], note["path"], note["attribute"], values))
        elif conforms(note, _MIXED):
            self.mixed.append(Mixed(note["in"], note["path"], note["mixed"]))
        else:
            raise record.malformed("a note of who held what has another form")

    def _ranks(self, runs: Sequence[Sequence[int]]) -> frozenset[int]:
        return frozenset(
            rank for first, last in runs for rank in range(max(first, 0), min(last + 1, self.size))
        )


def as_runs(ranks: frozenset[int]) -> list[list[int]]:
    """Return the first and the last of each run of consecutive ranks."""
    firsts, lasts = (sorted(rank for rank in ranks if rank + step not in ranks) for step in (-1, 1))
    return [list(run) for run in zip(firsts, lasts, strict=True)]
