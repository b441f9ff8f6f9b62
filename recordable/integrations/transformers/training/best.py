"""The metrics of a step, and the best of the steps that were saved.

`Trainer` knows the best evaluation, but that may have been at a step with no save.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from recordable.check import hooks
from recordable.integrations.transformers.training.start import is_stock_folder
from recordable.integrations.transformers.training.steps import TrainerRun

_TIMINGS = ("_runtime", "_per_second", "_time")


class Best:
    def __init__(self, trainer: Any, run: TrainerRun) -> None:
        self._trainer, self._run = trainer, run
        self._evaluated: tuple[int, Mapping[str, Any]] = -1, {}
        self.kept: dict[str, Any] | None = None
        """Its metric's value and its path."""

    def note_evaluation(self, metrics: Mapping[str, Any]) -> None:
        self._evaluated = self._trainer.state.global_step, metrics

    def consider(self) -> dict[str, Any]:
        """Return the metrics of the step that is about to be saved, and note it if it is the best."""
        metrics, run, state = self._metrics(), self._run, self._trainer.state
        value, sign = metrics.get(run.metric or "", math.nan), 1 if run.mode == "min" else -1
        if sign * value < (sign * self.kept["value"] if self.kept else math.inf):
            self.take({"value": value, "path": run.path(state.global_step)})
        return metrics

    def take(self, kept: dict[str, Any] | None) -> None:
        self.kept = kept
        self._trainer.state.best_model_checkpoint = kept and kept["path"]

    def restore_model(self) -> bool:
        """Return False if the best is in a stock trainer's folder, which `Trainer` has to read."""
        state, run = self._trainer.state, self._run
        if is_stock_folder(state.best_model_checkpoint):
            return False
        path = run.collective.on_rank0(self._path)
        self.take(self.kept and self.kept | {"path": path})
        run.restore_from(path, self._trainer.model, at="model")
        return True

    def _path(self) -> str:
        """On a new machine it may be in the mirror alone. Before this run began, it was in another."""
        path: str = self._trainer.state.best_model_checkpoint
        names = {self._run.locate(self._run.path(number)).name for number in self._run.steps()}
        return self._run.path("best") if self._run.locate(path).name in names else path

    def _metrics(self) -> dict[str, Any]:
        state, (step, evaluated) = self._trainer.state, self._evaluated
        found = {
            name: float(value)
            for name, value in (evaluated if step == state.global_step else {}).items()
            if isinstance(value, numbers.Real) and name != "epoch"
            if name == self._run.metric or not name.endswith(_TIMINGS)
        }
        # The first loss that a resumed trainer logs is the mean of fewer steps, which a check would find.
        rows = (row for row in state.log_history if row["step"] == state.global_step and not hooks.IS_CHECKED)
        return {name: value for row in rows for name, value in row.items() if name == "loss"} | found
