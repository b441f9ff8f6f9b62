"""Which steps of a run count, and which of them is the latest or the best."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from recordable.errors import CorruptError, NotFoundError, damaged
from recordable.logs import listed, warn
from recordable.runs.step import Step, read_manifests
from stores import Location

Stretches: TypeAlias = Sequence[tuple[int, int]]
"""First and last sequence numbers."""


def loss(folder: Location) -> CorruptError:
    return damaged(folder, "has lost its manifest")


class Timeline:
    """The steps of one folder, or of a run and its mirror. Then a step may be there twice, the mirror's copy first.

    Args:
        lost: The folders of the steps that have lost their manifest.
        fork_winner: The mirror's newest step, if the two places have gone different ways.
        went_back: The abandoned stretches, from going back until a new step's manifest holds them.
    """

    def __init__(
        self,
        folder: Location,
        steps: Iterable[Step],
        lost: Mapping[int, Location],
        fork_winner: Step | None = None,
        went_back: Stretches = (),
    ) -> None:
        self.folder, self.lost, self.has_just_forked = folder, lost, fork_winner is not None
        self.steps = sorted(steps, key=lambda step: (step.key, step.run == folder))
        """In the order of saving."""
        self.last_sequence = self.steps[-1].sequence if self.steps else 0
        self.head = fork_winner or next((step for step in reversed(self.steps) if step.info), None)
        """The step whose manifest tells which steps count."""
        self._told = self.head.info if self.head else None
        self.has_forked = self.has_just_forked or bool(self._told and self._told.forked)
        self.abandoned = self._abandoned(went_back)
        if self.has_forked:
            read_manifests(self.steps)
        self.counting = list(filter(self._counts, self.steps))
        """Those that are not abandoned."""

    @property
    def tip(self) -> Step | None:
        """The step that the run would go on from."""
        return self.counting[-1] if self.counting else None

    def distinct(self) -> list[Step]:
        """The steps that count, with the newest save of each number alone."""
        newest = {step.number: step for step in self.counting}
        return [step for step in self.counting if newest[step.number] is step]

    def copies(self, step: Step) -> list[Step]:
        """The step, and then its copy in the other place."""
        twins = [each for each in self.steps if each is not step and each.key == step.key]
        return [
            step,
            *(each for each in twins if each.is_damaged or step.is_damaged or each.writer == step.writer),
        ]

    def newest_healthy(self) -> Step | None:
        return next((step for step in reversed(self.counting) if step.is_healthy), None)

    def newest_rated(self, metric: str) -> Step | None:
        return next((step for step in reversed(self.counting) if step.is_rated(metric)), None)

    def ranked(self, metric: str, mode: str) -> list[Step]:
        """The steps that have a value for the metric, best first; of equal ones, the earliest."""
        read_manifests(steps := self.distinct())
        rated = [step for step in map(self._readable, steps) if step.is_rated(metric)]
        sign = 1 if mode == "min" else -1
        return sorted(rated, key=lambda step: (sign * step.metrics[metric], step.sequence))

    def newly_lost(self) -> list[int]:
        """Lost steps that may be newer than the tip: even a lower one is, if the run went back."""
        noted = [*self._told.lost, *self._told.best] if self._told else ()
        return sorted({*self.lost} - {*noted})

    def latest(self) -> Step:
        tip, lost = self.tip, self.newly_lost()
        if lost and (tip is None or lost[-1] > tip.number):
            raise loss(self.lost[lost[-1]])
        if tip is None:
            raise NotFoundError(f"The run in {self.folder} has no finished step yet.", file=self.folder)
        if doubt := self.doubt():
            warn(f"Took step {tip.number} of {self.folder} for the latest. {doubt}")
        return tip

    def best(self, metric: str, mode: str) -> Step:
        ranked = self.ranked(metric, mode)
        damaged_steps = (step.number for step in self.distinct() if self._readable(step).is_damaged)
        unknown = listed(list(map(str, sorted({*damaged_steps, *self._uncovered(self.lost)}))))
        if not ranked:
            if unknown:
                raise damaged(
                    self.folder, f"has no best step, since the manifest is damaged or lost in step {unknown}"
                )
            raise NotFoundError(
                f"No step in {self.folder} has a value for {metric!r} in its `metrics`.",
                file=self.folder,
                remedy=f"Save steps with metrics={{{metric!r}: ...}}, or name a step by its number.",
            )
        if unknown:
            warn(
                f"Took step {ranked[0].number} of {self.folder} for the best, but the manifest is damaged or lost "
                f"in step {unknown}, which may have been better. Copy its folder back from a backup, or remove it."
            )
        return ranked[0]

    def numbered(self, number: int) -> Step:
        """Even an abandoned one."""
        if found := [step for step in (*self.steps, *self.counting) if step.number == number]:
            return found[-1]
        if number in self.lost:
            raise loss(self.lost[number])
        nearest = sorted(
            sorted({step.number for step in self.steps}, key=lambda other: abs(other - number))[:10]
        )
        remedy = f"The nearest are {nearest}." if nearest else "It has no steps at all, so check the path."
        raise NotFoundError(f"{self.folder} has no step {number}.", file=self.folder, remedy=remedy)

    def doubt(self) -> str:
        """Why a step below the tip may be the real latest, if one may."""
        lower = [
            number for number in self._uncovered(self.newly_lost()) if self.tip and number < self.tip.number
        ]
        if not lower:
            return ""
        return (
            f"The manifest is lost in step {listed(list(map(str, lower)))}. If the run went back and then saved "
            "that step, this one was abandoned."
        )

    def going_back_to(self, base: Step) -> Stretches:
        """The abandoned stretches if the run goes on from this step."""
        if self.head and self.has_forked and not self.head.follows(base):
            shared = [step.sequence for step in self.steps if base.follows(step) and self.head.follows(step)]
            last_kept = max(shared, default=0)
        elif (last_kept := base.sequence) == self.last_sequence:
            return ()
        return [*(base.info.abandoned if base.info else ()), (last_kept + 1, self.last_sequence)]

    def _abandoned(self, went_back: Stretches) -> Stretches:
        if went_back and went_back[-1][1] == self.last_sequence:
            return went_back
        return [*(self._told.abandoned if self._told else ()), *self._passed_over()]

    def _counts(self, step: Step) -> bool:
        if any(first <= step.sequence <= last for first, last in self.abandoned):
            return False
        return not (self.has_forked and self.head and step.info and not self.head.follows(step))

    def _passed_over(self) -> Stretches:
        """A step with a damaged manifest still shows by its number that the run went back over the higher ones."""
        unread = [step for step in self.steps if self.head and step.key > self.head.key and step.is_damaged]
        over = (
            s
            for later in unread
            for s in self.steps
            if s.sequence < later.sequence and s.number > later.number
        )
        return sorted({(step.sequence, step.sequence) for step in over})

    def _readable(self, step: Step) -> Step:
        return (
            next((each for each in self.copies(step) if not each.is_damaged), step)
            if step.is_damaged
            else step
        )

    def _uncovered(self, lost: Iterable[int]) -> set[int]:
        """Less those that the other place has."""
        return {*lost} - {step.number for step in self.steps}
