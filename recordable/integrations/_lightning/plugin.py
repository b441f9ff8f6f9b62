"""The `CheckpointIO` plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from recordable.api.load import load
from recordable.api.save import save
from recordable.check import hooks
from recordable.checkpoint import commit
from recordable.errors import storage_errors
from recordable.settings import Where, resolve
from stores import locate


class Plugin:
    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._storage_options = storage_options

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Where, storage_options: Any = None) -> None:
        """Save a trainer's checkpoint as a folder, atomically. Lightning calls this.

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
        save(checkpoint, path, storage_options=storage_options or self._storage_options)

    def load_checkpoint(
        self, path: Where, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a trainer's checkpoint. Lightning calls this.

        Args:
            path: A local path or an fsspec URL.
            map_location: The device for the tensors. Anything but a device or its name means the CPU.
            weights_only: Has no effect: nothing is unpickled unless `recordable.options` allows it.

        Returns:
            Lightning's dict.

        Raises:
            NotFoundError: The folder holds no checkpoint.
            CorruptError: A file is missing or damaged.

        Example:
            >>> recordable.save({"epoch": 3}, "last.ckpt")
            >>> CheckpointIO().load_checkpoint("last.ckpt")
            {'epoch': 3}
        """
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        checkpoint: dict[str, Any] = load(path, device=device, storage_options=self._storage_options)
        return checkpoint

    def remove_checkpoint(self, path: Where) -> None:
        """Remove a checkpoint that is no longer kept. Lightning calls this.

        Args:
            path: A local path or an fsspec URL.

        Raises:
            StorageError: The disk or the service failed.

        Example:
            >>> recordable.save({"epoch": 3}, "last.ckpt")
            >>> CheckpointIO().remove_checkpoint("last.ckpt")
        """
        folder = locate(path, resolve(storage_options=self._storage_options).storage_options)
        folder = hooks.destination(folder)
        with storage_errors(f"remove {folder}"):
            if folder.local_path and folder.local_path.is_symlink():  # From save_last="link".
                folder.local_path.unlink()
            else:
                commit.remove(folder)
