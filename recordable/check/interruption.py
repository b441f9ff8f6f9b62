"""Where to interrupt the command, which saves to compare, and when a trial has got that far."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from recordable.check.trials import Save, Trial
from recordable.format import layout


@dataclass(frozen=True)
class Pair:
    """Two successive steps of one `Run`, which one process saved without a break."""

    first: Save
    second: Save

    def saves_in(self, trial: Trial) -> list[Save]:
        return [save for save in trial.saves if save.event.twin == self.first.event.twin]

    def repeated_in(self, trial: Trial) -> Save | None:
        return next((save for save in self.saves_in(trial) if save.step == self.second.step), None)

    def is_resumed_in(self, trial: Trial) -> bool:
        """By `resume`, `restore` or `load`. A seeded script that starts afresh would otherwise pass."""
        run = self.first.event.twin
        step = f"{run}/{layout.step_name(self.first.step)}/"
        return any(read.twin == run or f"{read.twin}/".startswith(step) for read in trial.where("read"))

    def is_retrained_by(self, again: Save) -> bool:
        """Whether it took as many updates as from the start. A seeded script may read a step and not use it."""
        return 0 < self.first.event.updates < self.second.event.updates <= again.event.updates

    @property
    def hides_accumulation(self) -> bool:
        """Whether the script saves while it accumulates gradients, though not at the first step."""
        return self.second.has_pending_gradients and not self.first.has_pending_gradients


@dataclass(frozen=True)
class Interruption:
    unbroken: Trial
    after: Save
    pairs: list[Pair]
    is_complete: bool
    """Whether waiting for further saves would add no pair."""

    def is_resumed_in(self, trial: Trial) -> bool:
        return any(pair.is_resumed_in(trial) for pair in self.pairs)

    def is_over_in(self, trial: Trial) -> bool:
        """Whether a later trial has saved all the second steps, or has shown that it will not."""
        if not self.is_resumed_in(trial):
            return bool(saves_that_count(trial))
        return all(pair.repeated_in(trial) for pair in self.pairs) or any(
            save.step > pair.saves_in(self.unbroken)[-1].step
            for pair in self.pairs
            for save in pair.saves_in(trial)
        )


def saves_that_count(trial: Trial) -> list[Save]:
    """Not those of the step that a process started at: nothing has been trained yet, so nothing could be lost."""
    starts = {(event.process, event.twin, event.step) for event in trial.where("resumed")}
    return [
        save
        for save in trial.saves
        if save.step and (save.event.process, save.event.twin, save.step) not in starts
    ]


def interruption_of(unbroken: Trial) -> Interruption | None:
    """It follows the first save, or the second if only that one would show what pending gradients do."""
    saves = saves_that_count(unbroken)
    found = _earliest(unbroken, saves)
    if found and any(pair.hides_accumulation for pair in found.pairs):
        later = saves[saves.index(found.after) + 1 :]
        return _earliest(unbroken, later) or replace(found, is_complete=False)
    return found


def _earliest(unbroken: Trial, saves: list[Save]) -> Interruption | None:
    """It comes just before the earliest second step of any `Run`, so that Runs which save in turn stay in step."""
    cut = next((at for at, save in enumerate(saves) if _pair(saves[:at], save)), None)
    if cut is None:
        return None
    while saves[cut - 1].step == saves[cut].step:
        cut -= 1
    before, pairs, has_third = saves[:cut], dict[str, Pair](), False
    for save in saves[cut:]:
        if pair := _pair(before, save):
            has_third |= pairs.setdefault(save.event.twin, pair).second.step != save.step
    is_complete = has_third or all(save.event.twin in pairs for save in before)
    return Interruption(unbroken, before[-1], list(pairs.values()), is_complete)


def _pair(earlier: list[Save], save: Save) -> Pair | None:
    first = next((each for each in reversed(earlier) if each.event.twin == save.event.twin), None)
    is_pair = first and first.event.process == save.event.process and first.step != save.step
    return Pair(first, save) if first and is_pair else None


def saves_without_a_run(trial: Trial) -> bool:
    """Whether the command checkpoints by writing to one place again and again."""
    writes = Counter((event.process, event.twin) for event in trial.where("wrote"))
    return not trial.where("opened") and any(count > 1 for count in writes.values())


def has_saved_twice(unbroken: Trial) -> bool:
    found = interruption_of(unbroken)
    return found.is_complete if found else saves_without_a_run(unbroken)
