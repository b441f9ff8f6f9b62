"""The steps in a run's folder, and which of them count.

A step's sequence number, which orders the saves of the whole run, is the number of its save id. So the
order is known from the manifests' names, even when one of them is damaged.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recordable.checkpoint.legacy import has_records
from recordable.checkpoint.parallel import in_parallel
from recordable.errors import CorruptError, MismatchError, NotFoundError, damaged
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import Manifest, StepInfo
from stores import Location


@dataclass(frozen=True)
class Step:
    number: int
    sequence: int
    is_abandoned: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)


def best(steps: Sequence[Step], metric: str, mode: str) -> list[Step]:
    """The steps that have a value for the metric, best first; of equal ones, the earliest."""
    sign = 1 if mode == "min" else -1
    rated = [s for s in steps if not s.is_abandoned and not math.isnan(s.metrics.get(metric, math.nan))]
    return sorted(rated, key=lambda step: (sign * step.metrics[metric], step.sequence))


def is_run(location: Location) -> bool:
    entries = location.list()
    return bool(layout.step_numbers(entries)) and not layout.committed_save(entries)


class History:
    """What is known of a run's steps. It lists a step, and reads its manifest, at most once."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.save_ids: dict[int, SaveId] = {}
        self.unfinished: set[int] = set()
        """Steps that a save or a removal is, or was, in the middle of."""
        self.orphaned: set[int] = set()
        """Steps that have records but lost their manifest."""
        self.went_back: list[tuple[int, int]] = []
        """The abandoned stretches, from going back until a new step's manifest holds them."""
        self._infos: dict[tuple[int, SaveId], StepInfo | None] = {}

    def location(self, step: int) -> Location:
        return self.folder / layout.step_name(step)

    def refresh(self, *, thoroughly: bool = True) -> None:
        """Look at the store again; unless `thoroughly`, only for steps that came or went."""
        listing = self.folder.list()
        if layout.committed_save(listing):
            raise MismatchError(
                f"{self.folder} holds a single checkpoint, not a run.",
                file=self.folder,
                remedy="Use `load`, or another folder.",
            )
        numbers = layout.step_numbers(listing)
        known = {} if thoroughly else self.save_ids
        save_ids = {number: known[number] for number in numbers if number in known}
        unknown = [number for number in numbers if number not in save_ids]
        threads = self.folder.store.threads
        listings = in_parallel(lambda number: self.location(number).list(), unknown, threads)
        self.unfinished, self.orphaned = set(), set()
        for number, entries in zip(unknown, listings, strict=True):
            if save_id := layout.committed_save(entries):
                save_ids[number] = save_id
            elif layout.all_saves(entries) or not entries:
                self.unfinished.add(number)
            elif has_records(self.location(number), entries):
                self.orphaned.add(number)
        self.save_ids = save_ids
        if self.unfinished and layout.step_numbers(self.folder.list()) != numbers:
            self.refresh(thoroughly=False)  # A job pruned a step meanwhile, for one that the listing missed.

    def add(self, save_id: SaveId, info: StepInfo) -> None:
        self.save_ids[info.step] = save_id
        self._infos[info.step, save_id] = info
        self.unfinished.discard(info.step)
        self.orphaned.discard(info.step)

    def info(self, step: int) -> StepInfo | None:
        """None if the manifest is damaged or gone, or was not written by a `Run`."""
        key = step, self.save_ids[step]
        if key not in self._infos:
            try:
                self._infos[key] = Manifest.read(self.location(step) / key[1].manifest).run
            except (CorruptError, FileNotFoundError):
                self._infos[key] = None
        return self._infos[key]

    @property
    def last_sequence(self) -> int:
        return max((save_id.number for save_id in self.save_ids.values()), default=0)

    def abandoned(self) -> Sequence[tuple[int, int]]:
        """The stretches that the run went back over, as its newest readable step tells them."""
        if self.went_back and self.went_back[-1][1] == self.last_sequence:
            return self.went_back
        infos = (self.info(number) for number in reversed(self._in_order()))
        return next((info.abandoned for info in infos if info), ())

    def go_back(self, step: int) -> None:
        """Count what was saved after a step as abandoned. The next step's manifest makes that lasting."""
        info, sequence = self.info(step), self.save_ids[step].number
        if sequence < self.last_sequence:
            self.went_back = [*(info.abandoned if info else ()), (sequence + 1, self.last_sequence)]
        else:
            self.went_back = []

    def steps(self, *, with_metrics: bool = False) -> list[Step]:
        """Every committed step, in the order of saving."""
        numbers, abandoned = self._in_order(), self.abandoned()
        if with_metrics:
            unread = [number for number in numbers if (number, self.save_ids[number]) not in self._infos]
            in_parallel(self.info, unread, self.folder.store.threads)
        steps = []
        for number in numbers:
            sequence, info = self.save_ids[number].number, self.info(number) if with_metrics else None
            is_abandoned = any(first <= sequence <= last for first, last in abandoned)
            steps.append(Step(number, sequence, is_abandoned, info.metrics if info else {}))
        return steps

    def tip(self) -> int | None:
        """The step that the run would go on from."""
        counting = [step.number for step in self.steps() if not step.is_abandoned] if self.went_back else None
        return max((counting or self._in_order())[-1:], default=None)

    def latest(self) -> int:
        newest = self.tip()
        if later := [number for number in self.orphaned if newest is None or number > newest]:
            raise damaged(self.location(max(later)), "has lost its manifest")
        if newest is None:
            raise NotFoundError(f"The run in {self.folder} has no finished step yet.", file=self.folder)
        return newest

    def _in_order(self) -> list[int]:
        return sorted(self.save_ids, key=lambda number: (self.save_ids[number].number, number))
