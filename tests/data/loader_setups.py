"""Ways to set up a loader, and to check that it resumes."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from recordable.data.loader import ResumableLoader
from tests.data.loader_parts import (
    Noisy,
    NoisyInBulk,
    noisy_collate,
)

warning_rules = pytest.mark.filterwarnings(
    "error:.*(repeat or miss|ResumableLoader)",
    "ignore:This DataLoader will create",
    "ignore:'set_vital' is deprecated",
)


def make(dataset=None, **arguments):
    if "batch_sampler" not in arguments:
        arguments.setdefault("batch_size", 3)
    return ResumableLoader(Noisy() if dataset is None else dataset, collate_fn=noisy_collate, **arguments)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, *args, **arguments):
    loader = make(*args, **arguments)
    loader.load_state_dict(state)
    return loader


def epoch_loop(loader, epochs=2):
    """What a training loop sees, each with the state that a save at that moment would hold."""
    events = []
    for epoch in range(loader.epoch, epochs):
        events += [(batch, saved(loader)) for batch in loader]
        events.append((f"end of epoch {epoch}", saved(loader)))
    return events


def assert_resumes_anywhere(build, every=1):
    unbroken = epoch_loop(build())
    for done in range(1, len(unbroken) + 1, every):
        loader = build()
        loader.load_state_dict(unbroken[done - 1][1])
        assert [seen for seen, _ in epoch_loop(loader)] == [seen for seen, _ in unbroken[done:]]


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        order = list(range(11))
        self.generator.shuffle(order)
        return iter(order)


class Rotating:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((index + self.epoch) % 11 for index in range(11))


class Buckets:
    """Batches of random sizes from the global generator, in one list that it refills."""

    def __iter__(self):
        batch = []
        for index in random.sample(range(11), 11):
            batch.append(index)
            if random.random() < 0.4:
                yield batch
                batch.clear()
        if batch:
            yield batch


class Wrapping:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(self.sampler)


def unseeded():
    generator = torch.Generator()
    generator.seed()
    return generator


SETUPS = {
    "sequential": dict,
    "shuffled": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "getitems": lambda: {"dataset": NoisyInBulk(), "shuffle": True},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, 12), 14)},
    "torch generator": lambda: {"sampler": RandomSampler(range(11), generator=unseeded())},
    "numpy generator": lambda: {"sampler": OwnGenerator(np.random.default_rng())},
    "numpy RandomState": lambda: {"sampler": OwnGenerator(np.random.RandomState())},
    "python generator": lambda: {"sampler": Wrapping(OwnGenerator(random.Random()))},
    "set_epoch": lambda: {"sampler": Rotating()},
    "list": lambda: {"sampler": [4, 4, 9, 0]},
    "BatchSampler": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(11)), 4, drop_last=True)},
    "own batch sampler": lambda: {"batch_sampler": Buckets()},
    "DistributedSampler": lambda: {"sampler": DistributedSampler(range(11), 2, 1)},
    "split": lambda: {"shuffle": True, "split": (2, 3)},
}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
