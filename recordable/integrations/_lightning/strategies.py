"""A strategy's saves and loads, as they go when it has the plugin. Unlike the plugin, these run on all ranks."""

from __future__ import annotations

from functools import partial
from typing import Any

from recordable.integrations._lightning import exact, loops, model_parallel, private, stock
from recordable.integrations._lightning.plugin import Plugin, follow_background, location_of, source_of
from recordable.logs import warn


def take_over(trainer: Any, plugin: Plugin, pl: Any) -> None:
    strategy, kinds = trainer.strategy, pl.strategies
    follow_background(plugin, strategy, pl)
    write = partial(type(strategy).save_checkpoint, strategy)
    if _stores_like(strategy, kinds.ModelParallelStrategy):
        write = partial(_save_model_parallel, strategy, plugin)
        strategy.load_checkpoint = partial(_load_model_parallel, strategy, plugin)
    elif isinstance(strategy, kinds.FSDPStrategy | kinds.DeepSpeedStrategy):
        warn(
            f"{type(strategy).__name__} reads its checkpoints without the plugin, so it cannot resume from a "
            "recordable folder, and it writes its sharded ones itself. Use ModelParallelStrategy, or no plugin."
        )
    strategy.save_checkpoint = partial(_save_with_note, trainer, write)


def _stores_like(strategy: Any, kind: type) -> bool:
    """A subclass that saves or loads in a way of its own is left to it."""
    names = ("save_checkpoint", "load_checkpoint")
    return all(getattr(type(strategy), name) is getattr(kind, name) for name in names)


def _save_with_note(
    trainer: Any, write: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    noted = exact.with_note(
        checkpoint, trainer, on_all_ranks=True, is_in_handler=loops.is_for_slurm(filepath)
    )
    write(noted, filepath, storage_options=storage_options)


def _save_model_parallel(
    strategy: Any, plugin: Plugin, checkpoint: Any, path: Any, storage_options: Any
) -> None:
    path = strategy.broadcast(path)
    if private.saves_shards(strategy):
        model_parallel.save_shards(strategy, checkpoint, location_of(plugin, path, storage_options))
    elif strategy.is_global_zero:
        strategy.checkpoint_io.save_checkpoint(checkpoint, path, storage_options=storage_options)


def _load_model_parallel(strategy: Any, plugin: Plugin, checkpoint_path: Any, **keywords: Any) -> Any:
    location = source_of(plugin, strategy.broadcast(checkpoint_path))
    if stock.is_ours(location):
        return model_parallel.load_shards(strategy, location)
    return type(strategy).load_checkpoint(strategy, str(location), **keywords)
