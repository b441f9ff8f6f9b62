"""Reading a map-style dataset from a position, through a plain `DataLoader`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset

from recordable.data.order import BatchPlan, Order
from recordable.data.position import Position
from recordable.data.seeds import borrowed_generators, seed_generators
from recordable.data.workers import start_reading, worker_arguments


class IndexedSource:
    def __init__(self, plain: DataLoader[Any], order: Order) -> None:
        self._dataset = plain.dataset
        self._steps = _Steps(order)
        reader = _Reader(plain.dataset, plain.collate_fn, batched=plain.batch_sampler is not None)
        self.loader = DataLoader(reader, sampler=self._steps, **worker_arguments(plain))

    @property
    def order(self) -> str:
        return self._steps.order.name

    @property
    def dataset_length(self) -> int | None:
        return len(self._dataset) if isinstance(self._dataset, Sized) else None

    def __len__(self) -> int:
        return len(self._steps.order)

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        self._steps.start = start
        batches: Iterator[tuple[Any, Position]] = start_reading(self.loader, start)
        return batches

    def has_used_up(self, position: Position, dataset_length: int) -> bool:
        order = self._steps.order
        return order.covers(self.dataset_length) and not order.fills_a_batch(dataset_length - position.offset)

    def to_store(self, position: Position) -> Position:
        return position

    def from_store(self, position: Position, order: str, dataset_length: int | None) -> Position:
        if position.offset and self.dataset_length and self.dataset_length != dataset_length:
            # The dataset grew after the epoch's last batch, and that epoch must stay used up.
            return Position(position.seed, position.epoch, offset=self.dataset_length)
        return position if position.offset else Position(position.seed, position.epoch)


@dataclass
class _Steps:
    """The `DataLoader`'s sampler. Moving its start, not replacing it, keeps persistent workers alive."""

    order: Order
    start: Position = Position(seed=0)  # noqa: RUF009 (it is frozen)

    def __iter__(self) -> Iterator[BatchPlan]:
        return self.order.steps(self.start)


@dataclass(frozen=True)
class _Reader(Dataset[tuple[Any, Position]]):
    """Turns a step into a batch, in any process. The position travels with it, so prefetching can't count."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool

    def __getitem__(self, step: BatchPlan) -> tuple[Any, Position]:
        with borrowed_generators():
            # Randomness in `collate_fn` carries on from the last sample's.
            return self.collate_fn(self._samples(step)), step.after

    def _samples(self, step: BatchPlan) -> Any:
        seed, epoch = step.after.seed, step.after.epoch
        if self.batched and _reads_whole_batches(self.dataset):
            seed_generators("batch", seed, epoch, *step.draws)
            return self.dataset.__getitems__(step.indices)
        samples = []
        for index, draw in zip(step.indices, step.draws, strict=True):
            seed_generators("sample", seed, epoch, draw)
            samples.append(self.dataset[index])
        return samples if self.batched else samples[0]


def _reads_whole_batches(dataset: Any) -> bool:
    # Every Subset has `__getitems__`, but it is only a loop unless the dataset inside has one too.
    if type(dataset) is Subset:
        return _reads_whole_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))
