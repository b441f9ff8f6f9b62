"""The books of a run's writer: whether a step may be saved, what its manifest says, and what to prune."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from recordable.checkpoint.plan import PlacedTensor
from recordable.errors import MismatchError, StorageError, storage_errors
from recordable.format.layout import SaveId
from recordable.format.manifest import StepInfo
from recordable.logs import warn
from recordable.runs.copier import Order
from recordable.runs.health import diagnose
from recordable.runs.history import FEW, MANY, History
from recordable.runs.mirror import Mirror
from recordable.runs.pairing import merged
from recordable.runs.prune import Housekeeper, clear_leftovers
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches, Timeline
from recordable.runs.writers import Writer, another_writer
from stores import Location


@dataclass(frozen=True)
class _Resumed:
    step: int
    mirror: History | None
    went_back: Stretches


class Ledger:
    """Only the tasks of its `WriteQueue` call it, and `resume`, both on rank 0. It never waits for the mirror."""

    def __init__(self, folder: Location, rules: Retention, mirror: Mirror | None) -> None:
        self._rules, self._mirror, self._housekeeper = rules, mirror, Housekeeper(rules)
        self._local = History(folder)
        """As of the last `save` or `resume`."""
        self._head: Step | None = None
        """The last step that this job saved, or found when it took over."""
        self._has_taken_over = False
        self._resumed: _Resumed | None = None
        self._leftovers: History | None = None
        self._is_prune_due = False
        self._writer = Writer()
        self._written: set[int] = set()
        self._health_warning = ""
        self._has_warned_of_metric = False

    def resumed(
        self, step: Step | None, local: History, mirror: History | None, went_back: Stretches
    ) -> None:
        """Take over the run as it was when `step` was chosen."""
        self._resumed = _Resumed(step.number if step else 0, mirror, went_back)
        self._writer = Writer()
        self._take_over(local, merged(local, mirror).head)
        # The last job may have been killed before it could prune, or send its step.
        self._is_prune_due = step is not None and not went_back
        if self._mirror and mirror:
            self._mirror.resumed(mirror)
            if step and step.run == local.folder and not went_back and step.sequence >= mirror.last_sequence:
                self._mirror.send(Order(local, step, may_delete=False))

    def begin(self, step: int, metrics: Mapping[str, float]) -> tuple[StepInfo, int]:
        """Make room for a new step. Return what its manifest says so far, and its lowest sequence number."""
        if self._mirror:
            self._mirror.check()
        with storage_errors(f"read {self._local.folder}"):
            self.check_is_only_writer(FEW)
            timeline = self._timeline()
            self._check_order(step, timeline)
            info = self._describe(step, metrics, timeline)
        places = filter(None, [self._local, self._resumed.mirror if self._resumed else None])
        sequence = max(timeline.last_sequence + 1, *(place.next_sequence for place in places))
        self._written.add(step)
        if self._leftovers and clear_leftovers(self._leftovers):
            self._leftovers = None
        if self._is_prune_due:
            self.prune()
        return info, sequence

    def check_is_only_writer(self, relisted: int = MANY) -> None:
        local = self._local.refreshed(relisted)
        if not self._has_taken_over:
            self._take_over(local, local.timeline().head)
        seen = {(step.number, step.save_id) for step in self._local.steps.values()}
        new = (step for step in local.steps.values() if (step.number, step.save_id) not in seen)
        if foreign := [step.number for step in new if self._is_foreign(step)]:
            raise another_writer(local.folder, max(foreign))
        self._local = local

    def known_step(self, number: int) -> Step | None:
        """As the last look found it."""
        return self._local.steps.get(number)

    def complete(self, info: StepInfo, save_id: SaveId, with_nan: Collection[PlacedTensor]) -> StepInfo:
        """Just before the commit."""
        self.check_is_only_writer()
        is_healthy, nan, self._health_warning = diagnose(info.step, with_nan, self._timeline())
        writers = self._writer.sign(info.writers, save_id.number)
        info = dataclasses.replace(info, writers=writers, healthy=is_healthy, nan=nan)
        afterwards = self._local.with_step(Step(self._local.folder, info.step, save_id, info))
        best = self._rules.best(afterwards.timeline())
        return dataclasses.replace(info, best=tuple(step.number for step in best))

    def committed(self, info: StepInfo, save_id: SaveId) -> None:
        step = self._head = Step(self._local.folder, info.step, save_id, info)
        before = self._local = self._local.with_step(step)
        if self._mirror:  # First, or it would take the pruned step of its last order for a lost one.
            self._mirror.send(Order(self._local, step, may_delete=True))
        self.prune()
        if self._health_warning:
            warn(self._health_warning)
        self._warn_if_blind(before)

    def prune(self) -> None:
        held = self._mirror.held if self._mirror else None
        self._local = self._housekeeper.prune(self._local, spared=[held])
        self._is_prune_due = held is not None or self._housekeeper.is_failing

    def close(self) -> None:
        """Remove a step that was held back for the mirror."""
        if self._is_prune_due and self._mirror and self._head and self._head.number in self._written:
            with suppress(MismatchError, StorageError):
                self.check_is_only_writer()
                self.prune()

    def _take_over(self, local: History, head: Step | None) -> None:
        self._local, self._leftovers, self._head, self._has_taken_over = local, local, head, True

    def _is_foreign(self, step: Step) -> bool:
        """Not so for one from `recordable.save`, nor for an earlier one that `recordable copy` has put back."""
        if step.info is None:
            return step.is_damaged
        return not (self._writer.has_saved(step) or (self._head and self._head.follows(step)))

    def _timeline(self) -> Timeline:
        local, head = self._local, self._head
        if self._mirror and head and head.run == local.folder and head.sequence > local.last_sequence:
            # The disk was emptied under this job, and the mirror may have that step.
            local = local.with_step(head)
        if self._resumed:
            return merged(local, self._resumed.mirror, self._resumed.went_back)
        return local.timeline()

    def _describe(self, step: int, metrics: Mapping[str, float], timeline: Timeline) -> StepInfo:
        tip, earlier = timeline.tip, timeline.head.info if timeline.head else None
        if tip and tip.number == step:
            # Saving the latest step again keeps its metrics, so keep_best still ranks it.
            metrics = {**tip.metrics, **metrics}
        return StepInfo(
            step,
            tip.number if tip else None,
            timeline.abandoned,
            metrics,
            self._rules.metric,
            self._rules.mode,
            id=(earlier.id if earlier else None) or secrets.token_hex(8),
            writers=earlier.writers if earlier else (),
            forked=timeline.has_forked,
            lost=tuple(number for number in sorted(timeline.lost) if number != step),
        )

    def _check_order(self, step: int, timeline: Timeline) -> None:
        folder, remedy = self._local.folder, "To go back, call `resume(state, step=...)`."
        others = {*self._local.steps, *self._local.lost} - self._written
        if self._resumed is None and step <= max(others, default=-1):
            problem = f"{folder} already has step {max(others)}, so saving step {step} would spoil that run."
            remedy = "Call `resume` first, or use another folder."
        elif self._resumed and step < self._resumed.step:
            problem = f"This run resumed at step {self._resumed.step}, so it cannot save step {step}."
            remedy = f"Count on from what `resume` returns. {remedy}"
        elif timeline.tip and step < timeline.tip.number:
            problem = f"This run has saved step {timeline.tip.number}, so it cannot save step {step}."
        else:
            return
        raise MismatchError(problem, file=folder, remedy=remedy)

    def _warn_if_blind(self, before: History) -> None:
        if (
            not self._rules.keep_best
            or self._has_warned_of_metric
            or len(self._local.steps) == len(before.steps)
        ):
            return
        metric = self._rules.metric
        if not any(metric in step.metrics for step in before.timeline().distinct()):
            self._has_warned_of_metric = True
            warn(
                f"No step has {metric!r} in its `metrics` so far, so `keep_best` keeps none. "
                f"Pass metrics={{{metric!r}: ...}} to `save`."
            )
