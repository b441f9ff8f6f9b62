"""Loaders of each form, made of classes that another process can import."""

import numpy as np
import torch
from torch.utils import data


class Noisy(data.Dataset):
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + self.generator.random()


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


class Tagged(data.DataLoader):
    def __init__(self, dataset, tag, **arguments):
        super().__init__(dataset, **arguments)
        self.tag = tag


def numbers():
    return data.TensorDataset(torch.arange(11))


def seeded():
    return torch.Generator().manual_seed(1)


def backwards(samples):
    return samples[::-1]


def loaders():
    weighted = data.WeightedRandomSampler(range(11), 6, generator=seeded())
    grouped = data.BatchSampler(data.SubsetRandomSampler(range(9), seeded()), 4, drop_last=False)
    part, _ = data.random_split(numbers(), [7, 4], seeded())
    workers = {"num_workers": 1, "persistent_workers": True}
    return {
        "shuffled": data.DataLoader(numbers(), 3, shuffle=True, drop_last=True, generator=seeded()),
        "weighted": data.DataLoader(numbers(), 2, sampler=weighted),
        "batch sampler": data.DataLoader(numbers(), batch_sampler=grouped, collate_fn=backwards),
        "distributed": data.DataLoader(numbers(), 2, sampler=data.DistributedSampler(numbers(), 2, 1)),
        "noisy": data.DataLoader(Noisy(np.random.default_rng(0)), 2),
        "unbatched": data.DataLoader(data.ConcatDataset([part, [1, 2]]), batch_size=None),
        "iterable": data.DataLoader(Counting(), 2),
        "workers": data.DataLoader(numbers(), 4, **workers),
    }


def batches(loader):
    return [repr(batch) for batch in loader]
