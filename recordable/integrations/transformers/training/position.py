"""Where a trainer is in its data, and how a resumed one gets back there.

`Trainer` skips the batches that are done, and only then sets the global RNG state. So a sampler that shuffles with
that state gives another order, and a collator that masks at random gives other batches. The unbroken job drew the
order when the epoch began, and accelerate had read one batch ahead of its last step. Both moments are stored.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator
from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from recordable.data.loader import ResumableLoader
from recordable.data.rng import RngState
from recordable.integrations._order import generators_of
from recordable.logs import warn


class Moment:
    """The generators that reading data draws from. Held as generator objects, each rank's are stored."""

    def __init__(self) -> None:
        self.generators: dict[str, Any] = {
            "python": random.Random(0),
            "numpy": np.random.RandomState(type(get_bit_generator())(0)),
            **{name: torch.Generator() for name in ("torch", "loader", "sampler")},
        }

    def take(self, loader: object = None) -> None:
        self.generators["python"].setstate(random.getstate())
        self.generators["numpy"].set_state(np.random.get_state(legacy=False))
        for name, generator in _torch_generators(loader).items():
            self.generators[name].set_state(generator.get_state())

    def put_back(self, loader: object = None) -> None:
        random.setstate(self.generators["python"].getstate())
        np.random.set_state(self.generators["numpy"].get_state(legacy=False))
        for name, generator in _torch_generators(loader).items():
            generator.set_state(self.generators[name].get_state())


def _torch_generators(loader: object) -> dict[str, torch.Generator]:
    own = {} if isinstance(loader, ResumableLoader) else generators_of(loader)
    return {"torch": torch.default_generator} | {
        name: each for name, each in own.items() if each.device.type == "cpu"
    }


class Position(TrainerCallback):
    """It is the last callback, so that nothing draws a random number between it and the epoch's first batch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loader: Any = None
        self._epoch = self._done = 0
        self._epoch_start, self._last_read = Moment(), Moment()
        self._has_begun = False
        self._catch_up: Callable[[], Iterator[Any]] | None = None
        self._rest: Iterator[Any] | None = None
        """The rest of a resumed epoch, which is read in place of the trainer's own iterator."""

    @property
    def generators(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start.generators, "last_read": self._last_read.generators}

    @property
    def is_at_end_of_epoch(self) -> bool:
        return has_length(self.loader) and self._done == len(self.loader)

    def to_store(self) -> list[int]:
        """Return the epoch, and the number of its batches that are done."""
        if not self.is_at_end_of_epoch:
            return [self._epoch, self._done]
        self._epoch_start.take(self.loader)
        return [self._epoch + 1, 0]

    def begin(self, loader: Any) -> None:
        """Take the position that `Trainer` works out from the step."""
        args, state, self.loader = self._trainer.args, self._trainer.state, loader
        accumulation = args.gradient_accumulation_steps
        steps_per_epoch = max(-(-len(loader) // accumulation), 1) if has_length(loader) else state.max_steps
        self._epoch, steps = divmod(state.global_step, steps_per_epoch)
        self._done = 0 if args.ignore_data_skip else steps * accumulation
        if state.global_step >= state.max_steps:
            self._catch_up = lambda: iter(())  # `Trainer` would take one more step before it noticed.
        elif isinstance(loader, ResumableLoader) and self._done:
            self._catch_up = lambda: islice(loader, self._done, None)

    def resume(self, stored: list[int], *, has_loader: bool) -> None:
        """Call it once the step is restored, with the global RNG state."""
        args, loader = self._trainer.args, self.loader
        if self._trainer.state.global_step >= self._trainer.state.max_steps or args.ignore_data_skip:
            return
        if isinstance(loader, ResumableLoader):
            self._catch_up = loader.__iter__ if has_loader else self._catch_up
        elif stored != [self._epoch, self._done]:
            warn(
                f"The step was saved at batch {stored[1]} of epoch {stored[0]}, but Trainer goes on at batch "
                f"{self._done} of epoch {self._epoch}, so samples may be repeated or skipped. That happens "
                "when the batch size, the ranks or the data have changed, and after the first pass over a stream. "
                "To avoid it, return a recordable.ResumableLoader from `get_train_dataloader`."
            )
        elif self._done:
            self._catch_up = functools.partial(self._replay, RngState().state_dict())
        else:
            self._epoch_start.put_back(loader)
        if getattr(loader, "persistent_workers", False) and not isinstance(loader, ResumableLoader):
            warn(
                "Starting the persistent workers again draws a random number, so this resume is not bit-exact. "
                "To avoid that, turn `dataloader_persistent_workers` off."
            )

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_begun:
            self._epoch, self._done, self._rest = self._epoch + 1, 0, None
        self._has_begun = True
        if self._catch_up is None:
            self._epoch_start.take(self.loader)
        control.should_training_stop |= state.global_step >= state.max_steps

    def batches(self, trainers_own: Iterator[Any]) -> Iterator[Any]:
        """Count the batches of one optimizer step."""
        if self._catch_up:
            self._rest, self._catch_up = self._catch_up(), None
        while True:
            self._last_read.take()
            try:
                batch = next(trainers_own if self._rest is None else self._rest)
            except StopIteration:
                return
            self._done += 1
            yield batch

    def _replay(self, at_the_save: dict[str, Any]) -> Iterator[Any]:
        """Read the last two batches again, since the next one was read with the last."""
        again = min(self._done, 2)
        shorter = self._trainer.get_resumed_dataloader(self.loader, self._done - again)
        for loader in (self.loader, shorter):
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(self._epoch)
        self._epoch_start.put_back(self.loader)
        rest: Iterator[Any] = iter(shorter)
        if again == 2:
            next(rest, None)
        self._last_read.put_back()
        next(rest, None)
        RngState().load_state_dict(at_the_save)
        return rest
