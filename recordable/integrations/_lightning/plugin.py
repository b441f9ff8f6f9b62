"""The `CheckpointIO` plugin."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from typing import Any

import torch

from recordable.api.load import load
from recordable.api.save import save
from recordable.check import hooks
from recordable.checkpoint.where import locate
from recordable.errors import storage_errors
from recordable.integrations._lightning import private, stock
from recordable.settings import Where, resolve
from recordable.tools.copy import copy
from stores import Location


class Plugin:
    _background: Any = None
    """The `AsyncCheckpointIO` around it, once a trainer has run with that."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._storage_options = storage_options

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Where, storage_options: Any = None) -> None:
        """Save a trainer's checkpoint as a folder, atomically, also over a `.ckpt` file. Lightning calls this.

        Args:
            checkpoint: Lightning's dict.
            path: A local path or an fsspec URL.
            storage_options: Used in place of those that the plugin was given.

        Raises:
            UnsupportedError: A value cannot be stored.
            StorageError: The disk or the service failed.

        Example:
            >>> CheckpointIO().save_checkpoint({"epoch": 3}, "last.ckpt")
            >>> recordable.load("last.ckpt")
            {'epoch': 3}
        """
        with stock.replacing(hooks.destination(location_of(self, path, storage_options))):
            save(checkpoint, path, storage_options=storage_options or self._storage_options)

    def load_checkpoint(
        self, path: Where, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a trainer's checkpoint: a folder, or a file that Lightning wrote. Lightning calls this.

        Args:
            path: A local path or an fsspec URL.
            map_location: The device for the tensors. Anything but a device or its name means the CPU.
            weights_only: If false, a file that Lightning wrote may be unpickled, which can run any code. The
                default allows that only inside `recordable.options(allow_pickle=True)`. A folder ignores it.

        Returns:
            Lightning's dict.

        Raises:
            NotFoundError: The folder holds no checkpoint.
            CorruptError: A file is missing or damaged.
            UntrustedError: Loading would run code that you have not allowed.

        Example:
            >>> recordable.save({"epoch": 3}, "last.ckpt")
            >>> CheckpointIO().load_checkpoint("last.ckpt")
            {'epoch': 3}
        """
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        if stock.is_file(source := source_of(self, path)):
            return stock.read_file(source, device, weights_only)
        checkpoint: dict[str, Any] = load(source, device=device)  # type: ignore[arg-type]
        return checkpoint

    def remove_checkpoint(self, path: Where) -> None:
        """Remove a checkpoint that is no longer kept, also one that Lightning wrote. Lightning calls this.

        Args:
            path: A local path or an fsspec URL.

        Raises:
            StorageError: The disk or the service failed.

        Example:
            >>> recordable.save({"epoch": 3}, "last.ckpt")
            >>> CheckpointIO().remove_checkpoint("last.ckpt")
        """
        location = hooks.destination(location_of(self, path))
        private.after_saves(self._background, lambda: stock.remove(location))


def plugin_of(strategy: Any) -> Plugin | None:
    """The strategy's plugin, by itself or inside wrappers."""
    innermost = private.layers_of(strategy.checkpoint_io)[-1]
    return innermost if isinstance(innermost, Plugin) else None


def follow_background(plugin: Plugin, strategy: Any, pl: Any) -> None:
    """`AsyncCheckpointIO` defers only saves, so it would remove a checkpoint before the next is written."""
    layers = private.layers_of(strategy.checkpoint_io)
    plugin._background = next(
        (each for each in layers if isinstance(each, pl.plugins.AsyncCheckpointIO)), None
    )


def location_of(plugin: Plugin, path: Where, storage_options: Any = None) -> Location:
    return locate(path, resolve(storage_options=storage_options or plugin._storage_options).storage_options)


def source_of(plugin: Plugin, path: Where) -> Location:
    """Where to read the checkpoint of a path, once the saves that are under way have ended."""
    private.wait_for_saves(plugin._background)
    with storage_errors(f"read {(location := location_of(plugin, path))}"):
        return stock.readable(hooks.source(location))


def link(plugin: Plugin, target: Where, name: Where) -> None:
    """Give a local checkpoint a second name: a symlink, or a copy where there are none."""
    folder, second = (hooks.destination(location_of(plugin, each)) for each in (target, name))
    private.after_saves(plugin._background, lambda: _link(folder, second))


def _link(target: Location, name: Location) -> None:
    parent, draft = os.path.dirname(name.path), f"{name.path}.tmp"
    with storage_errors(f"link {name} to {target}"):
        name.store.delete(draft)
        try:
            os.symlink(os.path.relpath(target.path, parent), draft, target_is_directory=True)
        except OSError:
            with stock.replacing(name):
                list(copy(target, name, replace=True))
            return
        if os.path.isdir(name.path) and not os.path.islink(name.path):
            shutil.rmtree(name.path)
        os.replace(draft, name.path)
