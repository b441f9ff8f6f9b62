"""A loader's position, and where the epochs that a program announces take it."""

from __future__ import annotations

import operator
from typing import NamedTuple

from recordable.data.position import Position
from recordable.data.trainers import TrainingLoop


class _Numbering(NamedTuple):
    """The program's number for an epoch, and the loader's. They differ if it counts from 0 after a resume."""

    announced: int
    epoch: int


class Progress:
    """An announcement moves nothing until a new pass is read, so an iterator under way is not disturbed."""

    def __init__(self, seed: int) -> None:
        self.position = Position(seed)
        self.announced: int | None = None
        """The epoch that the next pass is to read, in the program's count."""
        self.reader: object = None
        """Identifies the one iteration whose prefetched batches follow on from the position."""
        self.announced_pass: object = None
        """Identifies the pass that an announcement started, and that the position belongs to."""
        self._restored: Position | None = None
        """The first announcement after a restore never goes back behind this."""
        self._restored_ahead_of: int | None = None
        """What `ahead_of` was at the save."""
        self._numbering: _Numbering | None = None

    @property
    def is_restored(self) -> bool:
        return self._restored is not None

    @property
    def upcoming(self) -> Position:
        """Where a new pass would start."""
        return self.position if self.announced is None else self._start_of(self.announced)

    @property
    def current(self) -> Position:
        """What a checkpoint holds. A loop may announce its epoch at every batch, and loses no ground by it."""
        upcoming = self.upcoming
        return self.position if upcoming.epoch == self.position.epoch else upcoming

    @property
    def ahead_of(self) -> int | None:
        """The last announced number, if the program has read past that epoch and partly into another.

        The next number starts that one again, and a resumed loader has to know so.
        """
        position, last = self.current, self._numbering
        if last is None:
            return self._restored_ahead_of if position.offset else None
        return last.announced if position.offset and position.epoch > last.epoch else None

    def announce(self, epoch: int) -> None:
        self.announced = operator.index(epoch)

    def restore(self, position: Position, ahead_of: int | None) -> None:
        self.position = self._restored = position
        self._restored_ahead_of = ahead_of
        self.announced = self.reader = self.announced_pass = self._numbering = None

    def begin_pass(self, loop: TrainingLoop | None) -> None:
        announced = self.announced if loop is None else loop.epoch
        if announced is not None:
            self.position = self._start_of(announced) if loop is None else self._start_for(loop)
            epoch = self.position.epoch
            if announced == self._restored_ahead_of:  # The restored pass is not the one that was announced.
                epoch -= 1
            self._numbering = _Numbering(announced, epoch)
            self.announced = self._restored = self._restored_ahead_of = None
            self.announced_pass = object()

    def end_epoch(self) -> None:
        self.position, self.reader = self.position.next_epoch(), None

    def _start_of(self, announced: int) -> Position:
        if self._restored is not None and announced <= self._restored.epoch:
            follows_the_save = announced - 1 == self._restored_ahead_of
            counts_from_0_and_has_read_on = announced < self._restored.epoch < self.position.epoch
            if follows_the_save or counts_from_0_and_has_read_on:
                return Position(self.position.seed, self.position.epoch)
            return self._restored
        last = self._numbering
        if last is None or announced < last.announced:
            epoch = announced
        elif announced == last.announced:
            epoch = last.epoch
        else:  # A loop that makes several passes in each of its epochs is ahead of its own count.
            epoch = max(last.epoch + announced - last.announced, self.position.epoch)
        return Position(self.position.seed, epoch)

    def _start_for(self, loop: TrainingLoop) -> Position:
        """Lightning's numbers drift from the loader's: it adds one whenever a fit stops, even in mid-epoch."""
        if self._restored is not None:
            position, has_moved_on = self._restored, loop.epoch > 0
        elif self._numbering is not None:
            position, has_moved_on = self.position, loop.epoch > self._numbering.announced
        else:
            return self._start_of(loop.epoch)
        if loop.batches_done:
            return position
        if has_moved_on:
            return position.next_epoch() if position.offset else position
        return self._start_of(loop.epoch)
