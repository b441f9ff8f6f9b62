"""The metrics of a step, and the best of the steps that were saved.

`Trainer` knows the best evaluation, but that may have been at a step with no save.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from recordable.check import hooks
from recordable.errors import CorruptError, problem_of
from recordable.integrations.transformers.training.start import is_stock_folder
from recordable.integrations.transformers.training.steps import TrainerRun
from recordable.logs import warn

_TIMINGS = ("_runtime", "_per_second", "_time")


class Best:
    def __init__(self, trainer: Any, run: TrainerRun) -> None:
        self._trainer, self._run = trainer, run
        self._evaluated: tuple[int, Mapping[str, Any]] = -1, {}
        self.kept: dict[str, Any] | None = None
        """The metric's value and the path of the best step so far."""

    def note_evaluation(self, metrics: Mapping[str, Any]) -> None:
        self._evaluated = self._trainer.state.global_step, metrics

    def consider(self) -> dict[str, Any]:
        """Return the metrics of the step that is about to be saved, and note it if it is the best."""
        metrics, run = self._metrics(), self._run
        step = {
            "value": metrics.get(run.metric or "", math.nan),
            "path": run.path(self._trainer.state.global_step),
        }
        if self._is_better(step, self.kept):
            self._take(step)
        return metrics

    def resume(self, noted: dict[str, Any] | None) -> None:
        """`noted` was the best when the step was saved. It may have been pruned or moved since."""
        own = next(iter(self._run.collective.on_rank0(self._run.best_copies)), None)
        if noted is None or not self._is_better(noted, own):
            self._take(own)
        elif self._run.collective.on_rank0(self._exists, noted["path"]):
            self._take(noted)
        else:
            warn(
                f"The best checkpoint so far, {noted['path']}, is gone. The best remaining one is used instead."
            )
            self._take(own)

    def restore_model(self) -> bool:
        """Return False if the best is in a stock trainer's folder, which `Trainer` has to read."""
        if self.kept is None or is_stock_folder(self.kept["path"]):
            return False
        own = self._run.collective.on_rank0(self._run.best_copies)
        self._restore_any(own if own and not self._is_better(self.kept, own[0]) else [self.kept])
        return True

    def _restore_any(self, copies: list[dict[str, Any]]) -> None:
        nearest, *others = copies
        try:
            self._run.restore_from(nearest["path"], self._trainer.model, at="model")
            self._take(nearest)
        except CorruptError as error:
            if not others:
                raise
            self._restore_any(others)
            warn(f"Took the best model from the mirror, because {problem_of(error)}")

    def _is_better(self, one: dict[str, Any], other: dict[str, Any] | None) -> bool:
        sign = 1 if self._run.mode == "min" else -1
        return bool(sign * one["value"] < (sign * other["value"] if other else math.inf))

    def _exists(self, path: str) -> bool:
        return bool(self._run.locate(path).list())

    def _take(self, kept: dict[str, Any] | None) -> None:
        self.kept = kept
        self._trainer.state.best_model_checkpoint = kept and kept["path"]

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
