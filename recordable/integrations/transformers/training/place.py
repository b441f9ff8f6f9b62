"""A trainer's place in its data. `Trainer` stores none, and works one out from the step when it resumes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from transformers.trainer_utils import has_length

from recordable.data.loader import ResumableLoader
from recordable.integrations._order import samplers_of
from recordable.logs import warn


@dataclass
class Place:
    epoch: int
    done: int
    """How many of the epoch's batches."""
    order: dict[str, Any]
    """What decides which samples those batches are."""

    @classmethod
    def worked_out_by(cls, trainer: Any, loader: Any) -> Self:
        args, state = trainer.args, trainer.state
        accumulation, order = args.gradient_accumulation_steps, _order(args, loader)
        steps_per_epoch = -(-order["batches"] // accumulation) if order["batches"] else state.max_steps
        epoch, steps = divmod(state.global_step, steps_per_epoch)
        return cls(epoch, 0 if args.ignore_data_skip else steps * accumulation, order)

    @property
    def is_at_end_of_epoch(self) -> bool:
        return bool(self.done == self.order["batches"])

    def next_epoch(self) -> Place:
        return Place(self.epoch + 1, 0, self.order)

    def check_against(self, saved: Place) -> bool:
        """Return whether the job goes on where the step left off, and warn if not."""
        changes = [
            f"{name} from {saved.order[name]} to {now}"
            for name, now in self.order.items()
            if now != saved.order[name]
        ]
        if (self.epoch, self.done) == (saved.epoch, saved.done) and not (self.done and changes):
            return True
        reason = (
            f"The data has changed: {', '.join(changes)}."
            if changes
            else "That happens when the gradient accumulation has changed, when a callback has ended an epoch, "
            "and after the first pass over a stream that is not in a recordable.ResumableLoader."
        )
        warn(
            f"The step was saved at batch {saved.done} of epoch {saved.epoch}, and Trainer goes on at batch "
            f"{self.done} of epoch {self.epoch}. Samples may be repeated or skipped. {reason}"
        )
        return False


def _order(args: Any, loader: Any) -> dict[str, Any]:
    """A `ResumableLoader` checks its own dataset and restores its own seed."""
    is_plain = not isinstance(loader, ResumableLoader)
    dataset, samplers = (getattr(loader, "dataset", None), samplers_of(loader)) if is_plain else (None, ())
    seeds = (getattr(each, name, None) for each in samplers for name in ("initial_seed", "seed"))
    return {
        "batches": len(loader) if has_length(loader) else None,
        "batch_size": args.train_batch_size * args.world_size,
        "samples": len(dataset) if has_length(dataset) else None,
        "seed": next((seed for seed in seeds if isinstance(seed, int)), None),
    }
