"""`Run`: the numbered checkpoints of one training job."""

from __future__ import annotations

import operator
import signal
from collections.abc import Mapping
from typing import Any, Literal, Self

from recordable.api.loading import load
from recordable.api.restoring import Request, restore_from
from recordable.api.saving import Content, Save, warn_of_gaps
from recordable.checkpoint import reader, strict_json
from recordable.checkpoint.access import location_of
from recordable.checkpoint.manifest import FileInfo, StepInfo
from recordable.checkpoint.records import Tagged
from recordable.checkpoint.retention import Retention
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.writer import Reuse
from recordable.distributed.team import Team, team_for, world_size
from recordable.engine.codec import Codec, codec
from recordable.engine.encoder import Encoder, become
from recordable.engine.restorer import PARTLY_FILLED
from recordable.errors import CorruptError, MismatchError, NotFoundError, StorageError
from recordable.feedback import warn
from recordable.settings import Where, check_switches, options
from recordable.training.background import Task
from recordable.training.ledger import Ledger
from recordable.training.preemption import Preemption
from recordable.training.rng import RngState

_MOST_RESTARTS = 10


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
        distributed: Whether `save`, `resume` and `preempted` are collectives of all `torch.distributed`
            ranks. A job of several ranks has to say.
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
        distributed: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_switches(background=background, reuse=reuse, distributed=distributed)
        retention = Retention(keep_last, keep_best, keep_every, metric, mode)
        with options(storage_options=storage_options):
            self._ledger = Ledger(location_of(where), retention)
        self._history = self._ledger.history
        self._distributed, self._reuses = distributed, reuse
        self._check_told()
        self._snapshots = Snapshots() if background else None
        self._background_team: Team | None = None
        self._in_flight: Task | None = None
        self._preemption: Preemption | None = None
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._known_gaps: set[str] = set()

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
        self.wait()
        return self._ledger.steps()

    def load(self, which: int | Literal["latest", "best"] = "latest", **keywords: Any) -> Any:
        """Rebuild a step's state, leaving the generators alone. The keywords are those of `recordable.load`."""
        self.wait()
        step = self._find(which)
        for _ in range(_MOST_RESTARTS):  # A running job may prune the step while it is being read.
            try:
                return load(self._history.location(step), **keywords)  # type: ignore[arg-type]
            except (NotFoundError, CorruptError):
                tried, step = step, self._find(which)
                if step == tried:
                    raise
        raise StorageError(
            f"The steps in {self._history.folder} are pruned faster than they load. Keep more."
        )

    def resume(self, state: object, step: int | None = None) -> int:
        """Restore the latest sound step, or the given one, with its generators. Returns it, or 0 for a new run."""
        self.wait()
        team, ledger, faults = self._team(), self._ledger, list[str]()
        resumed = None
        for number in team.lead(
            lambda: ledger.resumable() if step is None else [ledger.existing(_step_number(step))]
        ):
            try:
                self._restore(number, state, team)
            except CorruptError as error:
                if step is not None:
                    raise
                faults.append(f"step {number}: {error}")
            else:
                resumed = number
                break
        if faults and resumed is None:
            raise CorruptError(f"No step in {self._history.folder} is sound.\n  " + "\n  ".join(faults))
        self._history.went_back = team.lead(lambda: ledger.note_resumed(resumed))
        if faults:
            damage = " ".join(fault.removesuffix(f" {PARTLY_FILLED}") for fault in faults)
            warn(f"Resumed from step {resumed}, passing over damage in {damage}")
        return resumed or 0

    def save(self, step: int, state: object, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Save the state and the generators as a step, then remove the steps that are no longer kept."""
        self.wait()
        team = self._team()
        info, sequence = team.exchange(
            lambda: (_step_number(step), _metric_values(metrics or {})),
            lambda given: [self._ledger.begin(*_agreed(given))] * team.size,
        )
        content = Content(state, generators=RngState(), run=info)
        with options(replace=True):
            folder = self._history.location(info.step)
            saving = Save(content, folder, team, lowest_number=sequence, snapshots=self._snapshots)
        if self._snapshots:
            background = self._background_team = self._background_team or team.for_background()
            self._in_flight = Task(lambda: self._finish(saving, info, background))
        else:
            self._finish(saving, info, team)
        gaps = {place: reason for place, reason in saving.job.gaps.items() if place not in self._known_gaps}
        self._known_gaps.update(gaps)
        warn_of_gaps(gaps)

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
            if self._background_team and not self._in_flight:
                self._background_team.close()
                self._background_team = None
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
        """Whether a watched signal has arrived, on any rank, so that the loop should save and exit."""
        return self._team().any(self._preemption is not None and self._preemption.requested)

    def _check_told(self) -> None:
        if self._distributed is None and world_size() > 1:
            raise ValueError(
                f"This job has {world_size()} ranks. Give the Run distributed=True if all of them use it together, "
                "or distributed=False if this process uses it alone."
            )

    def _team(self) -> Team:
        self._check_told()
        return team_for(bool(self._distributed))

    def _find(self, which: int | str) -> int:
        if which == "latest":
            return self._ledger.latest()
        return self._ledger.best() if which == "best" else self._ledger.existing(_step_number(which))

    def _restore(self, step: int, state: object, team: Team) -> None:
        try:
            report = restore_from(self._history.location(step), Request(state, generators=RngState()), team)
        except MismatchError as error:
            error.add_note(
                f"`resume` takes the whole state. For a part, call `restore` on {self.path(step)}, and then "
                f"save from step {step + 1} on."
            )
            raise
        # Every training loop sets the mode itself.
        if kept := [place for place in report.different if place.rpartition("/")[2] != "training"]:
            warn(
                f"After resuming, these are not as they were saved in step {step}: {', '.join(kept[:10])}"
                f"{f' and {len(kept) - 10} more' if len(kept) > 10 else ''}. If training changes one, set it "
                "again, or make it a buffer or an entry of the state."
            )

    def _finish(self, saving: Save, info: StepInfo, team: Team) -> None:
        """Everything that may happen in the background."""
        if saving.write(team, lambda: self._reuse(info.parent)):
            team.lead(lambda: self._ledger.add_and_prune(saving.attempt.rank, info))

    def _reuse(self, parent: int | None) -> Reuse | None:
        if not self._reuses or parent is None:
            return None
        try:
            return Reuse(reader.find(self._history.location(parent)).open().files, self._sound_files)
        except (CorruptError, NotFoundError):
            return None


@codec
class _RunCodec(Codec):
    """A trainer often holds its run, whose books a resume must not turn back, and whose store has credentials."""

    tag = "gap"
    types = (Run,)
    takes_subclasses = True

    def encode(self, obj: Run, node: Tagged, encoder: Encoder) -> None:
        become(node, encoder.gap("it is a Run"))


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


def _agreed(given: list[tuple[int, dict[str, float]]]) -> tuple[int, dict[str, float]]:
    """Rank 0's metrics are the ones that are stored."""
    if len(steps := {step for step, _ in given}) > 1:
        raise MismatchError(f"The ranks are saving different steps: {sorted(steps)}.")
    return given[0]


def _metric_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`metrics` is a dict of numbers, not a {type(metrics).__name__}.")
    values = strict_json.to_plain(strict_json.from_plain(metrics, "metrics"))
    for name, value in values.items():
        if value is not None and not isinstance(value, int | float):
            raise TypeError(f"The metric {name!r} is a {type(value).__name__}, not a single number.")
    return {name: value + 0 for name, value in values.items() if value is not None}
