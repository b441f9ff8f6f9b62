"""Starting a `DataLoader` and its workers on behalf of a `ResumableLoader`."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from recordable.data.position import Position, default_split
from recordable.data.seeds import derive_seed
from recordable.runs.preemption import children_shielded, obey_parent

_LOADING = (
    *("num_workers", "pin_memory", "pin_memory_device", "timeout", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


def worker_arguments(plain: DataLoader[Any]) -> dict[str, Any]:
    """Arguments to load as `plain` would, from a wrapper that has its `.dataset` and yields whole batches."""
    return {name: getattr(plain, name) for name in _LOADING} | {
        "batch_size": None,
        "collate_fn": _unchanged,
        "worker_init_fn": partial(_set_up_worker, plain.worker_init_fn),
    }


def start_reading(loader: DataLoader[Any], start: Position) -> Any:
    """`iter(loader)`, which left alone would draw its workers' seed from the global generator."""
    seed = derive_seed("workers", start.seed, start.epoch, default_split().rank)
    loader.generator = torch.Generator().manual_seed(seed)
    if not loader.num_workers:
        return iter(loader)
    context = loader.multiprocessing_context or multiprocessing
    with children_shielded(context.get_start_method()):
        return iter(loader)


def _unchanged(batch: Any) -> Any:
    return batch


def _set_up_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    obey_parent()
    # User code expects its own dataset here, not our wrapper. torch offers no way to set it.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)
