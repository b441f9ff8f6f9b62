"""A run's bookkeeping: which step to resume or load, whether a step may be saved, and what to prune."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from recordable.errors import MismatchError, NotFoundError, storage_errors
from recordable.format.layout import SaveId
from recordable.format.manifest import StepInfo
from recordable.logs import warn
from recordable.runs.history import History, best
from recordable.runs.prune import dead_saves, remove_steps
from recordable.runs.retention import Retention
from stores import Location


class Ledger:
    """Of several ranks, only rank 0 decides with it."""

    def __init__(self, folder: Location, retention: Retention) -> None:
        self.history, self._retention = History(folder), retention
        self._resumed_at: int | None = None
        self._written: set[int] = set()
        self._has_warned = False

    def at(self, folder: Location) -> Ledger:
        """The ledger of a folder under the same rules, which is this one for its own folder."""
        return self if folder == self.history.folder else Ledger(folder, self._retention)

    def steps(self) -> list[int]:
        with self._current() as history:
            return [step.number for step in history.steps() if not step.is_abandoned]

    def latest(self) -> int:
        with self._current() as history:
            return history.latest()

    def best(self) -> int:
        with self._current() as history:
            rules = self._retention if self._retention.metric else history.info(history.latest())
            if rules is None or rules.metric is None or rules.mode is None:
                raise ValueError("To find the best step, give the Run a `metric` and a `mode`.")
            ranked = best(history.steps(with_metrics=True), rules.metric, rules.mode)
        if not ranked:
            raise NotFoundError(
                f"No step in {history.folder} has a value for {rules.metric!r} in its `metrics`.",
                file=history.folder,
            )
        return ranked[0].number

    def existing(self, step: int) -> int:
        with self._current() as history:
            if step in history.save_ids or step in history.orphaned:
                return step
        nearest = sorted(sorted(history.save_ids, key=lambda other: abs(other - step))[:10])
        raise NotFoundError(
            f"{history.folder} has no step {step}.", file=history.folder, remedy=f"The nearest are {nearest}."
        )

    def resumable(self, step: int | None) -> list[int]:
        """The steps to try, newest first. One that lost its manifest is among them, so that it is reported."""
        if step is not None:
            return [self.existing(step)]
        steps = self.steps()
        lost = [number for number in sorted(self.history.orphaned) if not steps or number > steps[-1]]
        return [*steps, *lost][::-1]

    def note_resumed(self, step: int | None) -> list[tuple[int, int]]:
        self._resumed_at = step or 0
        if step is not None:
            with storage_errors(f"read {self.history.folder}"):
                self.history.go_back(step)
        return self.history.went_back

    def begin(self, step: int, metrics: Mapping[str, float]) -> tuple[StepInfo, int]:
        """What a new step's manifest says, and the lowest sequence number that it can have."""
        with self._current(thoroughly=False) as history:
            self._check_order(step)
            rules, parent = self._retention, history.tip()
            if step == parent and (earlier := history.info(step)):
                # Saving the latest step again keeps its metrics, so keep_best still ranks it.
                metrics = {**earlier.metrics, **metrics}
            info = StepInfo(step, parent, history.abandoned(), metrics, rules.metric, rules.mode)
        self._written.add(step)
        return info, history.last_sequence + 1

    def add_and_prune(self, save_id: SaveId, info: StepInfo) -> None:
        history, rules = self.history, self._retention
        history.add(save_id, info)
        with storage_errors(f"prune {history.folder}, although step {info.step} is saved"):
            steps = history.steps(with_metrics=bool(rules.keep_best))
            expired = rules.expired(steps)
            is_blind = rules.keep_best and not any(rules.metric in step.metrics for step in steps)
            if expired and is_blind and not self._has_warned:
                self._has_warned = True
                warn(f"No step has {rules.metric!r} in its `metrics` so far, so `keep_best` keeps none.")
            remove_steps(history, [*expired, *dead_saves(history)])

    def _check_order(self, step: int) -> None:
        history = self.history
        if self._resumed_at is None:
            others = {*history.save_ids, *history.orphaned} - self._written
            if step <= max(others, default=-1):
                raise MismatchError(
                    f"{history.folder} already has step {max(others)}, so saving step {step} would spoil "
                    "that run.",
                    file=history.folder,
                    remedy="Call `resume` first, or use another folder.",
                )
        elif step < self._resumed_at:
            raise MismatchError(
                f"This run resumed at step {self._resumed_at}, so it cannot save step {step}.",
                file=history.folder,
                remedy="Count on from what `resume` returns, or go back with `resume(state, step=...)`.",
            )

    @contextmanager
    def _current(self, *, thoroughly: bool = True) -> Iterator[History]:
        with storage_errors(f"read {self.history.folder}"):
            self.history.refresh(thoroughly=thoroughly)
            yield self.history
