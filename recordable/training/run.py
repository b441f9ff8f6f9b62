"""`Run`: the numbered checkpoints of one training job."""

from __future__ import annotations

import dataclasses
import operator
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

from recordable.api import opening
from recordable.api.loading import load
from recordable.api.restoring import fill
from recordable.api.saving import Content, Save, warn_of_gaps
from recordable.checkpoint import reader, strict_json
from recordable.checkpoint.manifest import FileInfo, StepInfo
from recordable.checkpoint.plan import Plan
from recordable.checkpoint.pruning import dead_attempts, remove_steps
from recordable.checkpoint.reader import location_of, storage_errors
from recordable.checkpoint.retention import Retention
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.steps import History, best
from recordable.checkpoint.writer import Reuse
from recordable.errors import CorruptError, MismatchError, NotFoundError
from recordable.feedback import warn
from recordable.paths import Selection
from recordable.settings import Where, options
from recordable.training.background import Task
from recordable.training.preemption import Preemption
from recordable.training.rng import RngState


class Run:
    """A folder of numbered checkpoints, with the global random generators stored beside each.

    Args:
        keep_last: Keep this many of the latest steps.
        keep_best: Keep this many of the best steps by `metric`.
        keep_every: Keep the steps whose number is a multiple of this. With no `keep_*`, all are kept.
        metric: The key of `metrics` that decides which step is best.
        mode: Whether its "min" or its "max" is best.
        background: Return from `save` once the state is copied, and write it on another thread.
        reuse: Link or copy in the store the files that are the same as in the previous step.
        storage_options: Passed to the fsspec file system of a URL.
    """

    def __init__(
        self,
        where: Where,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        background: bool = False,
        reuse: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._retention = Retention(keep_last, keep_best, keep_every, metric, mode)
        with options(storage_options=storage_options):
            self._history = History(location_of(where))
        self._snapshots = Snapshots() if background else None
        self._reuses = reuse
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._in_flight: Task | None = None
        self._preemption: Preemption | None = None
        self._resumed_at: int | None = None
        self._written: set[int] = set()
        self._warned: set[str] = set()

    def __repr__(self) -> str:
        return f"Run({str(self._history.folder)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def path(self, step: int) -> str:
        """Where a step's checkpoint is, or would be."""
        return str(self._history.location(_step_number(step)))

    def steps(self) -> list[int]:
        """The finished steps in the order of saving, less those abandoned by going back."""
        with self._current() as history:
            return [step.number for step in history.steps() if not step.is_abandoned]

    def load(self, which: int | Literal["latest", "best"] = "latest", **keywords: Any) -> Any:
        """Rebuild a step's state, leaving the generators alone. The keywords are those of `recordable.load`."""
        with self._current() as history:
            number = (
                history.latest()
                if which == "latest"
                else self._best()
                if which == "best"
                else self._known(which)
            )
        return load(history.location(number), **keywords)  # type: ignore[arg-type]

    def resume(self, state: object, step: int | None = None) -> int:
        """Restore the latest sound step, or the given one, with its generators. Returns it, or 0 for a new run."""
        with self._current() as history:
            if step is not None:
                return self._resume_from(self._known(step), state)
            counting = [each.number for each in history.steps() if not each.is_abandoned]
            lost = [number for number in sorted(history.orphaned) if number > max(counting[-1:], default=-1)]
            faults = []
            for number in reversed([*counting, *lost]):
                try:
                    self._resume_from(number, state)
                except CorruptError as error:
                    faults.append(f"step {number}: {error}")
                    continue
                if faults:
                    warn(f"Resumed from step {number}, passing over damage in {' '.join(faults)}")
                return number
        if faults:
            raise CorruptError(f"No step in {history.folder} is sound.\n  " + "\n  ".join(faults))
        self._resumed_at = 0
        return 0

    def save(self, step: int, state: object, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Save the state and the generators as a step, then remove the steps that are no longer kept."""
        step, values = _step_number(step), _metric_values(metrics or {})
        with self._current(thoroughly=False) as history:
            self._check_order(step)
            parent = history.tip()
            rules = self._retention
            info = StepInfo(step, parent, history.abandoned(), values, rules.metric, rules.mode)
        with options(replace=True):
            saving = Save(
                Content(state, generators=RngState()), history.location(step), history.last_sequence + 1
            )
        with saving.guarded():
            if plan := saving.plan:
                plan = Plan(plan.files, dataclasses.replace(plan.manifest, run=info))
                saving.plan = self._snapshots.take(plan) if self._snapshots else plan
        self._written.add(step)
        if self._snapshots:
            self._in_flight = Task(lambda: self._finish(saving, info))
        else:
            self._finish(saving, info)
        warn_of_gaps({place: why for place, why in saving.job.gaps.items() if place not in self._warned})
        self._warned.update(saving.job.gaps)

    def wait(self) -> None:
        """Return once the background save, if any, is durable; raise its error if it failed."""
        if task := self._in_flight:
            task.join()
            self._in_flight = None
            task.raise_error()

    def close(self) -> None:
        """Wait, free the background buffer, and put back the signal handlers."""
        try:
            self.wait()
        finally:
            self._snapshots = self._snapshots and Snapshots()
            if self._preemption:
                self._preemption.close()

    def watch_signals(self, *signals: signal.Signals) -> None:
        """Until `close`, let these signals set `preempted` and nothing else. By default SIGTERM and SIGUSR1."""
        defaults = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
        if self._preemption:
            self._preemption.close()
        self._preemption = Preemption(signals or defaults)

    @property
    def preempted(self) -> bool:
        """Whether a watched signal has arrived, so that the loop should save and exit."""
        return self._preemption is not None and self._preemption.requested

    @contextmanager
    def _current(self, *, thoroughly: bool = True) -> Iterator[History]:
        self.wait()
        with storage_errors(f"read {self._history.folder}"):
            self._history.refresh(thoroughly=thoroughly)
            yield self._history

    def _known(self, step: Any) -> int:
        number, history = _step_number(step), self._history
        if number not in history.ranks and number not in history.orphaned:
            nearest = sorted(sorted(history.ranks, key=lambda other: abs(other - number))[:10])
            raise NotFoundError(f"{history.folder} has no step {number}. The nearest are {nearest}.")
        return number

    def _best(self) -> int:
        history = self._history
        rules = self._retention if self._retention.metric else history.info(history.latest())
        if rules is None or rules.metric is None or rules.mode is None:
            raise ValueError("To find the best step, give the Run a `metric` and a `mode`.")
        ranked = best(history.steps(with_metrics=True), rules.metric, rules.mode)
        if not ranked:
            raise NotFoundError(
                f"No step in {history.folder} has a value for {rules.metric!r} in its `metrics`."
            )
        return ranked[0].number

    def _resume_from(self, number: int, state: object) -> int:
        location = self._history.location(number)
        opening.read(
            location, lambda opened: fill(state, opened, Selection(None, None), generators=RngState())
        )
        self._history.go_back(number)
        self._resumed_at = number
        return number

    def _check_order(self, step: int) -> None:
        history = self._history
        if self._resumed_at is None:
            ahead = [
                number for number in {*history.ranks, *history.orphaned} - self._written if number >= step
            ]
            if ahead:
                raise MismatchError(
                    f"{history.folder} already has step {max(ahead)}, so saving step {step} would spoil that run. "
                    "Call `resume` first, or use another folder."
                )
        elif step < self._resumed_at:
            raise MismatchError(
                f"This run resumed at step {self._resumed_at}, so it cannot save step {step}. Count on from what "
                "`resume` returns, or go back with `resume(state, step=...)`."
            )

    def _finish(self, saving: Save, info: StepInfo) -> None:
        """Everything that may happen in the background."""
        history = self._history
        with saving.guarded():
            reuse = self._reuse(info.parent)
        if saving.write(reuse) is None:
            return
        history.add(saving.attempt.rank, info)
        with storage_errors(f"prune {history.folder}, although step {info.step} is saved"):
            steps = history.steps(with_metrics=bool(self._retention.keep_best))
            expired, metric = self._retention.expired(steps), self._retention.metric
            is_blind = self._retention.keep_best and not any(metric in each.metrics for each in steps)
            if expired and is_blind and "metric" not in self._warned:
                self._warned.add("metric")
                warn(f"No step has {metric!r} in its `metrics` so far, so `keep_best` keeps none.")
            remove_steps(history, [*expired, *dead_attempts(history)])

    def _reuse(self, parent: int | None) -> Reuse | None:
        if not self._reuses or parent is None:
            return None
        try:
            return Reuse(reader.find(self._history.location(parent)).open().files, self._sound_files)
        except (CorruptError, NotFoundError):
            return None


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(
            f"A step is a whole number (or, to load, 'latest' or 'best'), not {step!r}."
        ) from None
    if isinstance(step, bool) or not 0 <= number < 10**18:
        raise ValueError(f"A step is a whole number from 0 on, not {step!r}.")
    return number


def _metric_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    values = strict_json.to_plain(strict_json.from_plain(metrics, "metrics"))
    for name, value in values.items():
        if value is not None and not isinstance(value, int | float):
            raise TypeError(f"The metric {name!r} is a {type(value).__name__}, not a single number.")
    return {name: value + 0 for name, value in values.items() if value is not None}
