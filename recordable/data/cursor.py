"""One worker's pass over an iterable dataset, which can be stopped after any batch and taken up again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from recordable.data.hugging_face import state_loses_samples
from recordable.data.seeds import borrowed_generators, seed_generators
from recordable.data.stream_state import fingerprint, load_state, rewind, same_state, state_of
from recordable.logs import warn


@dataclass(frozen=True)
class Stream(IterableDataset[Any]):
    """The batches of a dataset in one epoch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    key: tuple[int, ...]
    """What all of its randomness derives from."""

    def __iter__(self) -> Cursor:
        return Cursor(self)


class Cursor:
    """It resumes by the state of the dataset and its iterator where that works, and else by reading again."""

    _samples: Iterator[Any]
    _batches: int
    _ended: bool

    def __init__(self, stream: Stream) -> None:
        info = get_worker_info()
        self._stream = stream
        self._size = stream.batch_size or 1
        self._key: tuple[int | str, ...] = ("stream", *stream.key, info.id if info else 0)
        self._first: dict[str, Any] | None = None
        """The states after the first batch. A stream that is there after a resume has gone back to its start."""
        self._fingerprint: int | None = None
        """Of the first batch's samples, to notice a stream that gives others when it is read again."""
        self._is_lossy = False
        self._unproven: dict[str, Any] | None = None
        """The state that was loaded, until a batch shows that the stream heeded it."""
        self._open()

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        stream = self._stream
        with borrowed_generators():
            samples = self._take()
            if self._unproven is not None:
                samples = self._prove(self._unproven, samples)
            # Remembered because many datasets rewind when they end, and then look as if they hadn't begun.
            self._ended = len(samples) < self._size
            if not samples or (self._ended and stream.drop_last):
                raise StopIteration
            self._batches += 1
            if self._batches == 1:
                self._first, self._fingerprint = self._states(), fingerprint(samples)
                self._is_lossy = any(map(state_loses_samples, (stream.dataset, self._samples)))
            return stream.collate_fn(samples if stream.batch_size else samples[0])

    def state_dict(self) -> dict[str, Any]:
        progress = {
            "batches": self._batches,
            "ended": self._ended,
            "first": self._first,
            "fingerprint": self._fingerprint,
            "lossy": self._is_lossy,
        }
        # Until it reads, a dataset that was just given a state may not show it.
        return self._unproven or progress | self._states()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A state may lack "first", "fingerprint" and "lossy": the first release stored none of them.
        self._first, self._fingerprint = state.get("first"), state.get("fingerprint")
        self._is_lossy = state.get("lossy") or state_loses_samples(self._stream.dataset)
        has_state = state["dataset"] is not None or state["iterator"] is not None
        if state["ended"]:
            self._prepare_next_pass(state["dataset"])
        elif has_state and not self._is_lossy:
            self._jump_to(state)
            self._unproven = state
        elif not self._read_up_to(state):
            warn(
                f"{type(self._stream.dataset).__name__} was read again up to the saved position, but gave other "
                "samples than before, so the rest of this epoch may repeat or miss samples. Give each shuffle in "
                "it a fixed seed, and vary the epochs in set_epoch(epoch)."
            )
        self._batches, self._ended = state["batches"], state["ended"]

    def _prepare_next_pass(self, state: Any) -> None:
        if state is not None and get_worker_info() is None:  # A worker's copy of the dataset makes only one.
            with borrowed_generators():
                seed_generators(*self._key, "rewind")
                rewind(self._stream.dataset, state)

    def _prove(self, loaded: dict[str, Any], samples: list[Any]) -> list[Any]:
        """The samples that follow `loaded`. They are `samples`, unless the stream rewound as it began."""
        self._unproven = None
        if not samples or not same_state(self._states(), self._first):
            return samples
        self._open()
        if not self._read_up_to(loaded):
            self._jump_to(loaded)  # It had not rewound, but come round to the same state.
        return self._take()

    def _jump_to(self, state: dict[str, Any]) -> None:
        dataset = self._stream.dataset
        if state["dataset"] is not None:
            load_state(dataset, state["dataset"])
        if state["dataset"] is not None or self._batches:
            self._open()
        if self._samples is dataset and not same_state(state_of(dataset), state["dataset"]):
            load_state(dataset, state["dataset"])  # Its `__iter__` has rewound it.
        if state["iterator"] is not None:
            load_state(self._samples, state["iterator"])
        self._batches = state["batches"]

    def _read_up_to(self, state: dict[str, Any]) -> bool:
        """Read the batches that `state` counts, and tell whether that has led to `state`."""
        if not state["batches"]:
            return True
        for _ in islice(self, state["batches"]):
            pass
        reached = self._states() | {"batches": self._batches, "fingerprint": self._fingerprint}
        return all(
            same_state(value, state[name]) for name, value in reached.items() if state.get(name) is not None
        )

    def _states(self) -> dict[str, Any]:
        dataset = self._stream.dataset
        return {
            "dataset": state_of(dataset),
            "iterator": None if self._samples is dataset else state_of(self._samples),
        }

    def _take(self) -> list[Any]:
        seed_generators(*self._key, self._batches)
        # Not `islice`: it calls `__iter__`, which rewinds a dataset that is its own iterator.
        samples: list[Any] = []
        with suppress(StopIteration):
            while len(samples) < self._size:
                samples.append(next(self._samples))
        return samples

    def _open(self) -> None:
        self._batches, self._ended = 0, False
        with borrowed_generators():
            seed_generators(*self._key, "open")
            self._samples = iter(self._stream.dataset)
