"""Which samples make up each batch of an epoch, on each rank.

All ranks walk one order. Each step takes the next `batch_size * world_size` items of it and deals
them out in turn, as `DistributedSampler` does. What has been used is therefore always a prefix of
the order, and its length is a position that holds at any batch size and world size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import accumulate, chain, cycle, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from recordable.data.position import Position, Split, default_split
from recordable.data.samplers import Shuffled, draw, own_split, unsplit
from recordable.data.seeds import borrowed_generators, derive_seed
from recordable.logs import warn

_FINGERPRINTED = 64  # items at the start of an epoch


@dataclass(frozen=True)
class BatchPlan:
    """One batch for this rank to read."""

    indices: list[Any]
    draws: list[int | str]
    """For each index, what its randomness derives from, beside the seed and the epoch."""
    after: Position


@dataclass(frozen=True)
class Order:
    name: str
    sampler: Any
    batch_size: int = 1
    """Items of the sampler in one batch."""
    drop_last: bool = False
    batched: bool = False
    """Each item is a whole batch."""
    distinct: bool = False
    """Items are integers, and none comes twice in an epoch."""
    split: Split | None = None
    already_split: bool = False
    """The sampler yields only this rank's share."""

    def __len__(self) -> int:
        with borrowed_generators():  # A bucketing sampler may shuffle in order to count its batches.
            share = _divide_up(len(self.sampler), self._dealing().world_size)
        return share // self.batch_size if self.drop_last else _divide_up(share, self.batch_size)

    def steps(self, start: Position) -> Iterator[BatchPlan]:
        """The rest of the epoch. Skipping to `start` runs the sampler, but reads no sample."""
        rank, world_size = self._dealing()
        items = draw(self.sampler, start.seed, start.epoch, batched=self.batched)
        head = list(islice(items, max(_FINGERPRINTED, world_size)))
        fingerprints = self._fingerprints(head)

        def position(offset: int) -> Position:
            return Position(start.seed, start.epoch, offset, fingerprints[min(offset, len(fingerprints) - 1)])

        if start.offset and start.fingerprint not in (None, position(start.offset).fingerprint):
            _warn_of_new_order(start.epoch)

        offset, rest = start.offset, islice(chain(head, items), start.offset, None)
        while taken := list(islice(rest, self.batch_size * world_size)):
            padded = taken + list(islice(cycle(head), -len(taken) % world_size))
            share = padded[rank::world_size]
            if self.drop_last and len(share) < self.batch_size:
                return
            places = range(offset + rank, offset + len(padded), world_size)
            offset += len(taken)
            indices = share[0] if self.batched else share
            yield BatchPlan(indices, self._draws(indices, places), position(offset))

    def covers(self, dataset_length: int | None) -> bool:
        """Whether an epoch has one item for each sample of such a dataset, save any that ranks can't share."""
        if (
            self.batched
            or self.already_split
            or dataset_length is None
            or not isinstance(self.sampler, Sized)
        ):
            return False
        with borrowed_generators():
            return 0 <= dataset_length - len(self.sampler) < self._dealing().world_size

    def fills_a_batch(self, items: int) -> bool:
        """Whether that many items at the end of an epoch are handed out."""
        world_size = self._dealing().world_size
        is_padded = not (isinstance(self.sampler, DistributedSampler) and self.sampler.drop_last)
        share = _divide_up(items, world_size) if is_padded else items // world_size
        return share >= (self.batch_size if self.drop_last else 1)

    def _dealing(self) -> Split:
        return Split(0, 1) if self.already_split else self.split or default_split()

    def _draws(self, indices: list[Any], places: range) -> list[int | str]:
        if self.distinct:
            return indices
        # An index may come twice, and must not get the same augmentation twice: go by its place instead.
        owner = self.split.rank if self.already_split and self.split else 0
        if self.batched:
            return [f"{owner}/{places[0]}/{within}" for within in range(len(indices))]
        return [f"{owner}/{place}" for place in places]

    def _fingerprints(self, head: list[Any]) -> list[int | None]:
        """A hash of each prefix of `head`; none where it would make the ranks' states differ."""
        if self.already_split:
            return [None]
        hashes = accumulate(map(repr, head[:_FINGERPRINTED]), derive_seed, initial=0)
        return [value >> 32 for value in hashes]


def order_of(plain: DataLoader[Any], *, shuffle: bool, split: Split | None) -> Order:
    """The order that stands in for the samplers of `plain`."""
    batches: Any = plain.batch_sampler
    sampler: Any
    if batches is None:
        sampler, size, drop_last, batched = plain.sampler, 1, False, False
    elif type(batches) is BatchSampler:
        sampler, size, drop_last, batched = batches.sampler, batches.batch_size, batches.drop_last, False
    else:
        sampler, size, drop_last, batched = batches, 1, False, True

    if shuffle:
        return Order("shuffled", Shuffled(sampler.data_source), size, drop_last, distinct=True, split=split)
    if type(sampler) is SequentialSampler:
        return Order("sequential", sampler, size, drop_last, distinct=True, split=split)
    own = own_split(sampler)
    if type(sampler) is DistributedSampler:
        return Order("DistributedSampler", unsplit(sampler), size, drop_last, distinct=True, split=own)
    name = "batch_sampler" if batched else "sampler"
    if own:
        name = f"{name} for {own.world_size} ranks"
    return Order(name, sampler, size, drop_last, batched, split=own or split, already_split=own is not None)


def _divide_up(total: int, size: int) -> int:
    return -(-total // size)


def _warn_of_new_order(epoch: int) -> None:
    warn(
        f"The sampler now orders epoch {epoch} differently than when the position was taken, so the rest "
        "of this epoch may repeat or miss samples. Either its settings changed, or it carries state from "
        "one epoch to the next: derive that state in a set_epoch(epoch) method."
    )
