"""Which steps a `resume` tries, and what it has to say of the one that it took."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from recordable.errors import storage_errors
from recordable.format import layout
from recordable.logs import held_warnings, listed
from recordable.runs.catalog import Catalog, Which
from recordable.runs.health import advice
from recordable.runs.pairing import merged
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches
from stores import Location

_MOST_SUBFOLDERS = 20


class Resumption:
    """The run as one look found it. A mirror that cannot be reached raises, since it may have later steps."""

    def __init__(self, catalog: Catalog, which: Which) -> None:
        self.local, self.mirror = catalog.look()
        self._remarks: list[str] = []
        with storage_errors(f"read {catalog.folder}"), held_warnings(self._remarks):
            timeline = self._timeline = merged(self.local, self.mirror, catalog.went_back)
            self.candidates = timeline.counting[::-1] if which == "latest" else catalog.find(which, timeline)
            """In the order to try."""
        self._is_latest = which == "latest"

    def losses_above(self, step: int | None) -> list[str]:
        """The steps with no manifest that are passed over for this one."""
        timeline = self._timeline
        lost = (
            (timeline.newly_lost() if timeline.counting else sorted(timeline.lost)) if self._is_latest else ()
        )
        passed = (number for number in reversed(lost) if step is None or number > step)
        return [f"step {number}: {timeline.lost[number]} has lost its manifest." for number in passed]

    def going_back_to(self, step: Step | None) -> Stretches:
        with storage_errors(f"read {self.local.folder}"):
            return self._timeline.going_back_to(step) if step else ()

    def remarks(self, step: Step | None) -> list[str]:
        timeline = self._timeline
        if step is None:
            return [
                each for place in (self.local, self.mirror) if place for each in _of_a_new_run(place.folder)
            ]
        with storage_errors(f"read {self.local.folder}"):
            remarks = [*self._remarks, timeline.doubt() if self._is_latest else "", advice(step, timeline)]
        if timeline.has_just_forked and self.mirror:
            remarks.append(
                f"The histories of {self.local.folder} and its mirror {self.mirror.folder} have forked, and the "
                "mirror's counts. The steps that it does not share are abandoned."
            )
        return list(filter(None, remarks))


def _of_a_new_run(folder: Location) -> Iterator[str]:
    """A job that is given the parent of its run, or the folder of its `torch.save` files, starts from nothing."""
    listing, runs = folder.list(), []
    if files := [each.name for each in listing if each.name.endswith((".pt", ".pth", ".ckpt"))]:
        yield (
            f"{folder} has no steps, so this starts a new run, and does not read {listed(files)}. To continue from "
            "such a file, `recordable convert` it, `restore` the result, and save that as the run's first step."
        )
    for entry in [entry for entry in listing if entry.is_folder][:_MOST_SUBFOLDERS]:
        with suppress(OSError):
            if layout.step_numbers((folder / entry.name).list()):
                runs.append(entry.name)
    if runs:
        yield (
            f"{folder} has no steps, so this starts a new run, but there are runs inside it: {listed(runs)}. "
            "To resume one of those, give the Run its folder."
        )
