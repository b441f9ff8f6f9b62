"""Restore a trainer's step. That has to wait until it has built its optimizer, its scheduler and its loader."""

from __future__ import annotations

from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback

from recordable.data.rng import RngState
from recordable.integrations.transformers.training.best import Best
from recordable.integrations.transformers.training.contents import live_entries, restore_callbacks
from recordable.integrations.transformers.training.position import Position
from recordable.integrations.transformers.training.start import BOOKS, Start, StoredStep, step_of
from recordable.integrations.transformers.training.steps import TrainerRun
from recordable.logs import warn


class FellBack(Exception):
    """The step proved damaged, and an earlier one is restored. The loop has to begin again from there."""


class Resumer(TrainerCallback):
    """It is the first callback, so that the others find everything restored."""

    def __init__(
        self,
        trainer: Any,
        run: TrainerRun,
        position: Position,
        best: Best,
        start: Start | None,
        *,
        is_new: bool,
    ) -> None:
        self._trainer, self._run, self._position, self._best = trainer, run, position, best
        self.start, self._is_new = start, is_new
        self._restored: dict[str, Any] | None = None
        self._rng: dict[str, Any] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:  # type: ignore[override]
        self._position.begin(train_dataloader)
        if self.start is None:
            if self._is_new:  # So that the steps note the settings, and the run takes its mirror over.
                self._run.resume(self._entries() | dict.fromkeys(BOOKS))
            return
        if isinstance(self.start, StoredStep):
            self._restore(self.start)
        self._best.resume(self.start.best)
        callbacks = self._trainer.callback_handler.callbacks
        restore_callbacks(callbacks, state.stateful_callbacks)
        if state.global_step >= state.max_steps or any(map(_has_run_out_of_patience, callbacks)):
            self._position.finish()
        elif isinstance(self.start, StoredStep):
            self._go_on(self.start)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Other callbacks, and `eval_on_start`, may have drawn random numbers since the step was restored."""
        if self._rng:
            RngState().load_state_dict(self._rng)
            self._rng = None

    def _entries(self) -> dict[str, Any]:
        return live_entries(self._trainer, self._position)

    def _restore(self, start: StoredStep) -> None:
        if self._restored is None:
            self._read(start)
        elif "loader" in self._restored:  # The trainer has built another since.
            self._position.loader.load_state_dict(self._restored["loader"].state_dict())

    def _read(self, start: StoredStep) -> None:
        run, stored = self._run, start.books["progress"]["entries"]
        self._restored = {name: each for name, each in self._entries().items() if name in stored}
        state = self._restored | dict.fromkeys(BOOKS)
        if start.elsewhere:
            run.restore_from(start.elsewhere, state, only=list(state))
        else:
            run.resume(state, start.which, only=list(state))
        self._rng = RngState().state_dict()
        if step_of(taken := StoredStep({name: state[name] for name in BOOKS})) != step_of(start):
            self.start = taken
            raise FellBack

    def _go_on(self, start: StoredStep) -> None:
        progress = start.books["progress"]
        RngState().load_state_dict(self._rng or {})
        self._position.resume(progress["place"], has_loader="loader" in progress["entries"])
        if "optimizer" not in progress["entries"]:
            warn(
                f"Step {step_of(start)} was saved with `save_only_model`, so the optimizer and the learning rate "
                "schedule start afresh."
            )
        _warn_if_amid_generations(self._trainer.args, step_of(start))


def _has_run_out_of_patience(callback: object) -> bool:
    """Other callbacks that stopped the job do not count, since their reason may have been a time limit."""
    return isinstance(callback, EarlyStoppingCallback) and (
        callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
    )


def _warn_if_amid_generations(args: Any, step: int) -> None:
    """TRL's online trainers train on one batch of completions for several steps, and do not store it."""
    period = (getattr(args, "steps_per_generation", None) or 1) * getattr(args, "num_iterations", 1)
    if step * args.gradient_accumulation_steps % period:
        warn(
            f"Step {step} is in the middle of a batch of completions, which are generated anew, so this resume is "
            "not bit-exact. To avoid that, save when a batch is used up."
        )
