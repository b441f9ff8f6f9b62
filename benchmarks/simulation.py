"""Rank 0's part in a save by 1,024 ranks. Its own code runs; the other ranks' messages are made up."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import recordable
from benchmarks import states
from benchmarks.report import table
from recordable.api.save import Scratch
from recordable.distributed.partition import RankPlan
from recordable.distributed.partitioner import Shard
from recordable.engine.context import SaveContext
from recordable.engine.encoder import Content, encode
from recordable.format.manifest import FileInfo, block_count
from recordable.settings import resolve

WIDTH, MATRICES = 4096, 300


@functools.cache
def _moved(shard: Shard | None, rank: int) -> Shard | None:
    return shard and shard._replace(starts=(rank * shard.sizes[0], *shard.starts[1:]))


def _line(size: int) -> list[object]:
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(MATRICES)))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,))).to_empty(device="cpu")
    content = Content(states.with_adamw(model), generators=recordable.RngState())
    plan = RankPlan(encode(content, SaveContext(resolve(), Scratch().make, is_collective=True)), 0)

    own = plan.take_inventory()
    shards = ({key: _moved(shard, rank) for key, shard in own.shards.items()} for rank in range(size))
    first = [pickle.dumps(dataclasses.replace(own, shards=each)) for each in shards]
    started = time.perf_counter()
    keys = plan.share_out(list(map(pickle.loads, first)))
    seconds = time.perf_counter() - started

    places, files = plan.lay_out(keys[0]), list(plan.plan.files)
    second = [pickle.dumps([(_of(path, rank), at) for path, at in places]) for rank in range(size)]
    started = time.perf_counter()
    plan.describe(list(map(pickle.loads, second)))
    seconds += time.perf_counter() - started

    sizes = {file.path: file.size for file in plan.plan.files}
    for rank in range(1, size):
        sizes |= {_of(file.path, rank): file.size for file in files}
        sizes |= {
            f"ranks/{rank:06d}/builtins.list/{name}": 1 for name in ("record.json", "tensors-000.safetensors")
        }
    listing = {path: FileInfo(each, "0" * 16 * block_count(each)) for path, each in sizes.items()}
    manifest = dataclasses.replace(plan.plan.manifest, files=listing).to_bytes()
    records = sum(each for path, each in sizes.items() if path.endswith(".json"))
    received = sum(map(len, first + second))
    return [
        f"{size:,}",
        f"{len(sizes):,}",
        *(f"{each / 1e6:.1f}" for each in (len(manifest), records, received)),
        f"{seconds:.1f}",
    ]


@functools.cache
def _of(path: str, rank: int) -> str:
    return path.replace("rank-000000", f"rank-{rank:06d}")


def _lines() -> Iterator[list[object]]:
    for size in (64, 256, 1024):
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
        try:
            yield _line(size)
        finally:
            dist.destroy_process_group()


def measure(folder: Path) -> str:
    return table(
        ["Ranks", "Files", "Manifest, MB", "Records, MB", "Sent to rank 0, MB", "Rank 0 plans for, s"],
        _lines(),
    )
