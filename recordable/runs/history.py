"""What lies in a run's folder at one moment: its steps, and the folders that hold no step."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from recordable.checkpoint.commit import attempts
from recordable.checkpoint.legacy import has_records
from recordable.checkpoint.parallel import in_parallel
from recordable.errors import MismatchError, StorageError, storage_errors
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches, Timeline
from stores import Entry, Location

T = TypeVar("T")

_NEWEST_LISTED = 3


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

    def refreshed(self, *, thoroughly: bool = True) -> History:
        """Look at the store again. Unless `thoroughly`, an older step that is still there counts as the same."""
        with storage_errors(f"read {self.folder}"):
            numbers = self._step_numbers()
            older = (
                [] if thoroughly else sorted(self.steps.values(), key=lambda step: step.key)[:-_NEWEST_LISTED]
            )
            found = self._look(numbers, {step.number: step for step in older})
            # A listing is no snapshot: a job may have committed a step that it missed, and pruned one that it has.
            while (found.unfinished or found.lost) and (again := self._step_numbers()) != numbers:
                found, numbers = found._look(again, found.steps), again
            return found._look(numbers, found.steps) if found.lost.keys() - self.lost.keys() else found

    def _step_numbers(self) -> list[int]:
        listing = self.folder.list()
        if layout.committed_save(listing):
            raise MismatchError(
                f"{self.folder} holds a single checkpoint, not a run.",
                file=self.folder,
                remedy="Use `load`, or another folder.",
            )
        if not listing:
            _check_can_be_new(self.folder)
        return layout.step_numbers(listing)

    def _look(self, numbers: Sequence[int], trusted: Mapping[int, Step]) -> History:
        steps = {number: trusted[number] for number in numbers if number in trusted}
        unknown = [number for number in numbers if number not in steps]
        listings = in_parallel(
            lambda number: self.location(number).list(), unknown, self.folder.store.threads
        )
        unfinished, lost, tried = {}, {}, {}
        for number, entries in zip(unknown, listings, strict=True):
            if save_id := layout.committed_save(entries):
                known = self.steps.get(number)
                steps[number] = (
                    known if known and known.save_id == save_id else Step(self.folder, number, save_id)
                )
            elif _was_a_step(self.location(number), entries):
                lost[number] = layout.all_saves(entries)
            elif layout.all_saves(entries) or not entries:
                unfinished[number] = layout.all_saves(entries)
            if number not in lost and (saves := attempts(entries)):
                tried[number] = saves
        found = History(self.folder, steps, unfinished, lost, tried)
        more = {number: unfinished[number] for number in found._not_merely_unfinished()} if unfinished else {}
        return dataclasses.replace(found.without(more), lost=lost | more)

    def _not_merely_unfinished(self) -> list[int]:
        """Where files are not moved up, as in a bucket, a step with no manifest looks like a killed save."""
        head = self.timeline().head
        noted = [number for number in self.unfinished if head and head.info and number in head.info.lost]
        firsts = {number: saves[0].number for number, saves in self.unfinished.items() if saves}
        ahead = {
            number: first
            for number, first in firsts.items()
            if first > self.last_sequence and number not in noted
        }
        # Killed saves all have the next sequence number. Different ones show that some had been committed.
        if len({*ahead.values()}) > 1 or (not self.steps and len(self.unfinished) - len(firsts) > 1):
            return [*noted, *(ahead if self.steps else self.unfinished)]
        if not self.steps:
            return [
                number for number, first in ahead.items() if first > 1 and _is_purged(self.location(number))
            ]
        return noted


def _was_a_step(folder: Location, entries: Sequence[Entry]) -> bool:
    """Of a folder with no manifest. It may have lost its files too, or be a link to a disk that is not mounted."""
    if not entries:
        return bool((local := folder.local_path) and local.is_symlink() and not local.exists())
    if layout.all_saves(entries):
        return False
    return Entry(layout.GENERATORS, True) in entries or has_records(folder, entries)


def _is_purged(folder: Location) -> bool:
    """A cluster's scratch disk deletes old files, and leaves their folders."""
    below = list(folder.walk())
    return all(each.is_folder for each in below) and any(
        each.name.endswith(f"/{layout.GENERATORS}") for each in below
    )


def _check_can_be_new(folder: Location) -> None:
    """An empty listing must not start a job from scratch if something else is there."""
    if (local := folder.local_path) and local.is_symlink() and not local.exists():
        raise StorageError(
            f"{folder} is a link to {local.readlink()}, which does not exist.",
            file=folder,
            remedy="Mount its disk or, for a new run, create that folder.",
        )
    with suppress(OSError):
        size = folder.store.stat(folder.path).size
        if size or local:  # In a bucket, an empty object may stand for a folder.
            raise MismatchError(
                f"{folder} is a file, and a run is a folder.",
                file=folder,
                remedy="If `torch.save` wrote it, use `recordable convert` on it, and `restore` the result.",
            )
