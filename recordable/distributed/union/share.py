"""One rank's work in a save."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from recordable.distributed.inventory import Key


class Assignment(NamedTuple):
    """An array to write, and the folder for its file."""

    key: Key
    folder: str


class Move(NamedTuple):
    """A file that a codec has attached to a record on this rank, and its path in the checkpoint."""

    source: str
    path: str


@dataclass
class Share:
    arrays: list[Assignment] = field(default_factory=list)
    files: list[Move] = field(default_factory=list)
    per_rank: list[Key | None] = field(default_factory=list)
    """Its objects for the list under `ranks/`, with None for those that only other ranks have."""
    unstored: list[Key] = field(default_factory=list)
    """Its arrays in whose place another value is stored."""
