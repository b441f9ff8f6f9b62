"""The end of an epoch whose batches all came before the resume.

Many an `on_train_epoch_end` averages what the epoch's steps have collected, and would now average nothing. Others
step a scheduler or unfreeze a layer. There is no telling them apart, so the program's own hooks are called exactly
where Lightning would call them, and nothing may act on a value that they log or would have logged.
"""

from __future__ import annotations

from typing import Any

from recordable.integrations._lightning import monitors
from recordable.integrations._lightning.loops import Stage, is_at_max_steps
from recordable.logs import warn


def end_without_batches(trainer: Any, saved_after: Stage, pl: Any) -> None:
    """Stands in for `_FitLoop.on_advance_end`, if the program has hooks of its own."""
    fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    kinds = pl.callbacks.EarlyStopping | pl.callbacks.Checkpoint
    watchers = [each for each in trainer.callbacks if isinstance(each, kinds)]
    others = [each for each in (*trainer.callbacks, trainer.lightning_module) if not isinstance(each, kinds)]
    lightnings = [each for each in others if _has_lightnings_hook(each, pl)]
    if len(lightnings) == len(others):
        fit.on_advance_end()
        return

    trainer._logger_connector.epoch_end_reached()
    fit.epoch_progress.increment_processed()
    if saved_after == Stage.VALIDATION and not is_at_max_steps(trainer):
        _warn("finds nothing that the steps had collected, and what it logs is dropped")
        unknown = _call_and_drop_logs(others, trainer)
    else:
        _warn("is not called for it")
        _call(lightnings, trainer)
        unknown = monitors.monitored(trainer) - {each.meta.name for each in loop.val_loop._results.values()}

    # Their values of the epoch before must not pass for this one's, not even in a checkpoint that is saved now.
    metrics = trainer.callback_metrics
    outdated = {name: metrics.pop(name) for name in unknown if name in metrics}
    _call([each for each in watchers if getattr(each, "monitor", None) not in unknown], trainer)
    if loop._num_ready_batches_reached():
        monitors.step_plateau_schedulers(trainer, "epoch", pl)
    metrics.update(outdated)
    trainer._logger_connector.reset_results()
    fit.epoch_progress.increment_completed()


def _has_lightnings_hook(part: Any, pl: Any) -> bool:
    return bool(getattr(part.on_train_epoch_end, "__module__", "").startswith(f"{pl.__name__}."))


def _warn(fate_of_the_hook: str) -> None:
    warn(
        f"The checkpoint's epoch has no batches left, so your on_train_epoch_end {fate_of_the_hook}. Any "
        "ModelCheckpoint, EarlyStopping or scheduler whose metric may come from that hook skips the epoch. To "
        "resume exactly, use a checkpoint that was saved with save_on_train_epoch_end=True."
    )


def _call(parts: list[Any], trainer: Any) -> None:
    module = trainer.lightning_module
    module._current_fx_name = "on_train_epoch_end"
    for part in parts:
        part.on_train_epoch_end(*(() if part is module else (trainer, module)))
    module._current_fx_name = None


def _call_and_drop_logs(parts: list[Any], trainer: Any) -> set[str]:
    """Return the names that the hooks logged, or wrote into `callback_metrics`."""
    metrics, results = trainer.callback_metrics, trainer.fit_loop.epoch_loop._results
    before = dict(metrics)
    _call(parts, trainer)
    logged = {each.meta.name for _, each in results.valid_items()}
    written = {name for name, value in metrics.items() if value is not before.get(name)}
    results.reset()
    metrics.clear()
    metrics.update(before)
    return logged | written
