"""Where a fit stands at the moment of a save, as read from Lightning's loops."""

from __future__ import annotations

import os
import sys
import traceback
from enum import StrEnum
from typing import Any


class Stage(StrEnum):
    """The last thing that a fit had done. The values are stored."""

    BATCH = "batch"
    VALIDATION = "validation"
    STEP = "step"
    """A batch and all that follows it, as when SIGTERM ends a fit."""
    STOP = "stop"
    """The same, and then Lightning has ended the epoch before its data did, as for `max_steps`."""
    EPOCH_HOOKS = "epoch hooks"
    EPOCH = "epoch"


_IN_HOOK = {
    "on_train_batch_end": Stage.BATCH,
    "on_validation_epoch_end": Stage.VALIDATION,
    "on_validation_end": Stage.VALIDATION,
    "on_train_epoch_end": Stage.EPOCH_HOOKS,
    "on_train_end": Stage.EPOCH,
    "on_fit_end": Stage.EPOCH,
    "teardown": Stage.EPOCH,
}
BETWEEN_EPOCHS = (Stage.EPOCH_HOOKS, Stage.EPOCH)


def has_trained(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def is_at_max_steps(trainer: Any) -> bool:
    return bool(0 <= trainer.max_steps <= trainer.global_step)


def _is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit" and trainer.state.status == "running")


def is_for_slurm(path: Any) -> bool:
    """Lightning saves these in a signal handler, which finds each rank anywhere."""
    return os.path.basename(str(path)).startswith("hpc_ckpt_")


def place_of(trainer: Any) -> dict[str, Any] | None:
    """Return the epoch and the `Stage` that the fit has reached, or None if it cannot resume exactly from there."""
    fit, stage = trainer.fit_loop, _stage_of(trainer)
    if stage is None:
        return None
    epoch = fit.epoch_progress.current.processed - (stage in BETWEEN_EPOCHS)
    was_stopped = trainer.should_stop or is_at_max_steps(trainer)
    if stage in BETWEEN_EPOCHS and was_stopped and not fit.epoch_loop._num_ready_batches_reached():
        if not loaders_have_positions(trainer):
            return None
        stage = Stage.STOP
    reloads = [fit._last_train_dl_reload_epoch, fit.epoch_loop.val_loop._last_val_dl_reload_epoch]
    return {"epoch": epoch, "after": stage.value, "loaders_built_in": reloads}


def _stage_of(trainer: Any) -> Stage | None:
    epochs = trainer.fit_loop.epoch_progress.current
    is_in_an_epoch = epochs.ready > epochs.processed
    if trainer.interrupted:
        if not (trainer.received_sigterm and isinstance(sys.exception(), SystemExit) and trainer.training):
            return None
        return Stage.STEP if is_in_an_epoch else Stage.EPOCH
    if not _is_fitting(trainer):
        return None if is_in_an_epoch else Stage.EPOCH
    return None if trainer.sanity_checking else _IN_HOOK.get(trainer.lightning_module._current_fx_name)


def loaders_have_positions(trainer: Any) -> bool:
    loaders = training_loaders(trainer)
    return bool(loaders) and all(hasattr(each, "load_state_dict") for each in loaders)


def training_loaders(trainer: Any) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    return [] if loaders is None else list(loaders.flattened)


def metrics_of(trainer: Any, *, may_reduce: bool) -> dict[str, Any]:
    """What schedulers and callbacks may monitor. Without `may_reduce`, no other rank is needed to update it."""
    if not may_reduce:
        return dict(trainer._logger_connector._callback_metrics)
    metrics, loop, stage = dict(trainer.callback_metrics), trainer.fit_loop.epoch_loop, _stage_of(trainer)
    if stage in (Stage.BATCH, Stage.VALIDATION) and loop._is_training_done:
        # The resumed epoch has no batch to average.
        metrics |= loop._results.metrics(on_step=False)["callback"]
    elif stage == Stage.EPOCH_HOOKS and not _is_model_checkpoint_saving():
        # A hook that has yet to log still shows its value of the epoch before.
        for each in loop._results.values():
            if each.has_reset and each.meta.fx == "on_train_epoch_end":
                metrics.pop(each.meta.name, None)
    return metrics


def _is_model_checkpoint_saving() -> bool:
    """It follows the module's hooks, whereas another callback comes before them."""
    return any(frame.f_code.co_name == "_save_checkpoint" for frame, _ in traceback.walk_stack(None))


def modules_paused_for_validation(trainer: Any) -> list[str]:
    """The names of those that Lightning will put back in training mode."""
    if not (_is_fitting(trainer) and trainer.validating):
        return []
    return [name for name, mode in trainer.fit_loop.epoch_loop.val_loop._module_mode.mode.items() if mode]
