"""Where a fit stands, and how a resumed one goes on from there. All use of Lightning's loops is here.

Lightning resumes near the place of a checkpoint, but not at it. It drops what was still due, such as a validation
or a plateau scheduler's step, and it starts the next epoch's iterator before that epoch's hooks. So a checkpoint
notes its place, and the resumed fit finishes that epoch here. From then on, the loops run as in an unbroken fit.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from recordable.logs import warn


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
_BETWEEN_EPOCHS = (Stage.EPOCH_HOOKS, Stage.EPOCH)


def has_trained(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def _is_fitting(trainer: Any) -> bool:
    return bool(trainer.state.fn == "fit" and trainer.state.status == "running")


def is_for_slurm(path: Any) -> bool:
    """Lightning saves these in a signal handler, which finds each rank anywhere."""
    return os.path.basename(str(path)).startswith("hpc_ckpt_")


def place_of(trainer: Any) -> dict[str, Any] | None:
    """None if the fit cannot go on exactly from where it is."""
    fit, stage = trainer.fit_loop, _stage_of(trainer)
    if stage is None:
        return None
    epoch = fit.epoch_progress.current.processed - (stage in _BETWEEN_EPOCHS)
    was_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    if stage in _BETWEEN_EPOCHS and was_stopped and not fit.epoch_loop._num_ready_batches_reached():
        if not _loaders_have_positions(trainer):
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


def _loaders_have_positions(trainer: Any) -> bool:
    loaders = training_loaders(trainer)
    return bool(loaders) and all(hasattr(each, "load_state_dict") for each in loaders)


def training_loaders(trainer: Any) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    return [] if loaders is None else list(loaders.flattened)


def metrics_of(trainer: Any, *, may_reduce: bool) -> dict[str, Any]:
    """What schedulers and callbacks may monitor. Bringing that up to date can take all ranks."""
    if not may_reduce:
        return dict(trainer._logger_connector._callback_metrics)
    metrics, loop = dict(trainer.callback_metrics), trainer.fit_loop.epoch_loop
    if _stage_of(trainer) in (Stage.BATCH, Stage.VALIDATION) and loop._num_ready_batches_reached():
        metrics |= loop._results.metrics(on_step=False)[
            "callback"
        ]  # The resumed epoch has no batch to average.
    return metrics


def modules_paused_for_validation(trainer: Any) -> list[str]:
    """The names of those that Lightning will put back in training mode."""
    if not (_is_fitting(trainer) and trainer.validating):
        return []
    return [name for name, mode in trainer.fit_loop.epoch_loop.val_loop._module_mode.mode.items() if mode]


def has_nothing_left(trainer: Any, place: dict[str, Any]) -> bool:
    next_epoch = place["epoch"] + (place["after"] in _BETWEEN_EPOCHS)
    return bool(0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= next_epoch)


@contextmanager
def after_train_start(trainer: Any, action: Callable[[], None]) -> Iterator[None]:
    """By then a fit has done all that an unbroken one does only once, such as its sanity check."""
    fit = trainer.fit_loop

    def on_run_start() -> None:
        del fit.on_run_start
        fit.on_run_start()
        action()

    fit.on_run_start = on_run_start
    try:
        yield
    finally:
        vars(fit).pop("on_run_start", None)


class Continuation:
    """Takes a fit that has just loaded a checkpoint to the end of that checkpoint's epoch."""

    def __init__(self, trainer: Any, place: dict[str, Any], metrics: dict[str, Any], pl: Any) -> None:
        self._trainer, self._metrics, self._pl = trainer, metrics, pl
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._epoch, self._stage = place["epoch"], Stage(place["after"])
        self._reloads = place["loaders_built_in"]
        self._loader_states = self._fit._combined_loader_states_to_load

    def prepare(self) -> None:
        """Before Lightning looks at its counters: do what takes no data, and leave it nothing to correct."""
        fit, loop, stage = self._fit, self._loop, self._stage
        self._count_epochs(begun=self._epoch + (stage != Stage.STOP), ended=self._epoch)
        if stage == Stage.BATCH:
            loop.batch_progress.increment_completed()
            self._skip_the_saved_step()
        elif stage == Stage.EPOCH_HOOKS:
            self._trainer.callback_metrics.update(self._metrics)
            self._step_plateau_schedulers("epoch")
        if stage in _BETWEEN_EPOCHS:
            self._count_epochs(begun=self._epoch + 1, ended=self._epoch + 1)
            loop.batch_progress.reset_on_run()
        elif self._loader_states:
            fit._combined_loader = None  # `estimated_stepping_batches` may have started it without them.
        for each in (fit, loop, loop.val_loop):
            each._restarting = stage not in _BETWEEN_EPOCHS

    def run(self, set_generators: Callable[[], None]) -> None:
        fit, loop = self._fit, self._loop
        self._trainer.callback_metrics.update(self._metrics)  # A sanity check clears them.
        if self._stage in _BETWEEN_EPOCHS:
            # The epoch's own iterator replaces one that may have read ahead.
            fit._combined_loader_states_to_load = self._loader_states
        else:
            self._enter_the_epoch()
            self._warn_of_what_is_lost()
        fit._last_train_dl_reload_epoch, loop.val_loop._last_val_dl_reload_epoch = self._reloads
        for each in (fit, loop, loop.val_loop):
            each.on_iteration_done()
        set_generators()
        if self._stage not in _BETWEEN_EPOCHS:
            self._finish_the_epoch()

    def _count_epochs(self, *, begun: int, ended: int) -> None:
        for count in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            count.ready, count.started, count.processed, count.completed = begun, begun, ended, ended

    def _skip_the_saved_step(self) -> None:
        """The next batches may still count as this step, and would save it again, halfway to the next."""
        for saver in self._trainer.checkpoint_callbacks:
            every = getattr(saver, "_every_n_train_steps", 0)
            if every and self._trainer.global_step % every == 0 and not saver.monitor:
                saver._last_global_step_saved = self._trainer.global_step

    def _step_plateau_schedulers(self, interval: str) -> None:
        try:
            self._loop.update_lr_schedulers(interval, update_plateau_schedulers=True)
        except self._pl.utilities.exceptions.MisconfigurationException:
            warn(
                "The checkpoint was saved before the metric of a ReduceLROnPlateau was logged, so that "
                "scheduler misses one step. Save with ModelCheckpoint, which runs after the other hooks."
            )

    def _enter_the_epoch(self) -> None:
        fit, loop, trainer = self._fit, self._loop, self._trainer
        fit.on_advance_start()
        for callback in trainer.callbacks:
            if isinstance(callback, self._pl.callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        loop.on_run_start(fit._data_fetcher)

    def _warn_of_what_is_lost(self) -> None:
        loop, trainer = self._loop, self._trainer
        if not (loop._num_ready_batches_reached() or _loaders_have_positions(trainer)):
            warn(
                "The fit resumes within an epoch, but its dataloader has no position, so some samples repeat and "
                "others are missed. Use recordable.ResumableLoader, or resume from the end of an epoch."
            )
        if loop._should_accumulate():
            warn(
                "The checkpoint was saved while gradients were being accumulated, and they are not in it. The "
                "next optimizer step lacks those batches. To resume exactly, save with every_n_train_steps."
            )
        hook = type(trainer.lightning_module).on_train_batch_end
        if self._stage == Stage.BATCH and hook is not self._pl.LightningModule.on_train_batch_end:
            warn(
                "Callbacks save before the module's on_train_batch_end, so that hook misses one batch. If it "
                "changes what is trained or saved, move its work to a Callback, which runs before ModelCheckpoint."
            )

    def _finish_the_epoch(self) -> None:
        loop, fetcher = self._loop, self._fit._data_fetcher
        if self._stage == Stage.BATCH:
            loop.on_advance_end(fetcher)
        elif self._stage == Stage.VALIDATION:
            self._step_plateau_schedulers("step")
            loop._batches_that_stepped += not loop._should_accumulate()
        if loop.done:
            self._end_an_epoch_without_batches()
            return
        while not loop.done:
            try:
                loop.advance(fetcher)
                loop.on_advance_end(fetcher)
            except StopIteration:
                break
        self._fit.on_advance_end()

    def _end_an_epoch_without_batches(self) -> None:
        """Many a hook averages what the epoch's steps have collected. Lightning would not have called it."""
        try:
            self._fit.on_advance_end()
        except OSError:
            raise
        except Exception as error:
            warn(
                f"on_train_epoch_end raised {error!r} in an epoch whose batches all came before the resume. "
                "The rest of that epoch's hooks are skipped, so this fit may differ from an unbroken one."
            )
            self._trainer._logger_connector.on_epoch_end()
            self._step_plateau_schedulers("epoch")
            self._count_epochs(begun=self._epoch + 1, ended=self._epoch + 1)
