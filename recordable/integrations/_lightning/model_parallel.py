"""Checkpoints under `ModelParallelStrategy`, which by itself asks a plugin only to remove them."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from recordable.api.load import load
from recordable.api.open import read
from recordable.api.restore import restore
from recordable.api.save import save
from recordable.check import hooks
from recordable.format.nodes import entries
from recordable.integrations._lightning import stock
from stores import Location

_SHARDED = ("state_dict", "optimizer_states")


def save_shards(strategy: Any, checkpoint: dict[str, Any], location: Location) -> None:
    """On all ranks. Each writes its own shards."""
    with stock.replacing(hooks.destination(location)) if strategy.is_global_zero else nullcontext():
        save(checkpoint, location, distributed=True)  # type: ignore[arg-type]


def load_shards(strategy: Any, location: Any) -> dict[str, Any]:
    """As the strategy does: fill the module and the optimizers, and return the rest."""
    module = strategy.lightning_module
    restore(module, location, at="state_dict", strict=module.strict_loading, distributed=True)
    names = read(location, lambda found: [name for name, _ in entries(found.root)])
    if "optimizer_states" in names and module.trainer.state.fn == "fit":
        for index, optimizer in enumerate(strategy.optimizers):
            restore(optimizer, location, at=("optimizer_states", index), distributed=True)
    rest: dict[str, Any] = load(location, only=[name for name in names if name not in _SHARDED], device="cpu")
    return rest
