"""What lies in a run's folder at one moment: its steps, and the folders that hold no step."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from recordable.checkpoint.commit import attempts
from recordable.errors import MismatchError, StorageError, storage_errors
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.listings import list_steps
from recordable.runs.losses import dangling_link, is_unfinished, lost_among
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches, Timeline
from stores import Location

T = TypeVar("T")

FEW, MANY = 3, 100
"""How many steps a writer lists again: when a save begins, which holds up the training, and before it commits."""


def is_run(location: Location) -> bool:
    entries = location.list()
    return bool(layout.step_numbers(entries)) and not layout.committed_save(entries)


@dataclass(frozen=True)
class History:
    """It never changes, so threads may share it. Looking again gives a new one, with the same `Step`s."""

    folder: Location
    steps: Mapping[int, Step] = field(default_factory=dict)
    unfinished: Mapping[int, Sequence[SaveId]] = field(default_factory=dict)
    """Steps that a save or a removal is, or was, in the middle of, with the saves that left a trace there."""
    lost: Mapping[int, Sequence[SaveId]] = field(default_factory=dict)
    """The same for steps that were saved, and now have no manifest. Nothing of them is ever deleted."""
    attempts: Mapping[int, Sequence[SaveId]] = field(default_factory=dict)
    """The saves that have not published anything, in the other folders that were listed."""

    def location(self, step: int) -> Location:
        return self.folder / layout.step_name(step)

    @property
    def last_sequence(self) -> int:
        return max((step.sequence for step in self.steps.values()), default=0)

    @property
    def next_sequence(self) -> int:
        return max([self.last_sequence, *(save.number for saves in self.lost.values() for save in saves)]) + 1

    @property
    def lost_folders(self) -> dict[int, Location]:
        return {number: self.location(number) for number in sorted(self.lost)}

    def timeline(self, went_back: Stretches = ()) -> Timeline:
        return Timeline(self.folder, self.steps.values(), self.lost_folders, went_back=went_back)

    def with_step(self, step: Step) -> History:
        rest = self.without([step.number])
        return dataclasses.replace(rest, steps={**rest.steps, step.number: step})

    def without(self, numbers: Collection[int]) -> History:
        def rest(table: Mapping[int, T]) -> dict[int, T]:
            return {number: value for number, value in table.items() if number not in numbers}

        return History(
            self.folder, rest(self.steps), rest(self.unfinished), rest(self.lost), rest(self.attempts)
        )

    def refreshed(self, relisted: int | None = None) -> History:
        """Look at the store again. With `relisted`, only so many of the newest steps can have been saved anew."""
        with storage_errors(f"read {self.folder}"):
            numbers = self._step_numbers()
            older = _in_order(self.steps)[:-relisted] if relisted else []
            found = self._look(numbers, trusted={step.number: step for step in older})
            # A listing is no snapshot: a job may have committed a step that it missed, and pruned one that it has.
            while (found.unfinished or found.lost) and (again := self._step_numbers()) != numbers:
                found, numbers = found._look_again(again), again
            return found._look_again(numbers) if found.lost.keys() - self.lost.keys() else found

    def _step_numbers(self) -> list[int]:
        listing = self.folder.list()
        if layout.committed_save(listing):
            raise MismatchError(
                f"{self.folder} holds a single checkpoint, not a run.",
                file=self.folder,
                remedy="To continue from it, `restore` it, and save the state with a Run in another folder.",
            )
        if not listing:
            _check_can_be_new(self.folder)
        return layout.step_numbers(listing)

    def _look(self, numbers: Sequence[int], trusted: Mapping[int, Step]) -> History:
        steps = {number: trusted[number] for number in numbers if number in trusted}
        listings = dict(sorted(list_steps(self.folder, {*numbers} - steps.keys()).items()))
        for number, entries in listings.items():
            if save_id := layout.committed_save(entries):
                steps[number] = self._step(number, save_id)
        bare = {number: entries for number, entries in listings.items() if number not in steps}
        lost = lost_among(self.folder, bare, _in_order(steps))
        unfinished = [number for number in bare.keys() - lost if is_unfinished(bare[number])]
        attempted = {number: attempts(listings[number]) for number in listings.keys() - lost}
        return History(
            self.folder,
            steps,
            {number: layout.all_saves(bare[number]) for number in unfinished},
            {number: layout.all_saves(bare[number]) for number in lost},
            {number: saves for number, saves in attempted.items() if saves},
        )

    def _look_again(self, numbers: Sequence[int]) -> History:
        """List the folders that had no manifest once more. What was seen in the others stands."""
        again = self._look(numbers, trusted=self.steps)
        kept = {
            number: self.attempts[number] for number in self.attempts.keys() & self.steps.keys() & {*numbers}
        }
        return dataclasses.replace(again, attempts={**kept, **again.attempts})

    def _step(self, number: int, save_id: SaveId) -> Step:
        """A damaged manifest is read again, since the user may have mended it."""
        known = self.steps.get(number)
        if known and known.save_id == save_id and not known.is_known_damaged:
            return known
        return Step(self.folder, number, save_id)


def _in_order(steps: Mapping[int, Step]) -> list[Step]:
    return sorted(steps.values(), key=lambda step: step.key)


def _check_can_be_new(folder: Location) -> None:
    """An empty listing must not start a job from scratch if something else is there."""
    if link := dangling_link(folder):
        raise StorageError(
            f"{link} is a link to {link.readlink()}, which does not exist.",
            file=folder,
            remedy="Mount its disk or, for a new run, create that folder.",
        )
    with suppress(OSError):
        size = folder.store.stat(folder.path).size
        if size or folder.local_path:  # In a bucket, an empty object may stand for a folder.
            raise MismatchError(
                f"{folder} is a file, and a run is a folder.",
                file=folder,
                remedy="If `torch.save` wrote it, use `recordable convert` on it, and `restore` the result.",
            )
