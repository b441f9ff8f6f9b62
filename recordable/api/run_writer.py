"""How a `Run` saves a step, so that no thread, Ctrl-C or signal handler can lose or mix one.

A save takes two queued tasks: one to begin, and one to write, commit and prune. Between them the caller encodes the
state, which changes nothing in the run. If a signal handler saves in that gap, the second task is refused and the
save starts again, just as if the signal had come a moment before it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from recordable import progress
from recordable.api.open import find
from recordable.api.save import Extras, PendingSave
from recordable.checkpoint.nans import NanSearch
from recordable.checkpoint.plan import File, PlacedTensor
from recordable.checkpoint.snapshot import Snapshots
from recordable.checkpoint.task import shielded
from recordable.checkpoint.writer import Reuse
from recordable.distributed.collective import Collective
from recordable.engine.context import SaveContext
from recordable.engine.encode import Content
from recordable.errors import CorruptError, MismatchError, NotFoundError, StorageError, UnsupportedError
from recordable.format import layout
from recordable.format.manifest import FileInfo, Manifest, StepInfo
from recordable.runs.ledger import Ledger
from recordable.runs.mirror import Mirror
from recordable.runs.unattended import Failures
from recordable.runs.write_queue import QueuedTask, WriteQueue
from recordable.settings import Options
from stores import Location

StepRequest = tuple[int, dict[str, float]]
"""A step's number and its metrics."""


class RunWriter:
    def __init__(
        self,
        folder: Location,
        ledger: Ledger,
        mirror: Mirror | None,
        failures: Failures,
        background: bool,
        reuses: bool,
    ) -> None:
        self._mirror = mirror
        self._folder, self._ledger, self._failures, self._reuses = folder, ledger, failures, reuses
        self._snapshots = Snapshots() if background else None
        self._background_collective: Collective | None = None
        self._sound_files: set[tuple[FileInfo, str]] = set()
        self._queue: WriteQueue | None = None
        """Held, since a folder's queue lasts only as long as something does."""
        self._is_amid_collectives = False
        """Whether the caller's thread is in the middle of a series of calls that all ranks make together."""

    def __getstate__(self) -> dict[str, object]:
        """A `Run` may be copied, or sent to another process."""
        return vars(self) | {"_queue": None, "_snapshots": self._snapshots and Snapshots()}

    @property
    def queue(self) -> WriteQueue:
        self._queue = WriteQueue.of(self._folder)
        return self._queue

    def wait(self) -> None:
        self.queue.wait()
        self._failures.raise_first()

    def save(
        self, request: Callable[[], StepRequest], content: Content, options: Options, collective: Collective
    ) -> SaveContext:
        """Return what encoding found. `request` checks this rank's arguments."""
        with self.queue.lock:
            self.wait()
            if self._is_amid_collectives:
                raise UnsupportedError(
                    "A signal handler cannot save while the ranks are preparing another save.",
                    remedy="Use `watch_signals`, and save from the training loop.",
                )
            try:
                self._is_amid_collectives = collective.size > 1
                given = collective.gather(collective.on_all(request))
                while (context := self._try_to_save(given, content, options, collective)) is None:
                    self.wait()
            finally:
                self._is_amid_collectives = False
        return context

    def close(self) -> None:
        self.queue.wait()
        self._snapshots = self._snapshots and Snapshots()
        if self._background_collective:
            self._background_collective.close()
            self._background_collective = None
        try:
            if self._mirror:
                self._mirror.finish()
                with self.queue.lock:
                    self.queue.append(pruning := QueuedTask(self._ledger.close))
                    pruning.result()
        finally:
            self._failures.raise_first()

    def _try_to_save(
        self, given: list[StepRequest], content: Content, options: Options, collective: Collective
    ) -> SaveContext | None:
        """None if a signal handler's save came between."""
        self.queue.append(beginning := QueuedTask(functools.partial(self._begin, given)))
        try:
            beginning.join()
            info, sequence = collective.on_rank0(beginning.result)
            content = dataclasses.replace(content, run=info)
            folder = self._folder / layout.step_name(info.step)
            saving = PendingSave(
                content, folder, options, collective, lowest_number=sequence, snapshots=self._snapshots
            )
        except OSError:
            if beginning.next:  # That save may have cleared this one's files.
                return None
            raise
        step = StepSave(saving, self._ledger, functools.partial(self._reuse, info.parent))
        go_on = self._leave_to_background if self._snapshots else self._see_through
        if go_on(beginning, step, collective):
            return saving.context
        shielded(saving.discard)
        return None

    def _begin(self, given: list[StepRequest]) -> Any:
        """Rank 0's metrics are the ones that are stored. The other ranks are given nothing."""
        if len(steps := {step for step, _ in given}) > 1:
            raise MismatchError(f"The ranks are saving different steps: {sorted(steps)}.")
        return self._ledger.begin(*given[0]) if given else None

    def _see_through(self, beginning: QueuedTask[Any], step: StepSave, collective: Collective) -> bool:
        task = QueuedTask(progress.as_if_here(lambda: self._finish(step, collective)))
        try:
            if not self.queue.follow(beginning, task):
                return False
            task.join()
        except BaseException:
            step.saving.cancel()
            self.queue.wait()
            raise
        task.result()
        step.saving.log()
        return True

    def _leave_to_background(
        self, beginning: QueuedTask[Any], step: StepSave, collective: Collective
    ) -> bool:
        background = self._background_collective = self._background_collective or collective.for_background()

        def finish() -> None:
            with self._failures.kept():
                self._finish(step, background)
                step.saving.log()

        return self.queue.follow(beginning, QueuedTask(finish))

    def _finish(self, step: StepSave, collective: Collective) -> None:
        self._is_amid_collectives = False
        try:
            step.finish(collective)
        finally:
            if self._snapshots and step.saving.snapshot is not None:
                self._snapshots.give_back(step.saving.snapshot)

    def _reuse(self, parent: int | None) -> Reuse | None:
        if self._reuses and parent is not None:
            with suppress(CorruptError, NotFoundError):
                known = self._ledger.known_step(parent)  # Only rank 0 has looked at the run.
                previous = (known or find(self._folder / layout.step_name(parent))).open()
                is_clean = previous.manifest.run is not None and previous.manifest.run.nan == []
                return Reuse(previous.files, self._sound_files, needs_watching=not is_clean)
        return None


class StepSave(Extras):
    """The second half of a step's save: write it while looking for NaNs, commit it, and enter it in the ledger."""

    def __init__(self, saving: PendingSave, ledger: Ledger, reuse: Callable[[], Reuse | None]) -> None:
        self.saving, self._ledger, self._reuse, self._search = saving, ledger, reuse, NanSearch()
        self._info: StepInfo | None = None

    def finish(self, collective: Collective) -> None:
        try:
            is_committed = self.saving.finish(collective, self)
        except StorageError:
            if collective.size == 1:
                with suppress(StorageError):
                    self._ledger.check_is_only_writer()  # Another job clears the files of a save that it passes.
            raise
        collective.on_rank0(self._enter if is_committed else self._ledger.check_is_only_writer)

    def reuse(self) -> Reuse | None:
        return self._reuse()

    def look_at(self, file: File, offset: int, block: memoryview) -> None:
        self._search.look_at(file, offset, block)

    def findings(self) -> set[PlacedTensor]:
        return self._search.found

    def complete(self, manifest: Manifest, findings: Sequence[Any]) -> Manifest:
        save_id = self.saving.transaction.save_id
        self._info = manifest.run and self._ledger.complete(manifest.run, save_id, set().union(*findings))
        return dataclasses.replace(manifest, run=self._info)

    def _enter(self) -> None:
        if self._info:
            self._ledger.committed(self._info, self.saving.transaction.save_id)
