"""Reading an iterable dataset from a position, through torchdata's `StatefulDataLoader`.

torchdata keeps each worker's state in step with the batches handed out. `Stream` adds what it leaves out:
reproducible randomness, with the global generators left alone. Workers read copies of the dataset, which
start each epoch afresh. Without workers the dataset itself moves, and has to be put back at times.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from recordable.data.cursor import Stream
from recordable.data.hugging_face import forget_loaded_states, state_loses_samples
from recordable.data.position import Position, Split, default_split
from recordable.data.seeds import borrowed_generators, seed_generators
from recordable.data.stream_state import rewind, same_state, state_between_passes
from recordable.data.workers import start_reading, worker_arguments
from recordable.errors import UnsupportedError


class StreamedSource:
    dataset_length = None

    def __init__(self, plain: DataLoader[Any], split: Split | None) -> None:
        self._plain = plain
        self._dataset: Any = plain.dataset
        self._split = split
        self._opening: Any = None
        """The dataset's state before a pass that has moved it and has not come to its end."""
        self._has_loaded = False
        """Whether the dataset was given a state since it last began a pass at the start."""
        if isinstance(self._dataset, IterDataPipe):
            raise UnsupportedError(
                "ResumableLoader doesn't shard or seed an IterDataPipe, so workers would repeat each other's "
                "samples.",
                remedy="Use an IterableDataset that picks its own share.",
            )
        try:
            from torchdata.stateful_dataloader import StatefulDataLoader
        except ImportError as error:
            raise UnsupportedError(
                f"{type(self._dataset).__name__} is an iterable dataset, and resuming one needs torchdata.",
                remedy="Run `pip install torchdata`.",
            ) from error
        self._loader_class = StatefulDataLoader

    @property
    def order(self) -> str:
        plain, ranks = self._plain, (self._split or default_split()).world_size
        return f"stream (batch_size={plain.batch_size}, num_workers={plain.num_workers}, ranks={ranks})"

    def __len__(self) -> int:
        return len(self._plain)

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        plain, dataset, saved = self._plain, self._dataset, copy.deepcopy(start.stream)
        if saved is not None and saved.pop("rank", self._rank) != self._rank:
            # Lightning gives every rank the state of rank 0, of which only the count holds for the others.
            return islice(self.read(Position(start.seed, start.epoch)), start.offset, None)
        if saved is None or state_loses_samples(dataset):  # Either way, reading begins at the first sample.
            self._rewind(self._opening, start)
        self._set_epoch(start)
        opening = self._opening_state()
        key = (start.seed, start.epoch, self._rank)
        stream = Stream(dataset, plain.collate_fn, plain.batch_size, plain.drop_last, key)
        loader = self._loader_class(stream, **worker_arguments(plain))
        if saved is not None:
            loader.load_state_dict(saved)
            self._opening, self._has_loaded = opening, True
        return self._with_positions(start_reading(loader, start), start, opening)

    def to_store(self, position: Position) -> Position:
        if position.offset or (state := self._opening_state()) is None:
            return position
        return replace(position, stream={"dataset": copy.deepcopy(state), "rank": self._rank})

    def from_store(self, position: Position, order: str, dataset_length: int | None) -> Position:
        if position.offset or position.stream is None:
            return position
        if order == self.order and position.stream["rank"] == self._rank:
            self._rewind(position.stream["dataset"], position)
        return replace(position, stream=None)

    def has_used_up(self, position: Position, dataset_length: int) -> bool:
        return False

    @property
    def _rank(self) -> int:
        return (self._split or default_split()).rank

    def _with_positions(self, batches: Any, start: Position, opening: Any) -> Iterator[tuple[Any, Position]]:
        offset = start.offset

        def advance() -> tuple[Any, Position]:
            nonlocal offset
            try:
                batch = next(batches)
            except StopIteration:
                self._opening = None
                raise
            self._opening, offset = opening, offset + 1
            return batch, replace(start, offset=offset, stream=batches.state_dict() | {"rank": self._rank})

        return iter(advance, None)  # Unlike a generator, it can go on after a batch that raises.

    def _opening_state(self) -> Any:
        if self._opening is not None or self._plain.num_workers:
            return self._opening
        with borrowed_generators():
            return state_between_passes(self._dataset)

    def _rewind(self, state: Any, start: Position) -> None:
        with borrowed_generators():
            if state is not None and not same_state(state, state_between_passes(self._dataset)):
                self._set_epoch(start)
                seed_generators("rewind", start.seed, start.epoch)
                rewind(self._dataset, state)
                self._has_loaded = True
        if self._has_loaded:
            forget_loaded_states(self._dataset)
        self._opening, self._has_loaded = None, False

    def _set_epoch(self, start: Position) -> None:
        if hasattr(self._dataset, "set_epoch"):
            with borrowed_generators():
                seed_generators("order", start.seed, start.epoch)
                self._dataset.set_epoch(start.epoch)
