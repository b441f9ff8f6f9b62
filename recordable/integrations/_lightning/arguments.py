"""The arguments that build a trainer like a given one, here or on another machine."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

from recordable.integrations._lightning import logs, private
from recordable.logs import warn

_ATTRIBUTES = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "default_root_dir",
    "enable_autolog_hparams",
    "fast_dev_run",
    "gradient_clip_algorithm",
    "gradient_clip_val",
    "limit_predict_batches",
    "limit_test_batches",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "max_epochs",
    "max_steps",
    "min_epochs",
    "min_steps",
    "num_nodes",
    "num_sanity_val_steps",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
)
_SINCE_2_6 = {"enable_autolog_hparams"}
_MACHINE = {"default_root_dir", "accelerator", "devices", "num_nodes"}
_FILLED_IN_BY_FIT = {"min_epochs", "max_epochs"}
_NEVER_STORED = {"model_registry", "profiler"}
"""Arguments that reach a service or a file."""


def plain_arguments(trainer: Any, pl: Any) -> dict[str, Any]:
    registry = pl.accelerators.AcceleratorRegistry
    kinds = (
        name for name, entry in registry.items() if isinstance(trainer.accelerator, entry["accelerator"])
    )
    arguments = {name: getattr(trainer, name) for name in _ATTRIBUTES if name not in _unknown_to(pl)}
    arguments |= private.derived_arguments(trainer)
    for callback in trainer.callbacks:
        arguments |= private.arguments_before(callback, trainer, pl)
    return arguments | {"accelerator": next(kinds, "auto"), "devices": trainer.num_devices}


def settings(trainer: Any, pl: Any) -> dict[str, Any]:
    """The arguments that say how it trains, and not where. `restore` keeps them, and reports those that differ."""
    return {
        name: value
        for name, value in plain_arguments(trainer, pl).items()
        if name not in _MACHINE and not (value is None and name in _FILLED_IN_BY_FIT)
    }


def for_this_machine(arguments: dict[str, Any], pl: Any) -> dict[str, Any]:
    if refused := _NEVER_STORED & arguments.keys():
        raise ValueError(f"a stored trainer may not have the argument {refused.pop()}")
    root, kind, count = (arguments[name] for name in ("default_root_dir", "accelerator", "devices"))
    changes: dict[str, Any] = {
        "default_root_dir": root if "://" in root or os.path.isdir(root) else os.getcwd()
    }
    if kind not in ("auto", "cpu"):
        accelerator = pl.accelerators.AcceleratorRegistry[kind]["accelerator"]
        if not accelerator.is_available() or accelerator.auto_device_count() < count:
            warn(
                f"The Trainer ran on {count} {kind} device(s), which this machine lacks. It uses one device."
            )
            changes |= {"accelerator": "auto", "devices": 1, "num_nodes": 1, "strategy": "auto"}
    return {name: value for name, value in (arguments | changes).items() if name not in _unknown_to(pl)}


def _unknown_to(pl: Any) -> set[str]:
    return _SINCE_2_6 - inspect.signature(pl.Trainer).parameters.keys()


def part_arguments(callbacks: list[Any], loggers: list[Any], pl: Any) -> dict[str, Any]:
    """The stored callbacks include the default ones, so none is to be added."""

    def has(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    return {
        "callbacks": callbacks,
        "logger": loggers or False,
        "enable_checkpointing": has(pl.callbacks.Checkpoint),
        "enable_progress_bar": has(pl.callbacks.ProgressBar),
        "enable_model_summary": has(pl.callbacks.ModelSummary),
    }


def move_folders(trainer: Any, checkpoint: dict[str, Any] | None, old_root: str, pl: Any) -> None:
    """Point what wrote below the stored root folder at the same places below the trainer's."""

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {moved(key): each for key, each in value.items()}
        has_moved = old_root != trainer.default_root_dir
        if has_moved and isinstance(value, str) and Path(value).is_relative_to(old_root):
            return str(trainer.default_root_dir / Path(value).relative_to(old_root))
        return value

    for logger in filter(logs.kind_of, trainer.loggers):
        private.point_logger_at(logger, moved(logger.save_dir))
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.ModelCheckpoint):
            state = {name: moved(value) for name, value in callback.state_dict().items()}
            callback.dirpath = state["dirpath"]
            callback.load_state_dict(state)
            if checkpoint:
                checkpoint["callbacks"][callback.state_key] = state
