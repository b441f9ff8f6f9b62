"""Reading an iterable dataset from a position, through torchdata's `StatefulDataLoader`.

torchdata keeps each worker's state in step with the batches handed out. The wrapper here adds what it
leaves out: reproducible randomness, with the global generators left alone.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from recordable.data.position import Position, Split, default_split
from recordable.data.seeds import borrowed_generators, seed_generators
from recordable.data.workers import start_reading, worker_arguments
from recordable.errors import UnsupportedError


class StreamedSource:
    dataset_length = None

    def __init__(
        self, dataset: Any, split: Split | None, batching: dict[str, Any], loading: dict[str, Any]
    ) -> None:
        if isinstance(dataset, IterDataPipe):
            raise UnsupportedError(
                "ResumableLoader doesn't shard or seed an IterDataPipe, so workers would repeat each other's "
                "samples.",
                remedy="Use an IterableDataset that picks its own share.",
            )
        try:
            from torchdata.stateful_dataloader import StatefulDataLoader
        except ImportError as error:
            raise UnsupportedError(
                f"{type(dataset).__name__} is an iterable dataset, and resuming one needs torchdata.",
                remedy="Run `pip install torchdata`.",
            ) from error
        self._dataset = dataset
        self._split = split
        self._plain = DataLoader(dataset, **batching)  # Checks the arguments, and fills in their defaults.
        self._workers = loading.get("num_workers", 0)
        # Each epoch starts new workers: they must learn its number, and begin as a resumed run's would.
        arguments = worker_arguments(loading) | {"persistent_workers": False}
        self._new_loader = partial(StatefulDataLoader, **arguments)

    @property
    def order(self) -> str:
        ranks = (self._split or default_split()).world_size
        return f"stream (batch_size={self._plain.batch_size}, num_workers={self._workers}, ranks={ranks})"

    def __len__(self) -> int:
        return len(self._plain)

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        if hasattr(self._dataset, "set_epoch"):
            with borrowed_generators():
                seed_generators("order", start.seed, start.epoch)
                self._dataset.set_epoch(start.epoch)
        plain, rank = self._plain, (self._split or default_split()).rank
        key = (start.seed, start.epoch, rank)
        stream = _Stream(self._dataset, plain.collate_fn, plain.batch_size, plain.drop_last, key)
        loader = self._new_loader(stream)
        if start.stream is not None:
            loader.load_state_dict(copy.deepcopy(start.stream))
        batches = start_reading(loader, start)

        def with_position(offset: int, batch: Any) -> tuple[Any, Position]:
            return batch, replace(start, offset=offset, stream=batches.state_dict())

        return map(with_position, count(start.offset + 1), batches)


@dataclass(frozen=True)
class _Stream(IterableDataset[Any]):
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    key: tuple[int, ...]

    def __iter__(self) -> _Cursor:
        return _Cursor(self)


class _Cursor:
    """One worker's pass over a stream, batch by batch."""

    def __init__(self, stream: _Stream) -> None:
        info = get_worker_info()
        self._stream = stream
        self._key: tuple[int | str, ...] = ("stream", *stream.key, info.id if info else 0)
        self._batches = 0
        self._ended = False
        self._samples = self._open()

    def __iter__(self) -> _Cursor:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        stream, size = self._stream, self._stream.batch_size or 1
        with borrowed_generators():
            seed_generators(*self._key, self._batches)
            samples = self._take(size)
            # Remembered because many datasets rewind when they end, and then look as if they hadn't begun.
            self._ended = len(samples) < size
            if not samples or (self._ended and stream.drop_last):
                raise StopIteration
            self._batches += 1
            return stream.collate_fn(samples if stream.batch_size else samples[0])

    def state_dict(self) -> dict[str, Any]:
        dataset = self._stream.dataset
        return {
            "batches": self._batches,
            "ended": self._ended,
            "dataset": _state_of(dataset),
            "iterator": None if self._samples is dataset else _state_of(self._samples),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["dataset"] is not None:
            self._stream.dataset.load_state_dict(state["dataset"])
            self._samples = self._open()
        if state["iterator"] is not None:
            self._samples.load_state_dict(state["iterator"])
        if state["dataset"] is None and state["iterator"] is None and not state["ended"]:
            for _ in islice(self, state["batches"]):  # With no state to set, the only way there is to read.
                pass
        self._batches, self._ended = state["batches"], state["ended"]

    def _take(self, size: int) -> list[Any]:
        # Not `islice`: it calls `__iter__`, which rewinds a dataset that is its own iterator.
        samples: list[Any] = []
        with suppress(StopIteration):
            while len(samples) < size:
                samples.append(next(self._samples))
        return samples

    def _open(self) -> Any:
        with borrowed_generators():
            seed_generators(*self._key, "open")
            return iter(self._stream.dataset)


def _state_of(part: Any) -> Any:
    if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
        return copy.deepcopy(part.state_dict())  # It may hold a live buffer, which the next batch changes.
    return None
