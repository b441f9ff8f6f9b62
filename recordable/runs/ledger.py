"""The books of a run's writer: whether a step may be saved, what its manifest says, and what to prune."""

from __future__ import annotations

import dataclasses
import functools
import os
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from recordable.checkpoint.plan import PlacedTensor
from recordable.errors import MismatchError, StorageError, storage_errors
from recordable.format.layout import SaveId
from recordable.format.manifest import StepInfo, WriterSpan
from recordable.logs import warn
from recordable.runs.health import diagnose
from recordable.runs.history import History
from recordable.runs.mirror import Mirror
from recordable.runs.pairing import another_writer, merged
from recordable.runs.prune import Housekeeper, clear_leftovers
from recordable.runs.retention import Retention
from recordable.runs.step import Step
from recordable.runs.timeline import Stretches, Timeline
from stores import Location

_MOST_WRITERS = 100


@functools.cache
def _process_id(pid: int) -> str:
    """How the id of each writer in this process begins. Jobs in containers all have the same pid."""
    return secrets.token_hex(4)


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
        self._writer_id = secrets.token_hex(4)
        self._written: set[int] = set()
        self._warnings: list[str] = []
        self._has_warned_of_metric = False

    def resumed(
        self, step: Step | None, local: History, mirror: History | None, went_back: Stretches
    ) -> None:
        """Take over the run as it was when `step` was chosen."""
        self._resumed, self._writer_id = (
            _Resumed(step.number if step else 0, mirror, went_back),
            secrets.token_hex(4),
        )
        self._take_over(local, merged(local, mirror).head)
        self._is_prune_due = (
            step is not None and not went_back
        )  # The last job may have been killed before it could.
        if self._mirror and mirror:
            self._mirror.resumed(local, mirror)
            if step and step.run == local.folder and not went_back and step.sequence >= mirror.last_sequence:
                self._mirror.send(step)

    def begin(self, step: int, metrics: Mapping[str, float]) -> tuple[StepInfo, int]:
        """Make room for a new step. Return what its manifest says so far, and its lowest sequence number."""
        if self._mirror:
            self._mirror.check()
        with storage_errors(f"read {self._local.folder}"):
            self.check_is_only_writer()
            timeline = self._timeline()
            self._check_order(step, timeline)
            info = self._describe(step, metrics, timeline)
        mirror = self._resumed and self._resumed.mirror
        sequence = max(
            timeline.last_sequence + 1, *(each.next_sequence for each in (self._local, mirror) if each)
        )
        self._written.add(step)
        if self._leftovers and clear_leftovers(self._leftovers):
            self._leftovers = None
        if self._is_prune_due:
            self.prune()
        return info, sequence

    def check_is_only_writer(self) -> None:
        local = self._local.refreshed(thoroughly=False)
        if not self._has_taken_over:
            self._take_over(local, local.timeline().head)
        new = (step for number, step in local.steps.items() if step is not self._local.steps.get(number))
        if foreign := [step.number for step in new if self._is_foreign(step)]:
            raise another_writer(local.folder, max(foreign))
        self._local = local

    def complete(self, info: StepInfo, save_id: SaveId, with_nan: Collection[PlacedTensor]) -> StepInfo:
        """Just before the commit."""
        self.check_is_only_writer()
        health = diagnose(info.step, with_nan, self._timeline())
        self._warnings = [health.warning] * bool(health.warning)
        writer, spans = _process_id(os.getpid()) + self._writer_id, list(info.writers)
        first = spans.pop().first if spans and spans[-1].writer == writer else save_id.number
        writers = (*spans, WriterSpan(first, save_id.number, writer))[-_MOST_WRITERS:]
        return dataclasses.replace(info, writers=writers, healthy=health.is_healthy, nan=health.nan)

    def committed(self, info: StepInfo, save_id: SaveId) -> None:
        step = self._head = Step(self._local.folder, info.step, save_id, info)
        self._local = self._local.with_step(step)
        before = self._local
        if self._mirror:
            self._mirror.send(step)
        self.prune()
        for message in self._warnings:
            warn(message)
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
        return not (
            step.writer.startswith(_process_id(os.getpid())) or (self._head and self._head.follows(step))
        )

    def _timeline(self) -> Timeline:
        local, head = self._local, self._head
        if self._mirror and head and head.run == local.folder and head.sequence > local.last_sequence:
            local = local.with_step(
                head
            )  # The disk was emptied under this job, and the mirror may have that step.
        return (
            merged(local, self._resumed.mirror, self._resumed.went_back)
            if self._resumed
            else local.timeline()
        )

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
        metric, has_pruned = self._rules.metric, len(self._local.steps) < len(before.steps)
        if self._rules.keep_best and has_pruned and not self._has_warned_of_metric:
            self._has_warned_of_metric = not any(
                metric in step.metrics for step in before.timeline().distinct()
            )
            if self._has_warned_of_metric:
                warn(f"No step has {metric!r} in its `metrics` so far, so `keep_best` keeps none.")
