"""Every use of Lightning's private interface, besides `patches.py` and the connector in `resume.py`.

The private names that an exact resume needs are in `loops.py`, `continuation.py`, `epoch_end.py` and `monitors.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

_COMPILED_METHODS = ("forward", "training_step", "validation_step", "test_step", "predict_step")
_MODULE_LINKS = (
    "_trainer",
    "_fabric",
    "_compiler_ctx",
    "_current_fx_name",
    "_metric_attributes",
    "_device_mesh",
)
_PART_LINKS = ("_fs", "_experiment", "_trainer", "_metric_component", "_last_time_checked")
_FOLDER_NAMES = ("_root_dir", "_save_dir")


def detached_module(state: dict[str, Any]) -> dict[str, Any]:
    """A `LightningModule`'s state as it would be had no trainer or compiler seen it."""
    compiled = _COMPILED_METHODS if state.get("_compiler_ctx") else ()
    kept = {name: value for name, value in state.items() if name not in compiled}
    return kept | {name: None for name in _MODULE_LINKS if name in state} | {"_fabric_optimizers": []}


def detached_part(part: object, state: dict[str, Any], pl: Any) -> dict[str, Any]:
    """The same for a callback, a logger or a data module."""
    kept = {name: value for name, value in state.items() if name not in ("log", "log_dict")}
    if isinstance(part, pl.callbacks.Timer):  # Its readings are of this machine's clock.
        unread = {name: dict.fromkeys(state[name]) for name in ("_start_time", "_end_time")}
        kept |= unread | {"_offset": part.time_elapsed()}
    if isinstance(part, pl.callbacks.StochasticWeightAveraging):  # The next fit has a new optimizer.
        kept |= {"_initialized": False, "_swa_scheduler": None, "n_averaged": None}
    if isinstance(part, pl.LightningDataModule):
        kept["trainer"] = None
    is_stock = isinstance(part, pl.loggers.Logger | pl.callbacks.ModelCheckpoint | pl.callbacks.ProgressBar)
    return kept | {name: None for name in _PART_LINKS if name in state and (is_stock or name == "_trainer")}


def set_file_system(part: object, file_system: object) -> None:
    if vars(part).get("_fs", ...) is None:
        vars(part)["_fs"] = file_system


def has_started(logger: Any) -> bool:
    """Asking a logger for its folder makes it choose a version, unless it has one."""
    return logger._version is not None


def open_writer(logger: Any) -> Any:
    return logger._experiment


def point_logger_at(logger: Any, folder: str) -> None:
    """A numbered version starts anew, since Lightning would erase the logs in an existing one."""
    vars(logger).update({name: folder for name in _FOLDER_NAMES if name in vars(logger)})
    if isinstance(logger._version, int):
        logger._version = None


def connector_of(trainer: Any) -> Any:
    return trainer._checkpoint_connector


def set_connector(trainer: Any, connector: object) -> None:
    trainer._checkpoint_connector = connector


def loaded_checkpoint(connector: Any) -> Any:
    return connector._loaded_checkpoint


def saves_shards(strategy: Any) -> bool:
    return bool(strategy._save_distributed_checkpoint)


def layers_of(io: Any) -> list[Any]:
    """A `CheckpointIO`, and those that it wraps."""
    inner = getattr(io, "_checkpoint_io", None)
    return [io] if inner is None else [io, *layers_of(inner)]


def after_saves(background: Any, action: Callable[[], None]) -> None:
    """Act when an `AsyncCheckpointIO`, if any, has written what it was given, unless one of those saves fails."""

    def in_turn() -> None:
        try:
            if background._error is None:
                action()
        except Exception as error:
            background._error = error  # It raises this at its next save, or at the end of the fit.

    if background is None or background._executor is None:
        action()
    else:
        background._executor.submit(in_turn)


def wait_for_saves(background: Any) -> None:
    if background is not None and background._executor is not None:
        background._executor.submit(lambda: None).result()
        if background._error is not None:
            raise background._error


def chosen_strategy(trainer: Any) -> Any:
    """A name, or the object that was passed or that Lightning made for a single device."""
    return trainer._accelerator_connector._strategy_flag


def chosen_precision_plugin(trainer: Any) -> Any:
    return trainer._accelerator_connector._precision_plugin_flag


def arguments_before(callback: Any, trainer: Any, pl: Any) -> dict[str, Any]:
    """The trainer's arguments that a callback has overwritten, and will overwrite again."""
    if isinstance(callback, pl.callbacks.GradientAccumulationScheduler):
        return {"accumulate_grad_batches": 1}
    is_fitting = trainer.state.fn == "fit" and not trainer.state.finished
    if isinstance(callback, pl.callbacks.StochasticWeightAveraging) and is_fitting:
        return {"max_epochs": getattr(callback, "_max_epochs", trainer.max_epochs)}
    return {}


def derived_arguments(trainer: Any) -> dict[str, Any]:
    """The arguments of `Trainer` that it does not keep under their own names."""
    connector, seconds = trainer._accelerator_connector, getattr(trainer, "_val_check_time_interval", None)
    return {
        "precision": None if chosen_precision_plugin(trainer) else connector._precision_flag,
        "sync_batchnorm": connector._layer_sync is not None,
        "use_distributed_sampler": connector.use_distributed_sampler,
        "detect_anomaly": trainer._detect_anomaly,
        "inference_mode": trainer.validate_loop.inference_mode,
        "val_check_interval": trainer.val_check_interval if seconds is None else timedelta(seconds=seconds),
    }
