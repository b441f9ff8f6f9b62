"""Several ranks beside torch.distributed.checkpoint: real ones on this machine, and 1,024 simulated."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import recordable
from benchmarks import states
from benchmarks.peers import DCP, OURS
from benchmarks.report import table
from benchmarks.timing import Timing, extra_memory, remove, settle, warm
from tests.distributed.launch import on_ranks

ROUNDS = 5


def sharded(layers: int) -> dict[str, Any]:
    model, mesh = states.encoder(layers), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh)
    return states.with_adamw(model)


def _together(before: Callable[[], object], work: Callable[[], object]) -> tuple[float, int]:
    """The time until the last rank is done, and this rank's extra memory."""
    seconds = []

    def timed() -> None:
        dist.barrier()
        started = time.perf_counter()
        work()
        dist.barrier()
        seconds.append(time.perf_counter() - started)

    if dist.get_rank() == 0:
        before()
        settle()
    extra = extra_memory(timed)
    return seconds[0], extra


def _one_rank(folder: Path) -> dict[tuple[str, str], list[tuple[float, int]]]:
    state = sharded(layers=12)
    tensors = states.flat(state)
    shards = [each.detach().to_local() for each in tensors.values() if hasattr(each, "to_local")]
    expected = [shard.clone() for shard in shards]
    calls: dict[tuple[str, str], Callable[[], object]] = {
        ("Save", OURS): lambda: recordable.save(state, folder / OURS, distributed=True),
        ("Save", DCP): lambda: dcp.save(tensors, checkpoint_id=folder / DCP),
        ("Restore", OURS): lambda: recordable.restore(state, folder / OURS, distributed=True),
        ("Restore", DCP): lambda: dcp.load(tensors, checkpoint_id=folder / DCP),
    }
    results: dict[tuple[str, str], list[tuple[float, int]]] = {key: [] for key in calls}
    for work, prepare in (("Save", remove), ("Restore", warm)):
        for number in range(1 + ROUNDS):
            for peer in (OURS, DCP) if number % 2 else (DCP, OURS):
                for shard in shards if work == "Restore" else ():
                    shard.zero_()
                path = folder / peer
                results[work, peer].append(_together(lambda: prepare(path), calls[work, peer]))  # noqa: B023
                if not all(map(torch.equal, shards, expected)):
                    raise AssertionError("What was restored is not what was saved.")
    return results


def _lines(folder: Path) -> Iterator[list[object]]:
    for size in (2, 4):
        ranks = on_ranks(size, _one_rank, folder)
        for work in ("Save", "Restore"):
            ours, theirs = (
                Timing([seconds for seconds, _ in ranks[0][work, peer][1:]]) for peer in (OURS, DCP)
            )
            peaks = (
                ", ".join(f"{max(extra for _, extra in rank[work, peer]) / 1e6:.0f}" for rank in ranks)
                for peer in (OURS, DCP)
            )
            yield [work, size, ours, theirs, f"{theirs.median / ours.median:.2f}x", *peaks]


def measure(folder: Path) -> str:
    headings = [
        "Work",
        "Ranks",
        "Ours, ms",
        "DCP, ms",
        "Speed-up",
        "Extra MB of each rank",
        "The same for DCP",
    ]
    return table(headings, _lines(folder))
