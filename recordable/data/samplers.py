"""Making any sampler's output a function of (seed, epoch)."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler

from recordable.data.position import Split
from recordable.data.seeds import borrowed_generators, derive_seed, seed_generators

# Samplers may be endless, so they are read in chunks: large ones, as borrowing the generators is slow.
_CHUNK = 4096


@dataclass(frozen=True)
class Shuffled:
    """A permutation from NumPy's legacy generator, whose output is the same in every release."""

    dataset: Sized

    def __iter__(self) -> Iterator[int]:
        return map(int, np.random.permutation(len(self.dataset)))

    def __len__(self) -> int:
        return len(self.dataset)


def draw(sampler: Iterable[Any], seed: int, epoch: int, *, batched: bool) -> Iterator[Any]:
    """What `sampler` yields in this epoch, whichever generators it uses."""

    def items() -> Iterator[Any]:
        for number, part in enumerate(_nested(sampler)):
            _replace_generators(part, derive_seed("sampler", seed, epoch, number))
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        # Batches are copied because a batch sampler may refill the list that it has just yielded.
        yield from map(list, sampler) if batched else sampler

    def chunks(source: Iterator[Any]) -> Iterator[list[Any]]:
        for number in count():
            with borrowed_generators():
                seed_generators("order", seed, epoch, number)
                chunk = list(islice(source, _CHUNK))
            yield chunk
            if len(chunk) < _CHUNK:
                return

    return chain.from_iterable(chunks(items()))


def own_split(sampler: Iterable[Any]) -> Split | None:
    """The share that `sampler` already keeps to, if it follows `DistributedSampler`'s convention."""
    for part in _nested(sampler):
        if hasattr(part, "rank") and hasattr(part, "num_replicas"):
            return Split(int(part.rank), int(part.num_replicas))
    return None


def epoch_set_on(loader: object) -> int:
    """The epoch that its sampler was last given, if that follows `DistributedSampler`'s convention; else 0."""
    epochs = [getattr(part, "epoch", None) for part in _nested(loader) if hasattr(part, "set_epoch")]
    return max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)


def unsplit(sampler: DistributedSampler[Any]) -> DistributedSampler[Any]:
    """The order that the ranks of `sampler` share out, before padding."""
    whole = copy.copy(sampler)
    whole.rank, whole.num_replicas = 0, 1
    whole.num_samples = whole.total_size = min(sampler.total_size, len(sampler.dataset))  # type: ignore[arg-type]
    return whole


def _nested(sampler: object) -> list[Any]:
    """`sampler` and the samplers that it wraps, at any depth."""
    found = [sampler]
    for part in found:
        for name, value in getattr(part, "__dict__", {}).items():
            is_sampler = isinstance(value, Sampler) or name.endswith("sampler")
            if is_sampler and not any(value is other for other in found):
                found.append(value)
    return found


def _replace_generators(sampler: object, seed: int) -> None:
    # New generators, not reseeded ones: the training loop may be drawing from the originals.
    attributes = getattr(sampler, "__dict__", {})
    for name, value in attributes.items():
        own_seed = derive_seed(seed, name)
        match value:
            case torch.Generator():
                attributes[name] = torch.Generator(value.device).manual_seed(own_seed)
            case np.random.Generator():
                attributes[name] = np.random.default_rng(own_seed)
            case np.random.RandomState():
                attributes[name] = np.random.RandomState(own_seed >> 32)
            case random.Random():
                attributes[name] = random.Random(own_seed)
