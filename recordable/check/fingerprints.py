"""Which objects hold training state, and a short text for each that changes when its state does.

Nothing here changes an object, draws a random number, or talks to another rank.
"""

from __future__ import annotations

import functools
import hashlib
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from recordable.check.events import Kind
from recordable.data.loader import ResumableLoader


def fingerprints(obj: Any) -> Iterator[tuple[Kind, str | None]]:
    """One for each kind of state that the object holds. Most objects have none."""
    for cls, kind, read in _READERS:
        if issubclass(type(obj), cls):
            try:
                yield kind, read(obj)
            except Exception:  # A subclass may be anything, and the script must not fail for being watched.
                yield kind, None


class Updates:
    """The steps that all optimizers take from now on."""

    def __init__(self) -> None:
        self.count = 0
        self._applied = weakref.WeakKeyDictionary[Optimizer, str]()
        register_optimizer_step_post_hook(self._note)

    def pending_gradients(self, optimizer: Optimizer) -> str:
        """Gradients often stay after a step, so only those that have changed since are pending."""
        found = _gradients(optimizer)
        return "" if found == self._applied.get(optimizer) else found

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        with suppress(Exception):
            # A script may step without gradients to set its optimizer up, or to wind a schedule forward.
            self.count += any(each.grad is not None for each in _parameters(optimizer))
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return  # Reading a tensor would spoil the CUDA graph.
            self._applied[optimizer] = _gradients(optimizer)


@functools.cache
def watched_updates() -> Updates:
    """The first call starts the watch."""
    return Updates()


def _sums(tensors: Iterable[Any]) -> str:
    """Of this rank's shards. It is empty if all are zero."""
    shards = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    sums = [each.detach().abs().sum().item() for each in shards]
    return _digest(sums) if any(sums) else ""


def _digest(value: object) -> str:
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return hashlib.sha256(repr(value).encode()).hexdigest()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _gradients(optimizer: Optimizer) -> str:
    return _sums(each.grad for each in _parameters(optimizer) if each.grad is not None)


def _optimizer(optimizer: Optimizer) -> str:
    """Counts are preferred, since they stay equal when something else has made the training differ."""
    states = [optimizer.state.get(each, {}) for each in _parameters(optimizer)]
    if counts := [float(state["step"]) for state in states if "step" in state]:
        return _digest(counts)
    tensors = (state[key] for state in states for key in sorted(state) if torch.is_tensor(state[key]))
    return _sums(tensors) or _digest([float(group["lr"]) for group in optimizer.param_groups])


def _scheduler(scheduler: LRScheduler) -> str:
    """Its private counts differ where a script rightly builds it anew with `last_epoch`."""
    public = {name: value for name, value in vars(scheduler).items() if not name.startswith("_")}
    return _digest(sorted((name, value) for name, value in public.items() if type(value) in (int, float)))


def _loader(loader: DataLoader[Any] | ResumableLoader) -> str | None:
    """A `DataLoader` has no position, and asking torchdata's for its own can start its workers."""
    return _digest(loader.state_dict()) if isinstance(loader, ResumableLoader) else None


_READERS: list[tuple[Any, Kind, Callable[[Any], str | None]]] = [
    (torch.nn.Module, "model", lambda module: _sums(module.parameters())),
    (Optimizer, "optimizer", _optimizer),
    (Optimizer, "gradients", lambda optimizer: watched_updates().pending_gradients(optimizer)),
    (LRScheduler, "scheduler", _scheduler),
    (torch.amp.GradScaler, "scaler", lambda scaler: _digest(scaler.state_dict())),
    (DataLoader | ResumableLoader, "loader", _loader),
    (torch.Generator, "generator", lambda generator: _digest(generator.get_state().tolist())),
    (np.random.Generator, "generator", lambda generator: _digest(generator.bit_generator.state)),
    (np.random.RandomState, "generator", lambda generator: _digest(generator.get_state(legacy=False))),
    (random.Random, "generator", lambda generator: _digest(generator.getstate())),
]
