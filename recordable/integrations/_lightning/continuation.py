"""How a resumed fit goes on from its checkpoint's *place*: the point in the loops that `loops.place_of` describes.

Lightning resumes near that place, but not at it. It drops what was still due, such as a validation or a plateau
scheduler's step, and it starts the next epoch's iterator before that epoch's hooks. So the resumed fit finishes the
checkpoint's epoch here. From then on, the loops run as in an unbroken fit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from recordable.integrations._lightning import epoch_end, monitors
from recordable.integrations._lightning.loops import (
    BETWEEN_EPOCHS,
    Stage,
    is_at_max_steps,
    loaders_have_positions,
)
from recordable.logs import warn


def has_nothing_left(trainer: Any, place: dict[str, Any]) -> bool:
    """Even the last step of a fit is followed by its validation and the end of its epoch."""
    if is_at_max_steps(trainer) and place["after"] not in (Stage.BATCH, Stage.VALIDATION):
        return True
    next_epoch = place["epoch"] + (place["after"] in BETWEEN_EPOCHS)
    return bool(0 <= trainer.max_epochs <= next_epoch)


@contextmanager
def after_train_start(trainer: Any, action: Callable[[], None], *, even_at_max_steps: bool) -> Iterator[None]:
    """Call `action` after `on_train_start`, when the fit has done its one-time work, such as the sanity check."""
    fit = trainer.fit_loop

    def on_run_start() -> None:
        del fit.on_run_start
        fit.on_run_start()
        action()

    def run_without_steps() -> None:
        """Lightning's own would return before `on_run_start`."""
        fit.setup_data()
        if fit.max_batches and trainer.limit_train_batches:
            fit.reset()
            fit.on_run_start()
            fit.on_run_end()

    fit.on_run_start = on_run_start
    if even_at_max_steps and is_at_max_steps(trainer):
        fit.run = run_without_steps
    try:
        yield
    finally:
        for name in ("on_run_start", "run"):
            vars(fit).pop(name, None)


class Continuation:
    """Takes a fit that has just loaded a checkpoint to the end of that checkpoint's epoch.

    Saved after    Still due
    -----------    ---------
    BATCH          A validation, if it is time for one, and then as for VALIDATION
    VALIDATION     The plateau schedulers that count steps, and then as for STEP
    STEP           The epoch's other batches, its `on_train_epoch_end`, and then as for EPOCH_HOOKS
    STOP           `on_train_epoch_start` again, since Lightning had ended the epoch, and then as for STEP
    EPOCH_HOOKS    The plateau schedulers that count epochs
    EPOCH          Nothing

    Call `prepare` before the fit's loop runs, and `enter` and then `finish` after `on_train_start`. The generators
    are set between those two, because `enter` draws numbers that the unbroken fit had drawn before the save.
    """

    def __init__(self, trainer: Any, place: dict[str, Any], metrics: dict[str, Any], pl: Any) -> None:
        self._trainer, self._pl = trainer, pl
        self._fit, self._loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._epoch, self._stage = place["epoch"], Stage(place["after"])
        self._reloads = place["loaders_built_in"]
        self._metrics = {name: value.to(trainer.strategy.root_device) for name, value in metrics.items()}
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
            monitors.step_plateau_schedulers(self._trainer, "epoch", self._pl)
        if stage in BETWEEN_EPOCHS:
            self._count_epochs(begun=self._epoch + 1, ended=self._epoch + 1)
            loop.batch_progress.reset_on_run()
        elif self._loader_states:
            fit._combined_loader = None  # `estimated_stepping_batches` may have started it without them.
        for each in (fit, loop, loop.val_loop):
            each._restarting = stage not in BETWEEN_EPOCHS

    def enter(self) -> None:
        """Bring the loaders, the metrics and the loops to where they were at the save."""
        fit, loop = self._fit, self._loop
        self._trainer.callback_metrics.update(self._metrics)  # A sanity check clears them.
        if self._stage in BETWEEN_EPOCHS:
            # The epoch's own iterator replaces one that may have read ahead.
            fit._combined_loader_states_to_load = self._loader_states
        else:
            self._enter_the_epoch()
            self._warn_of_what_is_lost()
        self._start_validation_workers()
        fit._last_train_dl_reload_epoch, loop.val_loop._last_val_dl_reload_epoch = self._reloads
        for each in (fit, loop, loop.val_loop):
            each.on_iteration_done()

    def finish(self) -> None:
        """Do what is still due in the epoch."""
        trainer, loop, fetcher = self._trainer, self._loop, self._fit._data_fetcher
        if self._stage in BETWEEN_EPOCHS:
            return
        if self._stage == Stage.BATCH:
            loop.on_advance_end(fetcher)
        elif self._stage == Stage.VALIDATION:
            monitors.step_plateau_schedulers(trainer, "step", self._pl)
            loop._batches_that_stepped += not loop._should_accumulate()
        if loop.done:
            epoch_end.end_without_batches(trainer, self._stage, self._pl)
            return
        while not loop.done:
            try:
                loop.advance(fetcher)
                loop.on_advance_end(fetcher)
            except StopIteration:
                break
        self._fit.on_advance_end()
        monitors.warn_of_partial_averages(trainer)

    def _count_epochs(self, *, begun: int, ended: int) -> None:
        for count in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            count.ready, count.started, count.processed, count.completed = begun, begun, ended, ended

    def _skip_the_saved_step(self) -> None:
        """The next batches may still count as this step, and would save it again, halfway to the next."""
        for saver in self._trainer.checkpoint_callbacks:
            if monitors.saves_at_this_step(saver, self._trainer) and not saver.monitor:
                saver._last_global_step_saved = self._trainer.global_step

    def _enter_the_epoch(self) -> None:
        fit, loop, trainer = self._fit, self._loop, self._trainer
        fit.on_advance_start()
        for callback in trainer.callbacks:
            if isinstance(callback, self._pl.callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        loop.on_run_start(fit._data_fetcher)

    def _start_validation_workers(self) -> None:
        """A `DataLoader` with persistent workers draws their seed only in its first pass, which may be over."""
        trainer, validation = self._trainer, self._loop.val_loop
        has_validated = trainer.num_sanity_val_steps or validation.batch_progress.current.ready
        if not (trainer.enable_validation and has_validated):
            return
        if validation._combined_loader is None:
            trainer.validating = True
            validation.setup_data()
            trainer.training = True
        for loader in validation._combined_loader.flattened:
            if getattr(loader, "persistent_workers", False) and not hasattr(loader, "state_dict"):
                iter(loader)

    def _warn_of_what_is_lost(self) -> None:
        loop, trainer = self._loop, self._trainer
        if not (loop._is_training_done or loaders_have_positions(trainer)):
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
