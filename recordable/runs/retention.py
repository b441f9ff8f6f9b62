"""Which steps of a run to keep."""

from __future__ import annotations

from dataclasses import dataclass

from recordable.runs.step import Step, read_manifests
from recordable.runs.timeline import Timeline


@dataclass(frozen=True)
class Retention:
    """The union of its rules, and always the latest step and the last good ones. With no rule, everything."""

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

    def best(self, timeline: Timeline) -> list[Step]:
        """The best steps, if the rules keep them."""
        if not (self.metric and self.mode) or (not self.keep_best and (self.keep_last or self.keep_every)):
            return []
        return timeline.ranked(self.metric, self.mode)[: self.keep_best or 1]

    def essentials(self, timeline: Timeline) -> list[Step]:
        """The last good steps and the best ones, of which there are only a few."""
        kept = [timeline.newest_healthy(), *(self.best(timeline) if self.keep_best else ())]
        if self.metric:
            kept.append(timeline.newest_rated(self.metric))
        return list(dict.fromkeys(filter(None, kept)))

    def landmarks(self, timeline: Timeline) -> list[Step]:
        """The steps that are kept for another reason than being recent, the hardest to do without first."""
        kept = self.essentials(timeline)
        if self.keep_every:
            kept += [step for step in timeline.steps if step.number % self.keep_every == 0]
        return list(dict.fromkeys(kept))

    def recent_count(self, timeline: Timeline) -> int:
        """How many of the newest steps to keep. A subclass may need the timeline to tell."""
        return self.keep_last or 1

    def expired(self, timeline: Timeline) -> list[Step]:
        """Never one with a damaged manifest, which may have been the best."""
        if not (self.keep_last or self.keep_best or self.keep_every):
            return []
        kept = {step.key for step in self.landmarks(timeline)}
        # Abandoned steps take no place from the others, but go only as newer ones are written.
        for steps in (timeline.distinct(), timeline.steps):
            kept.update([*dict.fromkeys(step.key for step in steps)][-self.recent_count(timeline) :])
        read_manifests(expired := [step for step in timeline.steps if step.key not in kept])
        return [step for step in expired if not step.is_damaged]
