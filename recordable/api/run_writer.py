"""How a `Run` saves a step, so that no thread, Ctrl-C or signal handler can lose or mix one.

A save takes two `Turn`s: one to begin, and one to write, commit and prune. Between them the caller encodes the
state, which changes nothing in the run. If a signal handler saves in that gap, the second turn is refused and the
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
from recordable.engine.encoder import Content
from recordable.errors import CorruptError, MismatchError, NotFoundError, StorageError, UnsupportedError
from recordable.format import layout
from recordable.format.layout import SaveId
from recordable.format.manifest import FileInfo, Manifest, StepInfo
from recordable.runs.ledger import Ledger
from recordable.runs.mirror import Mirror
from recordable.runs.turns import Turn, Turns
from recordable.runs.unattended import Failures
from recordable.settings import Options
from stores import Location

Request = tuple[int, dict[str, float]]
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
        self._turns = Turns.of(folder)
        self._is_talking = False
        """Whether the caller's thread is in the middle of a series of calls that all ranks make together."""

    @property
    def turns(self) -> Turns:
        self._turns = Turns.of(self._folder)
        return self._turns

    def wait(self) -> None:
        self.turns.wait()
        self._failures.raise_first()

    def save(
        self, request: Callable[[], Request], content: Content, options: Options, collective: Collective
    ) -> SaveContext:
        """Return what encoding found. `request` checks this rank's arguments."""
        with self.turns.lock:
            self.wait()
            if self._is_talking:
                raise UnsupportedError(
                    "A signal handler cannot save while the ranks are preparing another save.",
                    remedy="Use `watch_signals`, and save from the training loop.",
                )
            try:
                self._is_talking = collective.size > 1
                given = collective.gather(collective.on_all(request))
                while (context := self._try_to_save(given, content, options, collective)) is None:
                    self.wait()
            finally:
                self._is_talking = False
        return context

    def close(self) -> None:
        self.turns.wait()
        self._snapshots = self._snapshots and Snapshots()
        if self._background_collective:
            self._background_collective.close()
            self._background_collective = None
        try:
            if self._mirror:
                self._mirror.finish()
                self.turns.take(pruning := Turn(self._ledger.close))
                pruning.result()
        finally:
            self._failures.raise_first()

    def _try_to_save(
        self, given: list[Request], content: Content, options: Options, collective: Collective
    ) -> SaveContext | None:
        turns, beginning = self.turns, Turn(functools.partial(self._begin, given))
        turns.take(beginning)
        try:
            info, sequence = collective.on_rank0(beginning.result)
            beginning.join()
            saving = PendingSave(
                dataclasses.replace(content, run=info),
                self._folder / layout.step_name(info.step),
                options,
                collective,
                lowest_number=sequence,
                snapshots=self._snapshots,
            )
        except Exception:
            if beginning.next:  # The handler's save may have cleared this one's files.
                return None
            raise
        extras = _StepExtras(self._ledger, functools.partial(self._reuse, info.parent))
        run_second_turn = self._leave_to_background if self._snapshots else self._see_through
        if run_second_turn(functools.partial(turns.follow, beginning), saving, extras, collective):
            return saving.context
        shielded(saving.discard)
        return None

    def _begin(self, given: list[Request]) -> Any:
        """Rank 0's metrics are the ones that are stored. The other ranks are given nothing."""
        if len(steps := {step for step, _ in given}) > 1:
            raise MismatchError(f"The ranks are saving different steps: {sorted(steps)}.")
        return self._ledger.begin(*given[0]) if given else None

    def _see_through(
        self,
        start: Callable[[Turn[None]], bool],
        saving: PendingSave,
        extras: _StepExtras,
        collective: Collective,
    ) -> bool:
        turn = Turn(progress.as_if_here(lambda: self._finish(saving, extras, collective)))
        try:
            if not start(turn):
                return False
            turn.join()
        except BaseException:
            saving.cancel()
            self.turns.wait()
            raise
        turn.result()
        return True

    def _leave_to_background(
        self,
        start: Callable[[Turn[None]], bool],
        saving: PendingSave,
        extras: _StepExtras,
        collective: Collective,
    ) -> bool:
        background = self._background_collective = self._background_collective or collective.for_background()
        snapshots = self._snapshots

        def finish() -> None:
            with self._failures.kept():
                try:
                    self._finish(saving, extras, background)
                finally:
                    if snapshots and saving.snapshot is not None:
                        snapshots.give_back(saving.snapshot)

        return start(Turn(finish))

    def _finish(self, saving: PendingSave, extras: _StepExtras, collective: Collective) -> None:
        self._is_talking = False
        try:
            is_committed = saving.finish(collective, extras)
        except StorageError:
            if collective.size == 1:
                with suppress(StorageError):
                    self._ledger.check_is_only_writer()  # Another job clears the files of a save that it passes.
            raise
        collective.on_rank0(self._account_for, saving.transaction.save_id, extras, is_committed)

    def _account_for(self, save_id: SaveId, extras: _StepExtras, is_committed: bool) -> None:
        if is_committed and extras.info:
            self._ledger.committed(extras.info, save_id)
        else:
            self._ledger.check_is_only_writer()

    def _reuse(self, parent: int | None) -> Reuse | None:
        if self._reuses and parent is not None:
            with suppress(CorruptError, NotFoundError):
                previous = find(self._folder / layout.step_name(parent)).open()
                is_clean = previous.manifest.run is not None and previous.manifest.run.nan == []
                return Reuse(previous.files, self._sound_files, needs_watching=not is_clean)
        return None


class _StepExtras(Extras):
    def __init__(self, ledger: Ledger, reuse: Callable[[], Reuse | None]) -> None:
        self._ledger, self._reuse, self._search = ledger, reuse, NanSearch()
        self.info: StepInfo | None = None
        """What was put in the manifest."""

    def reuse(self) -> Reuse | None:
        return self._reuse()

    def look_at(self, file: File, offset: int, block: memoryview) -> None:
        self._search.look_at(file, offset, block)

    def findings(self) -> set[PlacedTensor]:
        return self._search.found

    def complete(self, manifest: Manifest, save_id: SaveId, findings: Sequence[Any]) -> Manifest:
        self.info = manifest.run and self._ledger.complete(manifest.run, save_id, set().union(*findings))
        return dataclasses.replace(manifest, run=self.info)
