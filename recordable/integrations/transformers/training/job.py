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
from recordable.integrations.transformers.training.start import Start, StoredStep, find_start, step_of
from recordable.integrations.transformers.training.steps import TrainerRun

_NOT_FOR_A_MODEL_ALONE = ("optimizer", "scheduler", "scaler")


class Job:
    def __init__(self, trainer: Any, keywords: Mapping[str, Any], request: Any) -> None:
        """`request` is what `train` was given as `resume_from_checkpoint`."""
        self._trainer = trainer
        self._run = run = TrainerRun(trainer.args, keywords)
        self.position, self.best = Position(trainer), Best(trainer, run)
        start = run.collective.on_rank0(find_start, request, run, trainer.args.output_dir)
        numbers = run.collective.on_rank0(run.steps)
        if trainer.args.save_strategy != "no" or run.has_interval:
            self._refuse_to_spoil(start, numbers)
        self._resumer = Resumer(trainer, run, self.position, self.best, start, is_new=not numbers)
        self.scratch = ""

    def _refuse_to_spoil(self, start: Start | None, numbers: list[int]) -> None:
        """The first save would refuse too, but only after training up to it."""
        is_own = isinstance(start, StoredStep) and not start.elsewhere
        if numbers and not is_own and (start is None or max(numbers) > step_of(start)):
            raise MismatchError(
                f"{self._run.where} already has step {max(numbers)}, and this job does not resume from it.",
                remedy="Pass resume_from_checkpoint=True, or use another `output_dir`.",
            )

    @contextmanager
    def running(self) -> Iterator[Self]:
        handler = self._trainer.callback_handler
        first, *last = ours = [self._resumer, self.position, _Timing(self._run, self.position)]
        with self._run, tempfile.TemporaryDirectory() as self.scratch:
            handler.callbacks = [first, *handler.callbacks, *last]
            try:
                yield self
            finally:
                handler.callbacks = [each for each in handler.callbacks if each not in ours]

    @property
    def resumes_a_step(self) -> bool:
        return isinstance(self._resumer.start, StoredStep)

    def write_folder_to_resume(self) -> str | None:
        """`Trainer` reads its state from a local folder itself, to work out which batches to skip."""
        if not isinstance(start := self._resumer.start, StoredStep):
            return start.path if start else None
        state = start.trainer_state | {"best_model_checkpoint": None}  # It would not find a URL.
        Path(self.scratch, TRAINER_STATE_NAME).write_text(json.dumps(state))
        return self.scratch

    @property
    def saves_by_the_clock(self) -> bool:
        return self._run.has_interval

    def save(self) -> None:
        if self.position.was_finished:
            return
        trainer, step = self._trainer, self._trainer.state.global_step
        entries = live_entries(trainer, self.position)
        if trainer.args.save_only_model:
            entries = {name: each for name, each in entries.items() if name not in _NOT_FOR_A_MODEL_ALONE}
        metrics = self.best.consider()
        progress = {"entries": list(entries), "place": self.position.to_store(), "best": self.best.kept}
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
        if self._position.place.is_at_end_of_epoch:
            self._is_waiting, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save, self._is_waiting = control.should_save or self._is_waiting, False
