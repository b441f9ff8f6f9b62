"""`Run`: the numbered checkpoints of one training job."""

from __future__ import annotations

import dataclasses
import functools
import operator
import signal
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias

from recordable.api.as_built import AsBuilt
from recordable.api.forewarning import Forewarnings
from recordable.api.load import load
from recordable.api.notice import notice
from recordable.api.open import find
from recordable.api.restore import RestoreRequest, restore_from
from recordable.api.save import PendingSave
from recordable.check import hooks
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.writer import Reuse
from recordable.data.rng import RngState
from recordable.distributed import collective_for
from recordable.distributed.collective import Collective, world_size
from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Codec, Encoder
from recordable.engine.encoder import Content
from recordable.engine.registry import codec
from recordable.engine.report import Outcome, RestoreReport
from recordable.errors import CorruptError, MismatchError, NotFoundError, StorageError, problem_of
from recordable.format import strict_json
from recordable.format.manifest import FileInfo, StepInfo
from recordable.logs import warn
from recordable.paths import PathSpec, Rule
from recordable.runs.background import Task
from recordable.runs.ledger import Ledger
from recordable.runs.preemption import Preemption
from recordable.runs.retention import Retention
from recordable.selection import Selection
from recordable.settings import Options, Where, check_switches, resolve
from stores import locate

Which: TypeAlias = int | Literal["latest", "best"]

_MOST_RESTARTS = 10


class Run:
    """A folder of numbered checkpoints, with the global RNG state stored beside each.

    As a context manager, it calls `close` at the end.

    Args:
        where: A local path or an fsspec URL, such as "gs://bucket/exp".
        keep_last: Keep this many of the latest steps.
        keep_best: Keep this many of the best steps by `metric`.
        keep_every: Keep the steps whose number is a multiple of this. With no `keep_*`, all are kept.
        metric: The key of `metrics` that decides which step is best.
        mode: Whether its "min" or its "max" is best.
        background: Save asynchronously: return once the state is copied, and write it on another thread.
        reuse: Link, or copy inside the bucket, the files that are the same as in the previous step.
        distributed: Whether all `torch.distributed` ranks call `save`, `resume` and `preempted` together.
            A job of several ranks has to say.
        storage_options: Passed to the fsspec file system of a URL.

    Raises:
        ValueError: The keywords do not go together, or a job of several ranks has left out `distributed`.

    Example:
        >>> state = {"model": torch.nn.Linear(4, 2)}
        >>> with recordable.Run("run", keep_last=2) as run:
        ...     for step in range(run.resume(state), 3):
        ...         run.save(step + 1, state)
        >>> run.steps()
        [2, 3]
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
        location = locate(where, resolve(storage_options=storage_options).storage_options)
        self._ledger = Ledger(hooks.run_folder(location), retention)
        self._history = self._ledger.history
        self._distributed, self._reuses = distributed, reuse
        self._check_told()
        self._snapshots = Snapshots() if background else None
        self._background_collective: Collective | None = None
        self._in_flight: Task | None = None
        self._preemption: Preemption | None = None
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._forewarnings = Forewarnings()
        self._as_built: AsBuilt | None = None
        self._resume_options = Options()
        self._report: RestoreReport | None = None

    def __repr__(self) -> str:
        return f"Run({str(self._history.folder)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def path(self, step: Which) -> str:
        """Give the place of a step's checkpoint, whether or not it has been saved.

        Args:
            step: The step's number, or "latest" or "best".

        Returns:
            Its folder or URL, which `load`, `restore` and `inspect` take.

        Raises:
            ValueError: The number is negative.
            NotFoundError: No step is the latest or the best.

        Example:
            >>> recordable.Run("memory://run").path(100)
            'memory://run/step-000100'
        """
        if not isinstance(step, str):
            return str(self._history.location(_step_number(step)))
        self.wait()
        ledger = self._ledger.at(hooks.source(self._history.folder))
        return str(ledger.history.location(_find(ledger, step)))

    def steps(self) -> list[int]:
        """List the finished steps, once any background save is done.

        Returns:
            Their numbers in the order of saving, less those that were abandoned by going back to an earlier step.

        Raises:
            StorageError: The disk or the service failed.

        Example:
            >>> run = recordable.Run("run")
            >>> run.save(100, {"weight": torch.ones(2)})
            >>> run.steps()
            [100]
        """
        self.wait()
        return self._ledger.steps()

    def load(self, which: Which = "latest", **keywords: Any) -> Any:
        """Rebuild a step's state, without setting its global RNG state.

        Args:
            which: "latest", "best" or a step's number.
            **keywords: Those of `recordable.load`.

        Returns:
            New objects, as from `recordable.load`.

        Raises:
            NotFoundError: There is no such step.
            CorruptError: The step is damaged. Unlike `resume`, this never falls back on an earlier one.

        Example:
            >>> run = recordable.Run("run", metric="loss", mode="min")
            >>> for step, loss in [(1, 0.5), (2, 0.9)]:
            ...     run.save(step, {"epoch": step}, metrics={"loss": loss})
            >>> run.load("best")
            {'epoch': 1}
        """
        self.wait()
        ledger = self._ledger.at(hooks.source(self._history.folder))
        step = _find(ledger, which)
        for _ in range(_MOST_RESTARTS):  # A running job may prune the step while it is being read.
            try:
                return load(ledger.history.location(step), **keywords)  # type: ignore[arg-type]
            except (NotFoundError, CorruptError):
                tried, step = step, _find(ledger, which)
                if step == tried:
                    raise
        raise StorageError(
            f"The steps in {self._history.folder} are pruned faster than they load.",
            file=self._history.folder,
            remedy="Keep more.",
        )

    def resume(
        self,
        state: object,
        step: Which | None = None,
        *,
        only: Iterable[PathSpec] | None = None,
        exclude: Iterable[PathSpec] | None = None,
        strict: bool = True,
        rename: Mapping[Any, PathSpec] | None = None,
        attributes: bool = False,
    ) -> int:
        """Restore `state` in place from the newest uncorrupted checkpoint, including global RNG state.

        It warns once if it passes over a damaged step, if anything that could change results is not as it was
        saved, or if it overwrites a setting that the script has changed. `report` has the details.

        Args:
            state: The objects that `save` was given, built anew.
            step: Go back to this step, or to the "best", instead. The later ones are abandoned once the next
                step is saved.
            only: Restore just these paths. The global RNG state is set all the same.
            exclude: Leave these paths as they are.
            strict: If false, missing and unexpected names go in the report instead of raising.
            rename: Live paths for stored ones, as in `recordable.restore`.
            attributes: Also restore the plain attributes of modules, their non-persistent buffers,
                `requires_grad` and the mode.

        Returns:
            The number of the step that was restored, or 0 on a new run, which leaves the state as it is.

        Raises:
            MismatchError: The step does not fit the state.
            NotFoundError: The step that was named does not exist.
            CorruptError: The step that was named is damaged, or all steps are.
            StorageError: The disk or the service failed. An earlier step is never taken instead.

        Example:
            >>> recordable.Run("run").save(100, {"weight": torch.ones(2)})
            >>> state = {"weight": torch.zeros(2)}
            >>> recordable.Run("run").resume(state), state
            (100, {'weight': tensor([1., 1.])})
        """
        check_switches(strict=strict, attributes=attributes)
        self._resume_options, selection, rules = (
            resolve(),
            Selection.parse(only, exclude),
            Rule.parse_all(rename),
        )
        request = RestoreRequest(
            state, self._resume_options, selection, rules, strict, attributes, generators=RngState()
        )
        self.wait()
        is_going_back = self._as_built is not None and self._as_built.is_of(state)
        as_built = None if is_going_back else AsBuilt(state, attributes=attributes)
        collective, sentences = self._collective(), list[str]()
        resumed, outcome, faults = self._restore(None if step == "latest" else step, request, collective)
        self._history.went_back = collective.on_rank0(self._ledger.note_resumed, resumed)
        self._as_built = as_built or self._as_built
        if outcome and as_built:
            outcome = dataclasses.replace(outcome, overwritten=as_built.note_overwritten(state, outcome))
        self._report = outcome.report() if outcome else RestoreReport()
        if faults:
            sentences.append(f"Resumed from step {resumed}, passing over damage in {' '.join(faults)}")
        if outcome and (message := notice(outcome, state, attributes=attributes, is_resume=True)):
            sentences += [message] if faults else [f"Resumed from step {resumed}.", message]
        if sentences:
            warn(" ".join(sentences))
        hooks.resumed(self._history.folder, resumed, state)
        return resumed or 0

    @property
    def report(self) -> RestoreReport | None:
        """The report of the last `resume`, which is empty on a new run. None before the first."""
        return self._report

    def save(
        self,
        step: int,
        state: object,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Save the state and the global RNG state as a step, then remove the steps that are no longer kept.

        Args:
            step: A whole number above the latest step's. Saving the latest step again replaces it.
            state: Anything that `recordable.save` takes, usually a dict.
            metrics: Numbers by name, as Python, NumPy or torch scalars. `keep_best` goes by one of them.
            metadata: JSON values that `inspect` returns without loading anything.

        Raises:
            MismatchError: The step is out of order, as when the script has not called `resume`.
            UnsupportedError: A value cannot be stored.
            StorageError: The disk or the service failed, now or in the previous background save.

        Example:
            >>> run = recordable.Run("run")
            >>> run.save(100, {"model": torch.nn.Linear(4, 2)}, metrics={"loss": 0.25})
            >>> recordable.inspect(run.path(100)).metrics
            {'loss': 0.25}
        """
        self.wait()
        collective = self._collective()
        given = collective.gather(collective.on_all(_checked, step, metrics or {}))
        info, sequence = collective.on_rank0(self._begin, given)
        note = self._as_built.note(state) if self._as_built else {}
        content = Content(state, generators=RngState(), run=info, settings=note)
        folder, options = self._history.location(info.step), resolve(replace=True, metadata=metadata)
        saving = PendingSave(
            content, folder, options, collective, lowest_number=sequence, snapshots=self._snapshots
        )
        if self._snapshots:
            background = self._background_collective or collective.for_background()
            self._background_collective = background
            self._in_flight = Task(lambda: self._finish(saving, info, background))
        else:
            self._finish(saving, info, collective)
        self._forewarnings.after_encoding(saving.context)
        if self._as_built:
            self._forewarnings.of_trust(saving.context, self._as_built.names, self._resume_options)
        if hooks.IS_CHECKED:
            self.wait()
            collective.on_rank0(hooks.saved, self._history.folder, info.step, state)

    def wait(self) -> None:
        """Wait until the background save, if there is one, is durable.

        Raises:
            StorageError: That save failed.

        Example:
            >>> run = recordable.Run("run", background=True)
            >>> run.save(100, {"weight": torch.ones(2)})
            >>> run.wait()
            >>> recordable.verify(run.path(100))
        """
        if task := self._in_flight:
            task.join()
            self._in_flight = None
            task.raise_error()

    def close(self) -> None:
        """Wait for the background save, free its buffer, and put back the signal handlers.

        Raises:
            StorageError: The background save failed.

        Example:
            >>> run = recordable.Run("run", background=True)
            >>> run.save(100, {"weight": torch.ones(2)})
            >>> run.close()
        """
        try:
            self.wait()
        finally:
            self._snapshots = self._snapshots and Snapshots()
            if self._background_collective and not self._in_flight:
                self._background_collective.close()
                self._background_collective = None
            if self._preemption:
                self._preemption.close()

    def watch_signals(self, *signals: signal.Signals) -> None:
        """Until `close`, let signals set `preempted` instead of ending the process.

        Args:
            *signals: The signals to watch. The default is SIGTERM and SIGUSR1.

        Raises:
            ValueError: This is not the main thread.

        Example:
            >>> import signal
            >>> with recordable.Run("run") as run:
            ...     run.watch_signals()
            ...     signal.raise_signal(signal.SIGTERM)
            ...     run.preempted
            True
        """
        defaults = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
        if self._preemption:
            self._preemption.close()
        self._preemption = Preemption(signals or defaults)

    @property
    def preempted(self) -> bool:
        """Whether a watched signal has arrived, on any rank, so that the loop should save and exit."""
        return self._collective().any(self._preemption is not None and self._preemption.requested)

    def _check_told(self) -> None:
        if self._distributed is None and world_size() > 1:
            raise ValueError(
                f"This job has {world_size()} ranks. Give the Run distributed=True if all of them use it together, "
                "or distributed=False if this process uses it alone."
            )

    def _collective(self) -> Collective:
        self._check_told()
        return collective_for(bool(self._distributed))

    def _restore(
        self, which: Which | None, request: RestoreRequest, collective: Collective
    ) -> tuple[int | None, Outcome | None, list[str]]:
        """Return the step that was restored, the outcome, and the damage in later steps that was passed over."""
        step = None if which is None else collective.on_rank0(_find, self._ledger, which)
        faults: list[str] = []
        for number in collective.on_rank0(self._ledger.resumable, step):
            try:
                return number, restore_from(self._history.location(number), request, collective), faults
            except CorruptError as error:
                if step is not None:
                    raise
                faults.append(f"step {number}: {problem_of(error)}")
        if faults:
            listed = "".join(f"  {fault}\n" for fault in faults)
            raise CorruptError(
                f"No step in {self._history.folder} is sound.\n{listed}",
                file=self._history.folder,
                remedy="Copy the run again from its source. The state may be partly filled.",
            )
        return None, None, faults

    def _finish(self, saving: PendingSave, info: StepInfo, collective: Collective) -> None:
        """Everything that may happen in the background."""
        if saving.finish(collective, functools.partial(self._reuse, info.parent)):
            collective.on_rank0(self._ledger.add_and_prune, saving.transaction.save_id, info)

    def _begin(self, given: list[tuple[int, dict[str, float]]]) -> tuple[StepInfo, int]:
        """Rank 0's metrics are the ones that are stored."""
        if len(steps := {step for step, _ in given}) > 1:
            raise MismatchError(f"The ranks are saving different steps: {sorted(steps)}.")
        return self._ledger.begin(*given[0])

    def _reuse(self, parent: int | None) -> Reuse | None:
        if not self._reuses or parent is None:
            return None
        try:
            return Reuse(find(self._history.location(parent)).open().files, self._sound_files)
        except (CorruptError, NotFoundError):
            return None


@codec
class _RunCodec(Codec):
    """A trainer often holds its run, whose books a resume must not turn back, and whose store has credentials."""

    tag = "gap"
    types = (Run,)
    takes_subclasses = True

    def encode(self, obj: Run, node: Fields, encoder: Encoder) -> None:
        replace_node(node, encoder.gap("it is a Run"))


def _find(ledger: Ledger, which: int | str) -> int:
    if which == "latest":
        return ledger.latest()
    return ledger.best() if which == "best" else ledger.existing(_step_number(which))


def _step_number(step: Any) -> int:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(
            f"A step is a whole number (or, to read one, 'latest' or 'best'), not {step!r}."
        ) from None
    if isinstance(step, bool) or not 0 <= number < 10**18:
        raise ValueError(f"A step is a whole number from 0 on, not {step!r}.")
    return number


def _checked(step: Any, metrics: Mapping[str, Any]) -> tuple[int, dict[str, float]]:
    return _step_number(step), _metric_values(metrics)


def _metric_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`metrics` is a dict of numbers, not a {type(metrics).__name__}.")
    values = strict_json.to_plain(strict_json.from_plain(metrics, "metrics"))
    for name, value in values.items():
        if value is not None and not isinstance(value, int | float):
            raise TypeError(f"The metric {name!r} is a {type(value).__name__}, not a single number.")
    return {name: value + 0 for name, value in values.items() if value is not None}
