"""What `ResumableLoader` costs against `DataLoader`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from benchmarks.report import table
from recordable import ResumableLoader

REPEATS = 7


class Images(Dataset[torch.Tensor]):
    """A random crop, a resize and a normalization: about the least that a vision dataset does."""

    def __init__(self) -> None:
        self.image = torch.randint(256, (1, 3, 256, 256), dtype=torch.uint8)

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> torch.Tensor:
        top, left = torch.randint(32, (2,)).tolist()
        crop = self.image[..., top : top + 224, left : left + 224].float()
        return torch.nn.functional.interpolate(crop, size=128, mode="bilinear", antialias=True)[0] / 255


def seconds_for_an_epoch(loader: Iterable[Any]) -> float:
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def compare(name: str, dataset: Any, batch_size: int, workers: int) -> list[object]:
    arguments = {"batch_size": batch_size, "num_workers": workers, "persistent_workers": workers > 0}
    loaders = [kind(dataset, shuffle=True, **arguments) for kind in (DataLoader, ResumableLoader)]
    # Taking turns exposes both to the same noise. The first round starts the workers, and is left out.
    rounds = [[seconds_for_an_epoch(loader) for loader in loaders] for _ in range(1 + REPEATS)][1:]
    plain, ours = (statistics.median(times) / len(dataset) * 1e6 for times in zip(*rounds, strict=True))
    return [name, batch_size, workers, f"{plain:.0f}", f"{ours:.0f}", f"{ours / plain:.2f}"]


def measure(folder: Path) -> str:
    torch.set_num_threads(1)
    rows = TensorDataset(torch.randn(4096, 32), torch.arange(4096))
    datasets = {"Rows of a tensor": rows, "Crop and resize": Images()}
    cases = [("Rows of a tensor", TensorDataset(*rows[:512]), 1, 0)]
    cases += [(name, dataset, 64, workers) for name, dataset in datasets.items() for workers in (0, 2)]
    headings = ["Dataset", "Batch size", "Workers", "`DataLoader`, µs", "`ResumableLoader`, µs", "Ratio"]
    return table(headings, (compare(*case) for case in cases))
