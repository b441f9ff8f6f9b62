"""`Run`: the numbered checkpoints of one training job."""

from __future__ import annotations

import dataclasses
import functools
import operator
import signal
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, Self

from recordable.api.arguments import check_order
from recordable.api.as_built import AsBuilt
from recordable.api.forewarning import Forewarnings
from recordable.api.notice import notice
from recordable.api.prepare import RestoreRequest
from recordable.api.run_arguments import is_which, step_and_metrics, step_number, which_step
from recordable.api.run_reader import load_step, restore_step
from recordable.api.run_writer import RunWriter
from recordable.check import hooks
from recordable.checkpoint.where import locate
from recordable.data.rng import RngState
from recordable.distributed import collective_for
from recordable.distributed.collective import Collective, rank, world_size
from recordable.engine.builder import Fields, replace_node
from recordable.engine.codec import Codec, Encoder
from recordable.engine.encode import Content
from recordable.engine.registry import codec
from recordable.engine.report import RestoreReport
from recordable.format import layout
from recordable.logs import warn
from recordable.paths import PathSpec, Rule
from recordable.plugins import load_core_plugins
from recordable.provenance.repository import provenance
from recordable.provenance.running import read_own_modules
from recordable.runs.catalog import Catalog, Which
from recordable.runs.history import History
from recordable.runs.ledger import Ledger
from recordable.runs.mirror import Mirror
from recordable.runs.preemption import Preemption
from recordable.runs.retention import Retention
from recordable.runs.schedule import Schedule
from recordable.runs.unattended import Failures
from recordable.selection import Selection
from recordable.settings import Options, Where, check_switches, resolve
from recordable.tracebacks import short_traceback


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
        mirror: A second location, usually a bucket. A thread copies the steps there, and `resume` finds them.
        interval: The time since the last save after which `due` is true, in seconds or as a `timedelta`.
        background: Save asynchronously: return once the state is copied, and write it on another thread.
        reuse: Link, or copy inside the bucket, the files that are the same as in the previous step.
        code: Store with each step the source of your own modules that its classes need, as this job runs it.
        distributed: Whether all `torch.distributed` ranks call `save`, `resume`, `due` and `preempted`
            together. It is required if there are several ranks.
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

    _rules_class: type[Retention] = Retention

    @short_traceback
    def __init__(
        self,
        where: Where,
        *,
        keep_last: int | None = None,
        keep_best: int | None = None,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] | None = None,
        mirror: Where | None = None,
        interval: float | timedelta | None = None,
        background: bool = False,
        reuse: bool = True,
        code: bool | None = None,
        distributed: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_switches(background=background, reuse=reuse, code=code, distributed=distributed)
        retention = self._rules_class(keep_last, keep_best, keep_every, metric, mode)
        self._schedule = Schedule(interval, counts=hooks.IS_CHECKED)
        storage_options = resolve(storage_options=storage_options).storage_options
        folder = self._folder = hooks.run_folder(locate(where, storage_options))
        second = None if mirror is None else hooks.run_folder(locate(mirror, storage_options))
        if second and str(second) == str(folder):
            raise ValueError(f"`mirror` is a second location, but the run itself is in {where}.")
        load_core_plugins()  # Now, so that no signal handler finds them half imported.
        failures = Failures()
        self._mirror = Mirror(second, retention, reuse, failures) if second else None
        self._catalog = Catalog(folder, second, retention)
        self._ledger = Ledger(folder, retention, self._mirror)
        self._writer = RunWriter(folder, self._ledger, self._mirror, failures, background, reuse)
        self._distributed, self._has_saved = distributed, False
        self._check_told()
        self._code = code
        read_own_modules()
        if not distributed or rank() == 0:
            provenance()  # Now, before anyone commits or edits under the running job.
        self._preemption: Preemption | None = None
        self._forewarnings = Forewarnings()
        self._as_built: AsBuilt | None = None
        self._resume_options = Options()
        self._report = RestoreReport()

    def __repr__(self) -> str:
        return f"Run({str(self._folder)!r})"

    def __enter__(self) -> Self:
        return self

    @short_traceback
    def __exit__(self, *exception: object) -> None:
        self.close()

    @short_traceback
    def path(self, step: Which) -> str:
        """Return the location of a step's checkpoint, whether or not it has been saved.

        Args:
            step: The step's number, or "latest" or "best".

        Returns:
            Its folder or URL, which `load`, `restore` and `inspect` take. The latest or best step may be only in
            the mirror.

        Raises:
            ValueError: The number is negative.
            NotFoundError: No step is the latest or the best.

        Example:
            >>> recordable.Run("memory://run").path(100)
            'memory://run/step-000100'
        """
        if not isinstance(step, str):
            return str(self._folder / layout.step_name(step_number(step)))
        self.wait()
        catalog = self._catalog_to_read()
        return str(catalog.find(which_step(step), catalog.timeline(self._known_mirror()))[0].folder)

    @short_traceback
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
        return self._catalog.numbers(self._known_mirror(), is_pruning=self._has_saved)

    @short_traceback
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
        return load_step(self._catalog_to_read(), self._known_mirror, which_step(which), keywords)

    @short_traceback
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

        It warns once if it passes over a damaged step, if the step has diverged, if anything that could change
        results is not as it was saved, or if it overwrites a setting that the script has changed. `report` has
        the details.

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
            MismatchError: The step does not fit the state, or the mirror holds another run.
            NotFoundError: The step that was named does not exist.
            CorruptError: The step that was named is damaged, or all steps are.
            StorageError: The disk, the service or the mirror failed. An earlier step is never taken instead.

        Example:
            >>> recordable.Run("run").save(100, {"weight": torch.ones(2)})
            >>> state = {"weight": torch.zeros(2)}
            >>> recordable.Run("run").resume(state), state
            (100, {'weight': tensor([1., 1.])})
        """
        if step is not None:
            check_order("run.resume(state, step)", state, step, is_which)
        check_switches(strict=strict, attributes=attributes)
        self._resume_options = resolve()
        selection, rules = Selection.parse(only, exclude), Rule.parse_all(rename)
        request = RestoreRequest(
            state, self._resume_options, selection, rules, strict, attributes, generators=RngState()
        )
        which, collective = which_step("latest" if step is None else step), self._collective()
        with self._writer.queue.lock:
            self.wait()
            is_going_back = self._as_built is not None and self._as_built.is_of(state)
            as_built = None if is_going_back else AsBuilt(state, attributes=attributes)
            resumed = restore_step(self._catalog, self._ledger, which, request, collective)
        self._as_built = as_built or self._as_built
        self._has_saved = False
        outcome = resumed.outcome
        if outcome and as_built:
            outcome = dataclasses.replace(outcome, overwritten=as_built.note_overwritten(state, outcome))
        self._report = outcome.report() if outcome else RestoreReport()
        self._schedule.restart()
        about_state = notice(outcome, state, attributes=attributes, is_resume=True) if outcome else None
        if message := resumed.warning(about_state):
            warn(message)
        hooks.resumed(self._folder, resumed.step, state)
        return resumed.step or 0

    @property
    def report(self) -> RestoreReport:
        """The report of the last `resume`. It is empty before the first, and on a new run."""
        return self._report

    @short_traceback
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
            MismatchError: The step is out of order, as when the script has not called `resume`. Or another job
                has written to the run or its mirror meanwhile.
            UnsupportedError: A value cannot be stored.
            StorageError: The disk or the service failed, now or in the previous background save.

        Example:
            >>> run = recordable.Run("run")
            >>> run.save(100, {"model": torch.nn.Linear(4, 2)}, metrics={"loss": 0.25})
            >>> recordable.inspect(run.path(100)).metrics
            {'loss': 0.25}
        """
        check_order("run.save(step, state)", state, step, is_which)
        collective, request = self._collective(), functools.partial(step_and_metrics, step, metrics or {})
        note = self._as_built.note(state) if self._as_built else {}
        content = Content(state, generators=RngState(), settings=note)
        options = resolve(replace=True, metadata=metadata, code=self._code)
        context = self._writer.save(request, content, options, collective)
        self._has_saved = True
        self._schedule.restart()
        self._forewarnings.after_encoding(context)
        if self._as_built:
            self._forewarnings.of_trust(context, self._as_built.names, self._resume_options)
        if hooks.IS_CHECKED:
            self.wait()
            if self._mirror:
                self._mirror.finish()
            collective.on_rank0(hooks.saved, self._folder, operator.index(step), state)

    @short_traceback
    def wait(self) -> None:
        """Wait until the background save, if there is one, is durable. It does not wait for the mirror.

        Raises:
            StorageError: That save failed.

        Example:
            >>> run = recordable.Run("run", background=True)
            >>> run.save(100, {"weight": torch.ones(2)})
            >>> run.wait()
            >>> recordable.verify(run.path(100))
        """
        self._writer.wait()

    @short_traceback
    def close(self) -> None:
        """Wait for the background save and the mirror, free the save's buffer, and put back the signal handlers.

        Raises:
            StorageError: The background save failed, or the latest step could not be copied to the mirror.
            MismatchError: The mirror holds another run, or another job has written to it.

        Example:
            >>> run = recordable.Run("run", background=True)
            >>> run.save(100, {"weight": torch.ones(2)})
            >>> run.close()
        """
        try:
            self._writer.close()
        finally:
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
        return self._collective().any(self._is_signalled())

    @property
    def due(self) -> bool:
        """Whether `interval` has passed since the last save or the start, on any rank, or `preempted` is true."""
        return self._collective().any(self._schedule.is_due() or self._is_signalled())

    def _is_signalled(self) -> bool:
        return self._preemption is not None and self._preemption.requested

    def _catalog_to_read(self) -> Catalog:
        mirror = self._catalog.mirror
        return self._catalog.at(hooks.source(self._folder), mirror and hooks.source(mirror))

    def _known_mirror(self) -> History | None:
        """The process that is copying knows what the mirror holds, and so need not wait for it."""
        return self._mirror.known if self._mirror and self._has_saved else None

    def _check_told(self) -> None:
        if self._distributed is None and world_size() > 1:
            raise ValueError(
                f"This job has {world_size()} ranks. Give the Run distributed=True if all of them use it together, "
                "or distributed=False if this process uses it alone."
            )

    def _collective(self) -> Collective:
        self._check_told()
        return collective_for(bool(self._distributed))


@codec
class _RunCodec(Codec):
    """A trainer often holds its run, whose books a resume must not turn back, and whose store has credentials."""

    tag = "gap"
    types = (Run,)
    takes_subclasses = True

    def encode(self, obj: Run, node: Fields, encoder: Encoder) -> None:
        replace_node(node, encoder.gap("it is a Run"))
