"""The `CheckpointIO` plugin."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from recordable.api.load import load
from recordable.api.save import save
from recordable.checkpoint import commit
from recordable.errors import storage_errors
from recordable.settings import Where, resolve
from stores import locate


class Plugin:
    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._storage_options = storage_options

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Where, storage_options: Any = None) -> None:
        save(checkpoint, path, storage_options=storage_options or self._storage_options)

    def load_checkpoint(
        self, path: Where, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`weights_only` has no effect: nothing is unpickled unless `recordable.options` allows it."""
        device = map_location if isinstance(map_location, str | torch.device) else "cpu"
        checkpoint: dict[str, Any] = load(path, device=device, storage_options=self._storage_options)
        return checkpoint

    def remove_checkpoint(self, path: Where) -> None:
        folder = locate(path, resolve(storage_options=self._storage_options).storage_options)
        with storage_errors(f"remove {folder}"):
            if folder.local_path and folder.local_path.is_symlink():  # From save_last="link".
                folder.local_path.unlink()
            else:
                commit.remove(folder)
