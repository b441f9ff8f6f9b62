"""What a trainer's step holds."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from transformers import TrainerState
from transformers.trainer_callback import ExportableState

from recordable.data.loader import ResumableLoader
from recordable.data.rng import RngState
from recordable.integrations.transformers.training.position import Position


def live_entries(trainer: Any, position: Position) -> dict[str, Any]:
    """The entries that a resume fills in place."""
    entries = {
        "model": trainer.model,
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        # TRL's reference model changes only with this setting.
        "ref_model": trainer.ref_model if getattr(trainer.args, "sync_ref_model", False) else None,
        "loader": position.loader if isinstance(position.loader, ResumableLoader) else None,
        "data_rng": position.generators,
        "rng": RngState(),  # A run has it anyway, but only its own `resume` would set that.
    }
    return {name: each for name, each in entries.items() if each is not None}


def stored_state(trainer: Any) -> Any:
    """What a stock trainer writes to `trainer_state.json`. It goes through JSON now, not first at a resume."""
    stateful = [each for each in (*trainer.callback_handler.callbacks, trainer.control) if _is_stateful(each)]
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks
    return json.loads(json.dumps(dataclasses.asdict(trainer.state)))


def restore_callbacks(callbacks: list[Any], stored: Mapping[str, Any]) -> None:
    """Give them back their attributes in place. The arguments that the script built them with stay."""
    for name, states in stored.items():
        live = [each for each in callbacks if type(each).__name__ == name and _is_stateful(each)]
        for callback, state in zip(live, states if isinstance(states, list) else [states], strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _is_stateful(callback: object) -> bool:
    return isinstance(callback, ExportableState)
