"""Datasets for the loader's tests, in a module that a spawned worker can import."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def noise():
    return random.gauss(0, 1), float(np.random.randn()), torch.rand(1).item()


def noisy_collate(samples):
    """Plain lists, so that whole runs compare with `==`."""
    return {"samples": samples, "mixup": noise()}


def indices(batches):
    return [sample[0] for batch in batches for sample in batch["samples"]]


class Noisy:
    def __init__(self, length=11):
        self.length = length
        self.read = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return (index, *noise())


class NoisyInBulk(Noisy):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ should be used")

    def __getitems__(self, indices):
        return [(index, *noise()) for index in indices]


class Stream(IterableDataset):
    """Shares itself out, unevenly, among the workers. It has no state to save."""

    def __init__(self, length=9):
        self.length = length
        self.epoch = None
        self.read = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        info = get_worker_info()
        return range(info.id, self.length, info.num_workers) if info else range(self.length)

    def sample(self, index):
        self.read.append(index)
        return (index, self.epoch, *noise())

    def __iter__(self):
        return map(self.sample, self.share())


class StatefulStream(Stream):
    done = 0

    def __iter__(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield self.sample(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class SizedStream(StatefulStream):
    def __len__(self):
        return self.length


class RewindingGenerator(StatefulStream):
    """It rewinds only when its first sample is asked for, which is after any `load_state_dict`."""

    def __iter__(self):
        self.done = 0
        for index in self.share():
            self.done += 1
            yield self.sample(index)


class RewindingIterator(StatefulStream):
    def __iter__(self):
        self.done = 0
        return self

    def __next__(self):
        if self.done == len(self.share()):
            raise StopIteration
        self.done += 1
        return self.sample(self.share()[self.done - 1])


class OnePassIterator(RewindingIterator):
    def __iter__(self):
        return self


class ResumesOnce(StatefulStream):
    """Each pass starts afresh, except the one that follows `load_state_dict`."""

    start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for index in self.share()[self.done :]:
            self.done += 1
            yield self.sample(index)

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class StreamWithStatefulIterator(Stream):
    def __iter__(self):
        return _Cursor(self)


class _Cursor:
    def __init__(self, stream):
        self.stream, self.left = stream, list(stream.share())

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.stream.sample(self.left.pop(0))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]
