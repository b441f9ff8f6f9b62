"""One worker's pass over an iterable dataset, which can be stopped after any batch and taken up again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from recordable.data.hugging_face import state_loses_samples
from recordable.data.seeds import borrowed_generators, seed_generators
from recordable.data.stream_state import load_state, same_state, state_of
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

    def __init__(self, stream: Stream) -> None:
        info = get_worker_info()
        self._stream = stream
        self._key: tuple[int | str, ...] = ("stream", *stream.key, info.id if info else 0)
        self._first: dict[str, Any] | None = None
        """The states after the first batch. A stream that is there after a resume has gone back to its start."""
        self._is_lossy = False
        self._unproven: dict[str, Any] | None = None
        """The state that was loaded, until a batch shows that the stream heeded it."""
        self._open()

    def __iter__(self) -> Cursor:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        stream, size = self._stream, self._stream.batch_size or 1
        with borrowed_generators():
            samples = self._take(size)
            if (loaded := self._unproven) is not None:
                self._unproven = None
                if samples and same_state(self._states(), self._first):
                    if not self._read_up_to(loaded):
                        self._jump_to(loaded)  # It had not rewound, but come round to the same state.
                    samples = self._take(size)
            # Remembered because many datasets rewind when they end, and then look as if they hadn't begun.
            self._ended = len(samples) < size
            if not samples or (self._ended and stream.drop_last):
                raise StopIteration
            self._batches += 1
            batch = stream.collate_fn(samples if stream.batch_size else samples[0])
            if self._batches == 1:
                self._is_lossy = any(map(state_loses_samples, (stream.dataset, self._samples)))
                self._first = self._states()
            return batch

    def state_dict(self) -> dict[str, Any]:
        progress = {
            "batches": self._batches,
            "ended": self._ended,
            "first": self._first,
            "lossy": self._is_lossy,
        }
        # Until it reads, a dataset that was just given a state may not show it.
        return self._unproven or progress | self._states()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first = state.get("first")
        self._is_lossy = state.get("lossy") or state_loses_samples(self._stream.dataset)
        has_state = state["dataset"] is not None or state["iterator"] is not None
        if has_state and not self._is_lossy:
            self._jump_to(state)
            self._unproven = state
        elif not state["ended"] and not self._read_up_to(state, reopen=False):
            warn(
                f"{type(self._stream.dataset).__name__} was read again up to the saved position, but did not "
                "come to the saved state, so the rest of this epoch may repeat or miss samples. Make its order "
                "depend only on its seed and on set_epoch(epoch)."
            )
        self._batches, self._ended = state["batches"], state["ended"]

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

    def _read_up_to(self, state: dict[str, Any], *, reopen: bool = True) -> bool:
        """Read the batches that `state` counts, and tell whether that has led to `state`."""
        if reopen:
            self._open()
        for _ in islice(self, state["batches"]):
            pass
        states = self._states()
        return not state["batches"] or same_state(states, {name: state[name] for name in states})

    def _states(self) -> dict[str, Any]:
        dataset = self._stream.dataset
        return {
            "dataset": state_of(dataset),
            "iterator": None if self._samples is dataset else state_of(self._samples),
        }

    def _take(self, size: int) -> list[Any]:
        seed_generators(*self._key, self._batches)
        # Not `islice`: it calls `__iter__`, which rewinds a dataset that is its own iterator.
        samples: list[Any] = []
        with suppress(StopIteration):
            while len(samples) < size:
                samples.append(next(self._samples))
        return samples

    def _open(self) -> None:
        self._batches, self._ended = 0, False
        with borrowed_generators():
            seed_generators(*self._key, "open")
            self._samples = iter(self._stream.dataset)
