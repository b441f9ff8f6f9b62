"""What a loader needs of its data, whether that is a map-style dataset, an iterable one, or absent."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from recordable.data.position import Position
from recordable.errors import RebuildError


class Source(Protocol):
    @property
    def order(self) -> str:
        """Names what an offset counts. A position within an epoch holds only under the same name."""

    @property
    def dataset_length(self) -> int | None: ...

    def __len__(self) -> int: ...

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        """Each batch from `start` to the end of its epoch, with the position after it."""

    def has_used_up(self, position: Position, dataset_length: int) -> bool:
        """Whether `position` is known to follow the last batch of an epoch over a dataset of that length."""

    def to_store(self, position: Position) -> Position:
        """`position`, with whatever else another process needs in order to go on from it."""

    def from_store(self, position: Position, order: str, dataset_length: int | None) -> Position:
        """Take up what `to_store` gave, in a source that had this order and length."""


@dataclass(frozen=True)
class NoSource:
    order: str
    dataset_length: int | None

    def __len__(self) -> int:
        self.read(Position(seed=0))

    def read(self, start: Position) -> NoReturn:
        raise RebuildError(
            "This ResumableLoader was loaded from a checkpoint, which holds its position but not its dataset.",
            remedy="Build one over the dataset, then fill it with recordable.restore or with "
            "new.load_state_dict(loaded.state_dict()).",
        )

    def has_used_up(self, position: Position, dataset_length: int) -> bool:
        return False

    def to_store(self, position: Position) -> Position:
        return position

    def from_store(self, position: Position, order: str, dataset_length: int | None) -> Position:
        return position
