"""The four functions of Lightning that are wrapped, because a `CheckpointIO` is told too little.

It never sees its trainer, is called on one rank only, perhaps later and on another thread, and cannot tell a fit
from a validation. The wrappers change nothing for a trainer that uses neither the plugin nor its checkpoints.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recordable.integrations._lightning import exact, private, stock, strategies
from recordable.integrations._lightning.plugin import Plugin, link, plugin_of, source_of
from recordable.integrations._lightning.resume import Resuming


def patch(pl: Any) -> None:
    connector = pl.trainer.connectors.checkpoint_connector._CheckpointConnector
    _wrap(connector, "_restore_modules_and_callbacks", _load, pl)
    _wrap(pl.Trainer, "_run_stage", _run, pl)
    _wrap(pl.callbacks.ModelCheckpoint, "_link_checkpoint", _link, bind=staticmethod)
    _wrap(pl.core.saving, "pl_load", _read_for_module)


def _wrap(owner: Any, name: str, wrapper: Any, *leading: Any, bind: Any = lambda function: function) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(original, *leading, *args, **keywords)

    setattr(owner, name, bind(wrapped))


def _load(original: Callable[..., None], pl: Any, connector: Any, *args: Any, **keywords: Any) -> None:
    """Each `fit`, `validate`, `test` and `predict` calls this on all ranks, with or without a checkpoint."""
    trainer = connector.trainer
    if plugin := plugin_of(trainer.strategy):
        strategies.take_over(trainer, plugin, pl)
    original(connector, *args, **keywords)
    if trainer.state.fn == "fit":
        is_ours = plugin is not None or isinstance(connector, Resuming)
        exact.expect_resume(trainer, private.loaded_checkpoint(connector), should_have_note=is_ours)


def _run(original: Callable[..., Any], pl: Any, trainer: Any) -> Any:
    if trainer.state.fn != "fit":
        return original(trainer)
    with exact.resuming(trainer, pl):
        return original(trainer)


def _link(original: Callable[..., None], trainer: Any, filepath: str, linkpath: str) -> None:
    """Without symlinks, Lightning would copy the checkpoint as a file."""
    if (plugin := plugin_of(trainer.strategy)) is None:
        return original(trainer, filepath, linkpath)
    if trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
        link(plugin, filepath, linkpath)
    trainer.strategy.barrier()
    return None


def _read_for_module(
    original: Callable[..., Any], path: Any, map_location: Any = None, **keywords: Any
) -> Any:
    """`load_from_checkpoint` bypasses every plugin."""
    plugin, is_ours = Plugin(), False
    if isinstance(path, str | os.PathLike) and not str(path).startswith(("http://", "https://")):
        with suppress(OSError, ValueError):  # What only Lightning's reader can open is left to it.
            is_ours = stock.is_ours(source_of(plugin, path))
    if is_ours:
        return plugin.load_checkpoint(path, map_location)
    return original(path, map_location=map_location, **keywords)
