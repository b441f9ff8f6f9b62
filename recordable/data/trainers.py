"""What Lightning, Fabric and accelerate do with a loader and don't tell it. All use of their private names is here.

Lightning announces the same epoch numbers whether it goes on with an epoch or starts the next, and at times
it reads a batch ahead of its checkpoints. Either would skip samples, and only its loop shows which is the
case. No hook reaches a loader, so the loop is looked up among the callers.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from types import FrameType
from typing import Any

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_FABRICS_QUESTIONS = ("Fabric._validate_setup_dataloaders", "Fabric._requires_distributed_sampler")


@dataclass(frozen=True)
class TrainingLoop:
    """Where Lightning's training loop stands when it asks an iterator for its first batch."""

    epoch: int
    batches_done: int
    """It has trained on so many batches of this epoch, and will ask only for the rest."""
    reads_ahead: bool
    """It takes each batch one step early, to learn where a loader without a length ends."""


def training_loop() -> TrainingLoop | None:
    """The loop of `Trainer.fit` that is calling, if one is. A validation loop doesn't count.

    Its loaders have their states from the checkpoint when this returns.
    """
    for module, frame in _callers():
        if not module.startswith(_LIGHTNING) or module.endswith("evaluation_loop"):
            break
        if module.endswith(("fit_loop", "training_epoch_loop")):
            fit = frame.f_locals["self"].trainer.fit_loop
            # No hook reaches a loader, so this is its last chance to get its state before it yields a batch.
            _load_skipped_states(fit)
            # While it sets its data up, it may still have the count of an epoch that is over.
            is_counting = fit.restarting or module.endswith("training_epoch_loop")
            return TrainingLoop(
                epoch=fit.epoch_progress.current.processed,
                batches_done=fit.epoch_loop.batch_progress.current.ready if is_counting else 0,
                reads_ahead=fit._data_fetcher.length is None,
            )
    return None


def _load_skipped_states(fit: Any) -> None:
    """Lightning leaves them unloaded at the end of an epoch, and after `estimated_stepping_batches`.

    They still hold the seed, a stream's own state, and the count of a loader that is cycled. One that no longer
    applies is left out, since Lightning allows other data in a new epoch.
    """
    states, fit._combined_loader_states_to_load = fit._combined_loader_states_to_load, []
    stateful = [each for each in fit._combined_loader.flattened if hasattr(each, "load_state_dict")]
    for loader, state in zip(stateful, states, strict=False):
        if hasattr(loader, "_differences") and not loader._differences(state):
            loader.load_state_dict(state)


def is_accelerate_skipping() -> bool:
    """Whether the caller is `skip_first_batches`, or the sampler that it makes."""
    for module, frame in _callers():
        skips = frame.f_code.co_qualname in ("skip_first_batches", "SkipBatchSampler.__iter__")
        return skips and module == "accelerate.data_loader"
    return False


def is_fabric_setting_up() -> bool:
    """Whether the caller is `Fabric.setup_dataloaders`, which asks for the class of a loader and of its sampler."""
    for module, frame in _callers():
        asks = frame.f_code.co_qualname.startswith(_FABRICS_QUESTIONS)
        return asks and module in ("lightning.fabric.fabric", "lightning_fabric.fabric")
    return False


def _callers() -> Iterator[tuple[str, FrameType]]:
    """Each frame outside this package with its module's name, nearest first."""

    def stack(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
        while frame is not None:
            yield frame.f_globals.get("__name__", ""), frame
            frame = frame.f_back

    return dropwhile(lambda caller: caller[0].startswith("recordable.data."), stack(sys._getframe(1)))
