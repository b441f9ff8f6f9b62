"""One call of `train`: it owns the run, and saves the steps."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from recordable.errors import MismatchError
from recordable.integrations.transformers.training.best import Best
from recordable.integrations.transformers.training.contents import live_entries, stored_state
from recordable.integrations.transformers.training.position import Position
from recordable.integrations.transformers.training.resumer import Resumer
from recordable.integrations.transformers.training.start import StoredStep, find_start, step_of
from recordable.integrations.transformers.training.steps import TrainerRun

_NOT_FOR_A_MODEL_ALONE = ("optimizer", "scheduler", "scaler")


class Job:
    def __init__(self, trainer: Any, keywords: Mapping[str, Any]) -> None:
        self._trainer, self._run = trainer, TrainerRun(trainer.args, keywords)
        self.position, self.best = Position(trainer), Best(trainer, self._run)
        self.start: StoredStep | str | None = None
        self.scratch = ""

    @contextmanager
    def running(self, request: Any) -> Iterator[Self]:
        run, args, callbacks = self._run, self._trainer.args, self._trainer.callback_handler
        with run, tempfile.TemporaryDirectory() as self.scratch:
            self.start, numbers = run.collective.on_rank0(self._look, request)
            if args.save_strategy != "no" or run.has_interval:
                self._refuse_to_spoil(numbers)
            resumer = Resumer(self._trainer, run, self.position, self.best, self.start, is_new=not numbers)
            self.resumer = resumer
            first, last = [resumer], [self.position, _Timing(run, self.position)]
            callbacks.callbacks = [*first, *callbacks.callbacks, *last]
            try:
                yield self
            finally:
                callbacks.callbacks = [each for each in callbacks.callbacks if each not in (*first, *last)]

    def _look(self, request: Any) -> tuple[StoredStep | str | None, list[int]]:
        return find_start(request, self._run, self._trainer.args.output_dir), self._run.steps()

    def _refuse_to_spoil(self, numbers: list[int]) -> None:
        """The first save would refuse too, but only after training up to it."""
        is_own = isinstance(self.start, StoredStep) and not self.start.elsewhere
        if numbers and not is_own and (self.start is None or max(numbers) > step_of(self.start)):
            raise MismatchError(
                f"{self._run.where} already has step {max(numbers)}, so this job would spoil that run.",
                remedy="Pass resume_from_checkpoint=True, or use another `output_dir`.",
            )

    def folder_to_resume(self) -> str | None:
        """`Trainer` reads its state from a local folder itself, to work out which batches to skip."""
        if not isinstance(start := self.resumer.start, StoredStep):
            return start
        state = start.books["trainer_state"] | {"best_model_checkpoint": None}  # It would not find a URL.
        Path(self.scratch, TRAINER_STATE_NAME).write_text(json.dumps(state))
        return self.scratch

    def save(self) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        entries = live_entries(trainer, self.position)
        if trainer.args.save_only_model:
            entries = {name: each for name, each in entries.items() if name not in _NOT_FOR_A_MODEL_ALONE}
        metrics = self.best.consider()
        progress = {"entries": list(entries), "position": self.position.to_store(), "best": self.best.kept}
        books = {"trainer_state": stored_state(trainer), "progress": progress}
        self._run.save(
            step, entries | books | {"processing_class": trainer.processing_class}, metrics=metrics
        )


class _Timing(TrainerCallback):
    """Adds the saves that `interval` asks for.

    A save on an epoch's last step waits for the end of the epoch. A resume skips what `Trainer` does in between,
    such as an evaluation.
    """

    def __init__(self, run: TrainerRun, position: Position) -> None:
        self._run, self._position, self._is_waiting = run, position, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.has_interval and (self._run.due or control.should_training_stop):
            control.should_save = True
        if self._position.is_at_end_of_epoch:
            self._is_waiting, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save, self._is_waiting = control.should_save or self._is_waiting, False
