"""Where a loader is in its data, and which share of that data is this process's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist


@dataclass(frozen=True)
class Position:
    """The point just after the last batch that the user was handed."""

    seed: int
    epoch: int = 0
    offset: int = 0
    """How much of the epoch is used up, by all ranks: samples, or a batch sampler's or stream's batches."""
    fingerprint: int | None = None
    """A hash of how the epoch began, to notice a sampler that doesn't repeat itself."""
    stream: dict[str, Any] | None = None
    """For an iterable dataset, torchdata's state. At the start of a stored epoch, the dataset's own."""

    def next_epoch(self) -> Position:
        return Position(self.seed, self.epoch + 1)


class Split(NamedTuple):
    rank: int
    world_size: int


def default_split() -> Split:
    """Asked at each use, because a loader may be built before the process group."""
    if dist.is_available() and dist.is_initialized():
        return Split(dist.get_rank(), dist.get_world_size())
    return Split(0, 1)
