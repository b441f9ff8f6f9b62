"""What a resume means for all that monitors a metric: `ModelCheckpoint`, `EarlyStopping` and plateau schedulers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from recordable.integrations._lightning.loops import Stage
from recordable.logs import listed, warn


def monitored(trainer: Any) -> set[str]:
    """The names of their metrics. `ModelCheckpoint` has its counters without anyone logging them."""
    watchers = *trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks, *trainer.lr_scheduler_configs
    return {each.monitor for each in watchers if getattr(each, "monitor", None)} - {"epoch", "step"}


def step_plateau_schedulers(trainer: Any, interval: str, pl: Any) -> None:
    try:
        trainer.fit_loop.epoch_loop.update_lr_schedulers(interval, update_plateau_schedulers=True)
    except pl.utilities.exceptions.MisconfigurationException:
        warn(
            "The checkpoint was saved before the metric of a ReduceLROnPlateau was logged, so that scheduler "
            "misses one step. Save with ModelCheckpoint at the end of an epoch, which follows the other hooks."
        )


def warn_of_partial_averages(trainer: Any) -> None:
    """At the end of an epoch that the fit resumed within."""
    averaged = [each.meta for each in trainer.fit_loop.epoch_loop._results.values() if each.meta.on_epoch]
    names = {name for each in averaged for name in (each.name, each.forked_name(on_step=False))}
    if partial := names & monitored(trainer):
        warn(
            f"In this epoch, {_quoted(partial)} may cover only the batches after the resume. The checkpoints, "
            "early stopping or schedulers that monitor it may have acted differently for that."
        )


def saves_at_this_step(saver: Any, trainer: Any) -> bool:
    every = getattr(saver, "_every_n_train_steps", 0)
    return bool(every and trainer.global_step % every == 0)


def unranked(trainer: Any, place: dict[str, Any], metrics: dict[str, Any]) -> list[str]:
    """The metrics for which a `ModelCheckpoint` is about to keep these weights, once the current save is over."""
    savers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]
    due = [each for each in savers if each.monitor in metrics and _is_due(each, trainer, place)]
    return [each.monitor for each in due if _is_new_among_the_best(each, metrics[each.monitor])]


def _is_due(saver: Any, trainer: Any, place: dict[str, Any]) -> bool:
    if place["after"] == Stage.BATCH:
        return saves_at_this_step(saver, trainer)
    event = Stage.EPOCH_HOOKS if saver._should_save_on_train_epoch_end(trainer) else Stage.VALIDATION
    every = saver._every_n_epochs
    return bool(place["after"] == event and every and (place["epoch"] + 1) % every == 0)


def _is_new_among_the_best(saver: Any, metric: Tensor) -> bool:
    """Its own `check_monitor_top_k` would wait for all ranks."""
    score, kept = float(metric), [float(each) for each in saver.best_k_models.values()]
    has_room = saver.save_top_k == -1 or len(kept) < saver.save_top_k
    beats_one = any(score < each if saver.mode == "min" else score > each for each in kept)
    return math.isfinite(score) and score not in kept and (has_room or beats_one)


def warn_of_unranked(names: list[str]) -> None:
    if names:
        warn(
            f"The ModelCheckpoint that monitors {_quoted(names)} had not yet ranked these weights when they were "
            "saved. It would have kept them, so its best_model_path may now be wrong. List it before the callback "
            "that saved this checkpoint, or resume from the one that it saved itself."
        )


def has_stopped_early(trainer: Any) -> bool:
    """`should_stop` is not in Lightning's checkpoint, and `max_time` sets it too."""
    return bool(trainer.should_stop) and any(
        each.stopped_epoch
        or each.wait_count >= max(each.patience, 1)
        or getattr(each, "stopping_reason_message", None)  # Before Lightning 2.6, epoch 0 leaves no trace.
        for each in trainer.early_stopping_callbacks
    )


def warn_if_it_trains_on(trainer: Any) -> None:
    """Stopping it instead would silently cancel a second phase of training, which Lightning allows."""
    if trainer.early_stopping_callbacks and not trainer.should_stop:
        warn(
            "EarlyStopping had stopped the fit that saved this checkpoint, and this one trains on, as Lightning "
            "does. To keep it stopped, set trainer.should_stop in on_train_start."
        )


def _quoted(names: Iterable[str]) -> str:
    return listed(sorted(map(repr, names)))
