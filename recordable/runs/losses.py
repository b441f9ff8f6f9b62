"""Of the step folders that have no manifest, tell those that once had one from those of unfinished saves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from recordable.checkpoint.legacy import has_records
from recordable.format import layout
from recordable.runs.step import Step
from stores import Entry, Location


def is_unfinished(entries: Sequence[Entry]) -> bool:
    """Whether a folder with no manifest is empty or has traces of a save. Any other holds the user's own files."""
    return not entries or bool(layout.all_saves(entries))


def lost_among(run: Location, listings: Mapping[int, Sequence[Entry]], steps: Sequence[Step]) -> set[int]:
    """`listings` are those of the folders with no manifest, and `steps` the others, in the order of saving."""
    folders = {number: run / layout.step_name(number) for number in listings}
    lost = {number for number, entries in listings.items() if _was_a_step(folders[number], entries)}
    # Where files are not moved up, as in a bucket, a step without its manifest looks like a save that was killed.
    doubtful = {
        number: entries
        for number, entries in listings.items()
        if number not in lost and is_unfinished(entries) and not _is_marked_unfinished(entries)
    }
    if not doubtful:
        return lost
    lost |= doubtful.keys() & vouched_for(steps)
    ahead = _ahead({number: doubtful[number] for number in doubtful.keys() - lost}, steps)
    if len({*ahead.values()}) > 1:  # Killed saves all have the next sequence number.
        lost |= ahead.keys()
    if not steps:
        empty = [number for number, entries in doubtful.items() if not entries]
        lost.update(empty if len(empty) > 1 else ())
        lost.update(number for number, first in ahead.items() if first > 1 and _is_purged(folders[number]))
    return lost


def _was_a_step(folder: Location, entries: Sequence[Entry]) -> bool:
    """It may have lost its files too, or be a link to a disk that is not mounted."""
    if not entries:
        return dangling_link(folder) is not None
    if layout.all_saves(entries):
        return False
    return Entry(layout.GENERATORS, True) in entries or has_records(folder, entries)


def _is_marked_unfinished(entries: Sequence[Entry]) -> bool:
    saves = layout.all_saves(entries)
    return bool(saves) and all(Entry(save.draft, False) in entries for save in saves)


def vouched_for(steps: Sequence[Step]) -> set[int]:
    """The steps that the newest manifest names as saved, and not to be pruned."""
    info = next((step.info for step in reversed(steps) if step.info), None)
    return {*info.lost, *info.best} if info else set()


def _ahead(listings: Mapping[int, Sequence[Entry]], steps: Sequence[Step]) -> dict[int, int]:
    """The first sequence number in each folder that no committed step has passed."""
    firsts = {number: layout.all_saves(entries)[0].number for number, entries in listings.items() if entries}
    return {number: first for number, first in firsts.items() if not steps or first > steps[-1].sequence}


def _is_purged(folder: Location) -> bool:
    """A cluster's scratch disk deletes old files, and leaves their folders."""
    below = list(folder.walk())
    was_whole = any(each.name.endswith(f"/{layout.GENERATORS}") for each in below)
    return was_whole and all(each.is_folder for each in below)


def dangling_link(folder: Location) -> Path | None:
    """The folder itself or one above it, if that is a link to nothing."""
    paths = [local, *local.parents] if (local := folder.local_path) else []
    return next((path for path in paths if path.is_symlink() and not path.exists()), None)
