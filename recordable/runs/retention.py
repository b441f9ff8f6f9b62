"""Which steps of a run to keep: pure functions of the steps, in the order of saving."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from recordable.runs.history import Step, best


def last(steps: Sequence[Step], count: int) -> set[int]:
    """Abandoned steps take no place from the others, but go only as newer ones are written."""
    counting = [step for step in steps if not step.is_abandoned]
    return {step.number for step in (*counting[-count:], *steps[-count:])}


def every(steps: Sequence[Step], period: int) -> set[int]:
    return {step.number for step in steps if step.number % period == 0}


@dataclass(frozen=True)
class Retention:
    """The union of its rules, and always the latest step. With no rule, everything."""

    keep_last: int | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    metric: str | None = None
    mode: str | None = None

    def __post_init__(self) -> None:
        for name in ("keep_last", "keep_best", "keep_every"):
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 1):
                raise ValueError(f"`{name}` is a whole number from 1 on, or None, not {value!r}.")
        if self.metric is None and (self.keep_best or self.mode):
            raise ValueError("`keep_best` and `mode` need the name of a `metric`.")
        if self.metric is not None and self.mode not in ("min", "max"):
            raise ValueError(f"`metric` needs mode='min' or mode='max', not {self.mode!r}.")

    def expired(self, steps: Sequence[Step]) -> list[int]:
        if not (self.keep_last or self.keep_best or self.keep_every):
            return []
        kept = last(steps, self.keep_last or 1)
        if self.keep_every:
            kept |= every(steps, self.keep_every)
        if self.keep_best and self.metric and self.mode:
            kept |= {step.number for step in best(steps, self.metric, self.mode)[: self.keep_best]}
        return [step.number for step in steps if step.number not in kept]
