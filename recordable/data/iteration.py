"""One pass over a loader, which keeps the loader's position up to date."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

from recordable.data.cautions import warn_if_at_odds, warn_if_bypassed
from recordable.data.position import Position
from recordable.data.progress import Progress
from recordable.data.source import Source
from recordable.data.trainers import training_loop


class Iteration:
    """Yields the batch at the loader's position, whatever has moved that since the last one."""

    _next: Position
    _token: object

    def __init__(self, source: Source, progress: Progress, sampler_epoch: int) -> None:
        self._source = source
        self._progress = progress
        self._sampler_epoch = sampler_epoch
        """What the program may have told its own sampler, which doesn't pass it on to the loader."""
        self._has_begun = False
        self._is_read_ahead = False
        self._pass: object = None
        self._batches: Iterator[tuple[Any, Position]] | None = None
        self._read_from(progress.upcoming)  # Workers start now, as a `DataLoader`'s do.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            raise StopIteration
        progress = self._progress
        start = self._continue() if self._has_begun else self._begin()
        is_prefetched = (start.epoch, start.offset) == (self._next.epoch, self._next.offset)
        if progress.reader is not self._token or not is_prefetched:
            self._read_from(start)
        progress.position, progress.announced, progress.announced_pass = start, None, self._pass
        try:
            batch, self._next = next(self._batches)
        except StopIteration:
            # Only now, not with the last batch: a run saved on that batch has yet to leave its inner
            # loop, and must come back to the same epoch to do whatever follows that loop.
            self._batches = None
            progress.end_epoch()
            raise
        if not self._is_read_ahead:  # Otherwise the batch counts as used when the one after it is taken.
            progress.position = self._next
        return batch

    def _begin(self) -> Position:
        progress, loop = self._progress, training_loop()
        if loop is not None:
            self._is_read_ahead = loop.reads_ahead
            warn_if_at_odds(loop, progress, self._source)
        elif progress.announced is None and not progress.is_restored:
            warn_if_bypassed(self._sampler_epoch, progress.position)
        progress.begin_pass(loop)
        self._has_begun, self._pass = True, progress.announced_pass
        return progress.position

    def _continue(self) -> Position:
        progress = self._progress
        # A pass with an announcement of its own, such as a validation, takes no batch away from this one.
        was_interrupted = progress.announced_pass not in (None, self._pass)
        if progress.reader is self._token or was_interrupted:
            return self._next
        self._pass = progress.announced_pass
        return progress.position

    def _read_from(self, start: Position) -> None:
        self._batches, self._next = self._source.read(start), start
        self._token = self._progress.reader = object()
