"""How a resumed trainer gets back to its place in the data.

`Trainer` skips the batches that are done, and only then sets the global RNG state. So a sampler that shuffles with
that state gives another order, and a collator that masks at random gives other batches. The unbroken job drew the
order when the epoch began, and accelerate had read one batch ahead of its last step. Both moments are stored.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator
from transformers import TrainerCallback

from recordable.data.loader import ResumableLoader
from recordable.data.rng import RngState
from recordable.integrations._order import generators_of
from recordable.integrations.transformers.training.place import Place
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

    loader: Any
    place: Place

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epoch_start, self._last_read = Moment(), Moment()
        self._has_begun = self.was_finished = False
        self._catch_up: Callable[[], Iterator[Any]] | None = None
        """Makes `_rest`, when the first batch is asked for."""
        self._rest: Iterator[Any] | None = None
        """The rest of a resumed epoch, which is read in place of the trainer's own iterator."""
        self._rng: dict[str, Any] | None = None
        """The global RNG state of a step within an epoch, to go on with once the loader has caught up."""

    @property
    def generators(self) -> dict[str, Any]:
        return {"epoch_start": self._epoch_start.generators, "last_read": self._last_read.generators}

    def to_store(self) -> dict[str, Any]:
        if not (self.place.is_at_end_of_epoch or self._trainer.control.should_epoch_stop):
            return asdict(self.place)
        self._epoch_start.take(self.loader)
        return asdict(self.place.next_epoch())

    def begin(self, loader: Any) -> None:
        self.loader, self.place = loader, Place.worked_out_by(self._trainer, loader)
        if isinstance(loader, ResumableLoader) and self.place.done:
            self._catch_up = lambda: islice(loader, self.place.done, None)

    def finish(self) -> None:
        """Give it no batch. `Trainer` would take one more step before it noticed that there is nothing to do."""
        self.was_finished, self._catch_up = True, lambda: iter(())

    def resume(self, stored: dict[str, Any], *, has_loader: bool) -> None:
        """Call it once the step is restored, with the global RNG state."""
        loader, saved = self.loader, Place(**stored)
        if self._trainer.args.ignore_data_skip:
            return
        self._rng = RngState().state_dict() if self.place.done else None
        if isinstance(loader, ResumableLoader):
            if self.place.order["batches"]:  # Then `Trainer` ends the epoch by its own count.
                self.place.check_against(saved)
            if has_loader:
                self._catch_up = loader.__iter__
            return
        if getattr(loader, "persistent_workers", False):
            warn(
                "Starting the persistent workers again draws a random number, so this resume is not bit-exact. "
                "To avoid that, turn `dataloader_persistent_workers` off."
            )
        if self.place.check_against(saved):
            if self.place.done:
                self._catch_up = self._replay
            else:
                self._epoch_start.put_back(loader)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_begun:
            self.place, self._rest = self.place.next_epoch(), None
        self._has_begun = True
        if self._catch_up is None:
            self._epoch_start.take(self.loader)
        control.should_training_stop |= self.was_finished

    def batches(self, trainers_own: Iterator[Any]) -> Iterator[Any]:
        """Count the batches of one optimizer step."""
        if self._catch_up:
            self._rest, self._catch_up = self._catch_up(), None
            if self._rng:
                RngState().load_state_dict(self._rng)
        # A resumed transformers 4 reads on past the end, at which a sampler draws another random number.
        while not self.place.is_at_end_of_epoch:
            self._last_read.take()
            try:
                batch = next(trainers_own if self._rest is None else self._rest)
            except StopIteration:
                return
            self.place.done += 1
            yield batch

    def _replay(self) -> Iterator[Any]:
        """Read the last two batches again, since the next one was read with the last."""
        again = min(self.place.done, 2)
        shorter = self._trainer.get_resumed_dataloader(self.loader, self.place.done - again)
        for loader in (self.loader, shorter):
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(self.place.epoch)
        self._epoch_start.put_back(self.loader)
        rest: Iterator[Any] = iter(shorter)
        if again == 2:
            next(rest, None)
        self._last_read.put_back()
        next(rest, None)
        return rest
